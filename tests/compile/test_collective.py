"""Real builds of the collective family, read back as SASS, and their C interface."""

import ctypes
import importlib.util
import os
import re
import struct
import subprocess
from pathlib import Path

import pytest

from cutlass_templates.build import pool
from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.runtime.launcher import open_library
from cutlass_templates.spec import launch as spec
from tests.collective_cases import BLACKWELL_CASES, CASES

#: The architecture and the matrix instruction of each. The slowest to build come first.
EXPECTED = {
    "sm100": ("sm_100a", r"UTCHMMA\.2CTA"),
    "sparse_fused": ("sm_90a", r"HGMMA\.SP\.64x32x32\.F32\.BF16"),
    "sm120": ("sm_120a", r"HMMA\.16816\.F32\.BF16"),
    "sm80_gated": ("sm_89", r"HMMA\.16816\.F32\.BF16"),
    "fp64": ("sm_90a", r"DMMA\.16x8x4"),
    "dmma": ("sm_90a", r"DMMA\.16x8x4"),
    "fp32": ("sm_80", r"FFMA"),
}
#: Built with their host code, which about doubles the time. A GPU runs all but Blackwell's.
LIBRARIES = ("fp64", "dmma", "sm100")


def caller_of(name):
    case = (CASES | BLACKWELL_CASES)[name]
    return case.template().generate(case.config)


def job_of(name):
    job = caller_of(name).request._job
    return job if name in LIBRARIES else CompileJob(job.name, job.source, job.headers, job.arch)


def sass(library):
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels.submodule_search_locations if wheels else ()
    places = [str(path) for folder in folders for path in Path(folder).glob("cu*/bin")]
    search = os.pathsep.join([*places, os.environ["PATH"]])
    return subprocess.check_output(["cuobjdump", "-sass", library], text=True, env={"PATH": search})


@pytest.fixture(scope="module")
def binaries(shared_cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUTLASS_TEMPLATES_CACHE_DIR", shared_cache)
        builds = {name: pool.submit(job_of(name)) for name in EXPECTED}
        return {name: build.result() for name, build in builds.items()}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_kernel_uses_its_gpus_matrix_instruction(name, binaries):
    arch, instruction = EXPECTED[name]
    code = sass(binaries[name].path)
    assert re.findall(r"Function : (\S+)", code) == [caller_of(name).name]
    assert f"code for {arch}\n" in code
    assert re.search(instruction, code)
    assert bool(re.search(r"\b(UTC|H|HG|D)\w?MMA\b", code)) == (name != "fp32")


def test_metadata_is_left_alone_until_its_wgmma_has_finished(binaries):
    """The GPU reads those registers late, and ptxas does not know it."""
    code = sass(binaries["sparse_fused"].path)
    found = re.findall(r"(?=HGMMA\.SP[^;]* (R\d+), 0x0[^;]*;(.*?)WARPGROUP\.DEPBAR)", code, re.S)
    assert len(found) >= 2
    for register, meanwhile in found:
        assert not re.search(rf"\*/\s+(@\S+ )?[A-Z]\S* {register},", meanwhile)


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.parametrize(
    ("m", "pointer", "cause"),
    [(2**32 + 64, 1024, "a size is not between"), (64, 1025, r"A is not aligned|address A")],
)
def test_errors_come_back_as_text(name, m, pointer, cause, binaries, shared_cache, setting):
    setting("CACHE_DIR", shared_cache)
    request = caller_of(name).request
    offsets, size = spec.field_offsets(request._launch.args)
    params, sizes = ctypes.create_string_buffer(size), {"batch": 1, "m": m, "n": 64, "k": 64}
    for arg, at in zip(request._launch.args, offsets, strict=True):
        if isinstance(arg, spec.TensorArg):
            struct.pack_into(spec.TENSOR_FORMAT, params, at, pointer, 0, 64, 1)
        elif arg.name in sizes:
            struct.pack_into("q", params, at, sizes[arg.name])
    assert re.search(cause, open_library(request._job).ct_launch(params, 1, None).decode())
