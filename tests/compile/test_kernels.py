"""Real builds for Hopper, read back as SASS."""

import importlib.util
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cutlass_templates as ct
from cutlass_templates.build import pool
from cutlass_templates.spec.dtypes import DTYPES
from cutlass_templates.spec.launch import TENSOR_MAP_BYTES
from examples.custom_template import SimpleGemmTemplate
from tests import kernel_cases as cases


def sass(cubin):
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels.submodule_search_locations if wheels else ()
    in_wheels = (path for x in folders for path in Path(x).glob("cu*/bin/nvdisasm"))
    tool = next(in_wheels, None) or shutil.which("nvdisasm")
    return subprocess.check_output([tool, "-c", cubin], text=True)


@pytest.fixture(scope="module")
def binaries(shared_cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUTLASS_TEMPLATES_CACHE_DIR", shared_cache)
        builds = {
            cases.case_id(x): pool.submit(
                cases.template_for_any_size(x[0]).generate(x[1]).request._job
            )
            for x in cases.CASES
        }
        return {key: build.result() for key, build in builds.items()}


@pytest.mark.parametrize("case", cases.CASES, ids=cases.case_id)
def test_a_kernel_uses_hoppers_instructions(case, binaries):
    options, config = case
    binary = binaries[cases.case_id(case)]
    code = sass(binary.path)
    assert "HGMMA.64x" in code
    assert "UTMALDG.3D" in code
    assert ("MULTICAST" in code) == (config.cluster_m * config.cluster_n > 1)
    assert ("UTMASTG" in code) == (options.get("aligned", True) and not config.swap_ab)
    assert ("USETMAXREG" in code) == (config.tile_m > 64)
    assert "Performance Loss" not in binary.report  # as when ptxas has to serialise the WGMMAs
    usual = ("acc", "silu(gate) * up", "gelu_tanh(acc + bias[n])")
    # Adding up more than eight splits may spill, once, after the main loop.
    if options.get("epilogue", "acc") in usual and config.split_k <= 8:
        assert " 0 bytes spill stores" in binary.report


@pytest.mark.parametrize(("axis", "layout", "config"), cases.SIBLING_CASES[::3], ids=str)
def test_siblings_index_their_parameters_in_place(axis, layout, config):
    job = cases.sibling_template(axis, layout).generate(config).request._job
    stack_bytes = int(re.search(r"(\d+) bytes stack frame", pool.submit(job).result().report)[1])
    assert stack_bytes < TENSOR_MAP_BYTES  # a spilled register is allowed, but no copied `Params`


def test_every_dtype_of_the_table_is_a_real_cutlass_type():
    names = {f"x{i}": name for i, name in enumerate(DTYPES)}
    epilogue = " + ".join(["acc", *(f"{name}[n]" for name in names)])
    problem = ct.GemmProblem(8, 8, 8, epilogue=epilogue, input_dtypes=names)
    caller = SimpleGemmTemplate(problem, "a100").generate()
    assert caller.name in sass(caller.precompile())


def test_a_request_builds_in_a_process_that_lacks_its_template():
    request = SimpleGemmTemplate(ct.GemmProblem(8, 8, 8), "h100").generate().request
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).precompile())"
    path = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(request))
    assert request.name in sass(path.decode().strip())
