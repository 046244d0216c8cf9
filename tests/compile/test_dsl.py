"""Real builds by the CuTe DSL, read back as SASS."""

import json
import re
from dataclasses import replace

import cutlass
import pytest
import torch
from cutlass import cute

import cutlass_templates as ct
from cutlass_templates import testing
from cutlass_templates.build import pool
from examples import tune_dsl_kernel
from tests import dsl_cases as cases
from tests import kernel_cases
from tests.compile.test_kernels import sass
from tests.host.helpers import command

SWAPPED = replace(cases.SMALL, swap_ab=True)
GELU = ({"epilogue": "gelu_tanh(acc + bias[n])"}, cases.PINGPONG)
#: Each schedule, kind of input and output, type and primitive. A GPU runs all of `cases.CASES`.
CASES = [
    GELU,
    ({"layout": "cr", "dtype": "fp16"}, cases.from_cute(kernel_cases.COOPERATIVE)),
    ({"epilogue": "gate, silu(gate) * up", "layout": "rr", "dtype": "fp16"}, SWAPPED),
    ({**kernel_cases.EVERY_INPUT, "aligned": False}, cases.PINGPONG),
    (kernel_cases.SEVERAL_OUTPUTS, cases.SMALL),
    (cases.EVERY_TYPE, cases.SMALL),
    *((options, cases.SMALL) for options in cases.PRIMITIVES),
]


@pytest.fixture(scope="module")
def built(shared_cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUTLASS_TEMPLATES_CACHE_DIR", shared_cache)
        callers = [cases.template_for_any_size(x).generate(config) for x, config in CASES]
        builds = [pool.submit(each.request._job) for each in callers]
        return [(x.name, sass(y.result().path)) for x, y in zip(callers, builds, strict=True)]


@pytest.mark.parametrize("case", CASES, ids=kernel_cases.case_id)
def test_a_kernel_uses_hoppers_instructions_under_its_own_name(case, built):
    (options, config), (name, code) = case, built[CASES.index(case)]
    assert re.search(rf"\.global\s+{name}\n", code)
    assert "SR_CTAID.X" in code and "c[0x0][0xc]" in code  # the grid is read, and not assumed
    assert "HGMMA.64x" in code
    assert "UTMALDG.3D" in code
    assert ("MULTICAST" in code) == (config.cluster_m * config.cluster_n > 1)
    assert ("UTMASTG" in code) == (options.get("aligned", True) and not config.swap_ab)
    assert ("USETMAXREG" in code) == (config.tile_m > 64)
    # One wait in the main loop and one after it, unless ptxas has had to serialise the WGMMAs.
    assert code.count("WARPGROUP.DEPBAR") == 2
    if case in CASES[:3]:
        assert " STL" not in code  # no spill, and no copy of `Params`, which TMA could not read


def test_siblings_index_their_parameters_in_place():
    caller = cases.sibling_template("n", "rc").generate(cases.SMALL)
    assert " STL" not in sass(caller.precompile())


def test_warm_builds_it_where_there_is_no_nvcc(setting, tmp_path, capsys, monkeypatch):
    setting("NVCC", "/no/such/nvcc")
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_100a")  # the user's, for kernels of their own
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "work.csv").write_text("m,n,k\n64,64,64\n")
    runs = [command(capsys, "warm", tmp_path / "work.csv", "--top", 1, "--json") for _ in range(2)]
    first, second = (json.loads(each.out) for each in runs)
    assert (first["compiled"], second["compiled"], second["cached"]) == (1, 0, 1)
    assert "HGMMA" in sass(first["kernels"][0]["path"])


def test_a_failure_to_compile_gives_its_cause():
    job = cases.template_for_any_size({}).generate().request._job
    broken = replace(job, source="raise ValueError('a broken kernel')")
    with pytest.raises(ct.BuildError, match=f"^the DSL failed on {job.name}: .*a broken kernel"):
        pool.submit(broken).result()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_the_example_compiles(capsys):
    tune_dsl_kernel.main()
    assert "compiled but not run" in capsys.readouterr().out


@cute.kernel
def _asserting(limit: cutlass.Int32, known: cutlass.Constexpr):
    testing.assert_(known, "known to be false")
    testing.assert_(limit > 0, "100% {wrong}")


@cute.jit
def _launch(limit: cutlass.Int32, known: cutlass.Constexpr):
    _asserting(limit, known).launch(grid=(1, 1, 1), block=(1, 1, 1))


def test_an_assertion_is_compiled_in_or_fails_at_once(tmp_path):
    options = f"--gpu-arch sm_90a --keep-ptx --dump-dir {tmp_path}"
    ptx = cute.compile(_launch, 1, True, options=options).__ptx__
    assert "vprintf" in ptx and "trap;" in ptx
    with pytest.raises(AssertionError, match="known to be false"):
        cute.compile(_launch, 1, False, options=options)
