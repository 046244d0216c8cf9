"""Real builds for Hopper, read back as SASS."""

import importlib.util
import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import cutlass_templates as ct
from cutlass_templates.build.binaries import get_binary
from cutlass_templates.spec.dtypes import DTYPES
from cutlass_templates.spec.launch import TENSOR_MAP_BYTES
from examples.custom_template import SimpleGemmTemplate
from tests import kernel_cases as cases
from tests.drawn import kernels


def sass(cubin):
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels.submodule_search_locations if wheels else ()
    in_wheels = (path for x in folders for path in Path(x).glob("cu*/bin/nvdisasm"))
    tool = next(in_wheels, None) or shutil.which("nvdisasm")
    return subprocess.check_output([tool, "-c", cubin], text=True)


#: Each schedule, layout and kind of input and output. A GPU runs all of `cases.CASES`.
SAMPLE = [
    ({"layout": "rc", "dtype": "fp16"}, cases.COOPERATIVE),
    ({"layout": "rr", "dtype": "bf16"}, cases.THREE_GROUPS),
    ({"layout": "cr", "dtype": "bf16"}, cases.PINGPONG),
    ({"layout": "cc", "dtype": "fp16"}, cases.SWAPPED),
    *((cases.EVERY_INPUT, x) for x in (cases.PINGPONG, cases.MULTICAST_SPLIT, cases.SWAPPED_SPLIT)),
    (cases.SEVERAL_OUTPUTS, cases.config(128, 64)),
    *((cases.EVERY_DOMAIN, x) for x in (cases.SPLIT, cases.SWAPPED)),
    ({"epilogue": cases.NORM_STATISTIC}, cases.PINGPONG),
    ({**cases.EVERY_INPUT, "aligned": False}, cases.config(128, 80)),
    ({"aligned": False}, cases.WORKSPACE),
    ({"epilogue": "silu(gate) * up", "layout": "rc"}, cases.config(128, 96, cluster_m=2)),
    ({"epilogue": "silu(gate) * up", "layout": "rr"}, cases.SPLIT),
    (cases.LORA, cases.PINGPONG),
    ({"epilogue": "gelu_tanh(acc + bias[n])"}, cases.PINGPONG),
    ({"epilogue": "div_rn(sqrt(acc), x[n]) + log(1 + erf(acc))"}, cases.PINGPONG),
    ({"epilogue": "sin(acc) + log1p(abs(acc)) / (2 + cos(acc))"}, cases.PINGPONG),
]


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        chosen = cases.CASES if metafunc.config.getoption("--every-config") else SAMPLE
        metafunc.parametrize("case", chosen, ids=cases.case_id)


def test_a_kernel_uses_hoppers_instructions(case):
    options, config = case
    binary = get_binary(cases.template_for_any_size(options).generate(config).request._job)
    code = sass(binary.path)
    assert "HGMMA.64x" in code
    assert "UTMALDG.3D" in code
    assert ("MULTICAST" in code) == (config.cluster_m * config.cluster_n > 1)
    assert ("UTMASTG" in code) == (options.get("aligned", True) and not config.swap_ab)
    assert ("USETMAXREG" in code) == (config.tile_m > 64)
    assert not re.search(r"\s(RED|ATOM)[GS]?\.", code)  # no atomics, so that results repeat
    assert "Performance Loss" not in binary.report  # as when ptxas has to serialise the WGMMAs
    usual = ("acc", "silu(gate) * up", "gelu_tanh(acc + bias[n])", cases.NORM_STATISTIC)
    # Adding up more than eight splits may spill, once, after the main loop.
    if options.get("epilogue", "acc") in usual and config.split_k <= 8:
        assert set(re.findall(r"(\d+) bytes spill stores", binary.report)) == {"0"}


@pytest.mark.parametrize(("axis", "layout", "config"), cases.SIBLING_CASES[::3], ids=str)
def test_siblings_index_their_parameters_in_place(axis, layout, config):
    job = cases.sibling_template(axis, layout).generate(config).request._job
    stack_bytes = int(re.search(r"(\d+) bytes stack frame", get_binary(job).report)[1])
    assert stack_bytes < TENSOR_MAP_BYTES  # a spilled register is allowed, but no copied `Params`


@pytest.mark.parametrize("name", ["gemv-plain-4", "gemv-gated-2", "gemv-siblings-1"])
def test_a_gemv_has_all_its_weights_in_flight_before_it_uses_one(name):
    template, config = kernels.draw(name, 0)
    binary = get_binary(template.generate(config).request._job)
    # With `early_b` it loads only weights before it waits. Else it jumps over that to another wait.
    early, between, after = sass(binary.path).split("ACQBULK")
    loads = len(template.problem.graph.products) * config.columns * config.unroll
    assert re.findall(r"LDG\S*|FFMA", early) == ["LDG.E.NA.128"] * loads
    _, label, to_the_wait = re.split(r"\n(\.L_\w+):(?!.*\n\.L_)", between, flags=re.DOTALL)
    assert f"BRA `({label})" in early.partition("LDG")[0] and "LDG" not in to_the_wait
    assert after.partition("FFMA")[0].count("LDG.E.NA.128") == loads
    assert " 0 bytes stack frame" in binary.report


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


def test_a_clock_that_jumps_counts_as_one_wrap_at_most():
    checks = """
    #include "ct/barrier.cuh"
    static_assert(ct::count_wrap(0, 1000) == 0 && ct::count_wrap(0, 1001) == 1);
    static_assert(ct::count_wrap(1, 1001) == 1 && ct::count_wrap(1, 1002) == 2);
    static_assert(ct::count_wrap(1, 7) == 1 && ct::count_wrap(1, 0xfffffffe) == 2);
    extern "C" __global__ void waits(volatile int* flag) { ct::spin_until([&] { return *flag; }); }
    """
    job = cases.template_for_any_size({}).generate(cases.PINGPONG).request._job
    assert "CLOCKHI" in sass(get_binary(replace(job, name="waits", source=checks)).path)
