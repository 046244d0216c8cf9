import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.bench.reference import Reference, evaluate
from cutlass_templates.build import pool
from cutlass_templates.tune.judge import GpuJudge
from tests import dsl_cases as cases
from tests.gpu.helpers import assert_exact, exact, ints, our_launches
from tests.kernel_cases import VECTORS, case_id

CUDA = torch.device("cuda", 0)
#: (batch, m, n, k): one value, edges on every side, a batch, and several tiles for each CTA.
SIZES = [(1, 1, 16, 8), (1, 129, 272, 513), (3, 300, 400, 320), (1, 4100, 3088, 136)]


@pytest.fixture(scope="module")
def callers(shared_cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUTLASS_TEMPLATES_CACHE_DIR", shared_cache)
        made = {case_id(x): cases.template_for_any_size(x[0]).generate(x[1]) for x in cases.CASES}
        for build in [pool.submit(each.request._job) for each in made.values()]:
            build.result()
    return made


@pytest.mark.parametrize("case", cases.CASES, ids=case_id)
def test_kernel_matches_fp64(case, callers):
    for batch, m, n, k in SIZES:
        n -= 3 * (case[0].get("aligned") is False)
        reference = Reference(ct.GemmProblem(m, n, k, batch=batch, **case[0]), CUDA)
        outs = reference.poisoned_outputs()
        callers[case_id(case)](*reference.inputs, out=outs)
        assert reference.mismatch(outs) is None, (batch, m, n, k)


@pytest.mark.parametrize(("axis", "layout", "config"), cases.SIBLING_CASES, ids=str)
def test_siblings_match_fp64(axis, layout, config):
    for shape in (
        ((16, 16, 16), 8, 8),
        ((400, 48, 272), 136, 520, 3),
        ((2064, 1024, 528), 2104, 136),
    ):
        template = cases.sibling_template(axis, layout, *shape)
        judge = GpuJudge(template.problem, CUDA, template._siblings)
        assert judge.check(template.generate(config)) is None, shape


def test_every_candidate_is_exact(request):
    template = cases.template_for_any_size({"epilogue": VECTORS})
    configs = cases.candidate_configs(request.config.getoption("--every-config"))
    callers = [template.generate(config) for config in configs]
    for build in [pool.submit(each.request._job) for each in callers]:
        build.result()
    for m, n, k in ((1, 264, 200), (65, 264, 200), (2100, 4104, 1160)):
        a, b, row, col = ints(m, k), ints(n, k).T, ints(m), ints(n)
        expected = (exact(a, b) * row[:, None] + col).bfloat16()
        for caller in callers:
            out = torch.full_like(expected, torch.nan)
            assert torch.equal(caller(a, b, row=row, col=col, out=out), expected), caller.config


def plain(config=cases.PINGPONG, **knobs):
    return cases.template_for_any_size({"layout": "rr", "dtype": "bf16"}).generate(config, **knobs)


@pytest.mark.parametrize("case", [x for x in cases.CASES if "whole" in str(x[0])], ids=case_id)
def test_nothing_is_written_past_an_edge(case, callers):
    n = 261 if case[0].get("aligned") is False else 264
    for m in (1, 8, 63, 65, 129):
        reference = Reference(ct.GemmProblem(m, n, 200, **case[0]), CUDA)
        framed = torch.full((m + 2, n + 16), 7.0, device="cuda", dtype=torch.bfloat16)
        out = framed[1:-1, 8:-8].fill_(torch.nan)
        callers[case_id(case)](*reference.inputs, out=out)
        assert reference.mismatch([out.contiguous()]) is None, m
        out.fill_(7)
        assert (framed == 7).all(), m


@pytest.mark.parametrize("band_cols", [False, True])
@pytest.mark.parametrize("swizzle", [1, 3, 1000])
def test_every_tile_order_covers_the_output(swizzle, band_cols):
    a, b = ints(2, 1700, 64), ints(2, 64, 2120)
    out = torch.full((2, 1700, 2120), torch.nan, device="cuda", dtype=torch.bfloat16)
    plain(swizzle=swizzle, band_cols=band_cols)(a, b, out=out)
    assert_exact(out, exact(a, b))


def test_offsets_past_32_bits():
    options = {"epilogue": "gelu(acc), acc > 0", "aligned": False}
    caller = cases.template_for_any_size(options).generate(cases.Config(tile_m=64, tile_n=128))
    a, b = ints(65536, 64), ints(32777, 64).T
    values, signs = caller(a, b)
    assert_exact(signs[-99:], exact(a[-99:], b) > 0)
    torch.testing.assert_close(
        values[-99:], F.gelu(exact(a[-99:], b)).bfloat16(), rtol=0.01, atol=1e-4
    )


def test_a_graph_of_dependent_launches_sees_fresh_inputs():
    x, weights = ints(200, 256), [ints(256, 256) for _ in range(3)]

    def chain(multiply):
        return multiply(multiply(x, weights[0]), multiply(weights[1], weights[2]))

    chain(caller := plain())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(caller)
    for _ in range(20):
        for each in (x, *weights):
            each.copy_(ints(*each.shape))
        for _ in range(50):
            graph.replay()
        assert_exact(out, chain(lambda a, b: exact(a, b).bfloat16()))


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_an_activation_is_within_rounding_for_every_fp16_input(activation):
    x = torch.arange(-(2**15), 2**15, device="cuda").short().view(torch.float16).view(256, 256)
    problem = ct.GemmProblem(256, 256, 8, "fp16", epilogue=f"{activation}(acc + x[m,n])")
    zeros = torch.zeros(256, 8, device="cuda", dtype=torch.float16)
    found = ct.CuteDSLGemmTemplate(problem).generate(cases.SMALL)(zeros, zeros.T, x)
    expected = evaluate(problem.graph, {"acc": zeros[0, 0], "x": x}, torch.float64)[0]
    torch.testing.assert_close(found.double(), expected, rtol=6e-4, atol=1e-5, equal_nan=True)


def test_it_serves_torch_compile_where_there_is_no_nvcc(setting, cache_dir):
    for name, value in {"NVCC": "/no/nvcc", "FORCE": 1, "CACHE_DIR": cache_dir}.items():
        setting(name, value)
    x, weight, bias = ints(512, 256), ints(384, 256), ints(384)
    model = torch.compile(lambda x: torch.relu(F.linear(x, weight, bias)), backend="cutlass")
    assert_exact(model(x), torch.relu(exact(x, weight.T) + bias))
    assert our_launches(lambda: model(x)) == 1
    assert {x.name for x in cache_dir.glob("binaries/*/*/kernel.[pc][yu]")} == {"kernel.py"}


def test_a_warm_cache_serves_it_with_no_import_of_the_dsl(setting, cache_dir):
    for name, value in {"FAMILY": "dsl", "CACHE_DIR": cache_dir}.items():
        setting(name, value)
    ct.gemm(ints(200, 136), ints(136, 264))
    setting("FROZEN", 1)
    code = """
import sys, torch, cutlass_templates as ct
a, b = (torch.ones(x, device="cuda", dtype=torch.bfloat16) for x in ((200, 136), (136, 264)))
assert (ct.gemm(a, b) == 136).all() and "cutlass" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
