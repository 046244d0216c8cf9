"""The Hopper kernel, in C++ and in the DSL."""

import itertools

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.bench.evaluation import evaluate
from cutlass_templates.bench.reference import Reference
from cutlass_templates.tune.gpu_benchmarker import GpuBenchmarker
from tests import dsl_cases
from tests import kernel_cases as cases
from tests.gpu.helpers import assert_exact, build_all, exact, ints
from tests.graphs import random_epilogue

CUDA = torch.device("cuda", 0)
#: (batch, m, n, k): one value, edges on every side, a batch, and several tiles for each CTA.
SIZES = [(1, 1, 16, 8), (1, 129, 272, 513), (3, 300, 400, 320), (1, 4100, 3088, 136)]
FAMILIES = {"cute": cases, "dsl": dsl_cases}
CASES = {
    f"{name} {cases.case_id(case)}": (family, *case)
    for name, family in FAMILIES.items()
    for case in family.CASES
}
each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


@pytest.fixture(scope="module")
def callers(shared_cache):
    made = {
        name: family.template_for_any_size(options).generate(config)
        for name, (family, options, config) in CASES.items()
    }
    build_all(made.values(), shared_cache)
    return made


@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_fp64(name, callers):
    caller, options = callers[name], CASES[name][1]
    for batch, m, n, k in SIZES:
        n -= 3 * (options.get("aligned") is False)
        reference = Reference(ct.GemmProblem(m, n, k, batch=batch, **options), CUDA)
        outs = reference.poisoned_outputs()
        caller(*reference.inputs, out=outs)
        assert reference.mismatch(outs) is None, (batch, m, n, k)


@pytest.mark.parametrize(
    ("family", "axis", "layout", "config"),
    [(name, *case) for name, family in FAMILIES.items() for case in family.SIBLING_CASES],
    ids=str,
)
def test_siblings_match_fp64(family, axis, layout, config):
    for shape in (
        ((16, 16, 16), 8, 8),
        ((400, 48, 272), 136, 520, 3),
        ((2064, 1024, 528), 2104, 136),
    ):
        template = FAMILIES[family].sibling_template(axis, layout, *shape)
        benchmarker = GpuBenchmarker(template.problem, CUDA, template._siblings)
        assert benchmarker.check(template.generate(config)) is None, shape


@each_family
def test_every_candidate_is_exact_on_edge_tiles(family, request, shared_cache, record_property):
    template = family.template_for_any_size({"epilogue": cases.VECTORS})
    configs = family.candidate_configs(request.config.getoption("--every-config"))
    callers = [template.generate(config) for config in configs]
    build_all(callers, shared_cache)

    for m, n, k in [*((m, 264, 200) for m in (1, 8, 63, 65, 129)), (2100, 4104, 1160)]:
        a, b, row, col = ints(m, k), ints(n, k).T, ints(m), ints(n)
        expected = torch.full((m + 2, n + 16), 7.0, device="cuda", dtype=torch.bfloat16)
        poisoned = expected.clone()
        poisoned[1:-1, 8:-8] = torch.nan
        expected[1:-1, 8:-8] = exact(a, b) * row[:, None] + col
        for caller in callers:
            framed = poisoned.clone()
            caller(a, b, row=row, col=col, out=framed[1:-1, 8:-8])
            assert torch.equal(framed, expected), (caller.config, m)
    record_property("configs were exact on edge tiles", len(callers))


def plain(config=cases.PINGPONG, **knobs):
    family = cases if isinstance(config, ct.GemmConfig) else dsl_cases
    return family.template_for_any_size({"layout": "rr"}).generate(config, **knobs)


@each_family
@pytest.mark.parametrize("band_cols", [False, True])
@pytest.mark.parametrize("swizzle", [1, 3, 8, 1000])
def test_every_tile_order_covers_the_output(family, swizzle, band_cols):
    a, b = ints(2, 1700, 64), ints(2, 64, 2120)
    out = torch.full((2, 1700, 2120), torch.nan, device="cuda", dtype=torch.bfloat16)
    plain(family.PINGPONG, swizzle=swizzle, band_cols=band_cols)(a, b, out=out)
    assert_exact(out, exact(a, b))


def test_offsets_past_32_bits():
    a, b = ints(65536, 64), ints(64, 32776)
    out = plain()(a, b)
    assert_exact(out[-200:], exact(a[-200:], b))
    assert_exact(out[:200], exact(a[:200], b))
    assert_exact(plain()(out[-70000:, :64], b[:, :64])[-200:], exact(out[-200:, :64], b[:, :64]))


@each_family
def test_strided_offsets_past_32_bits(family):
    options = {**cases.EVERY_INPUT, "aligned": False}
    caller = family.template_for_any_size(options).generate(family.PINGPONG)
    a, b, whole = ints(65536, 64), ints(32777, 64).T, ints(65536, 1).expand(-1, 32777).clone()
    row, col, scalar = ints(65536, dtype=torch.float32), ints(32777), ints(dtype=torch.float32)
    out = caller(a, b, row=row, col=col, whole=whole, number=2, scalar=scalar)
    expected = exact(a[-99:], b) * row[-99:, None] + col + 2 * whole[-99:] - scalar
    assert_exact(out[-99:], expected)


@pytest.mark.parametrize("config", [cases.PINGPONG, cases.WORKSPACE], ids=str)
def test_rows_of_any_alignment_are_stored_within_their_frame(config):
    caller = cases.template_for_any_size({"aligned": False}).generate(config)
    a = ints(150, 64)
    for n, left, right in itertools.product((1, 7, 9, 65, 191, 193, 395), (0, 3), range(8)):
        b = ints(n, 64).T
        for transposed in (False, True):
            expected = torch.full((152, left + n + right), 7.0, device="cuda", dtype=a.dtype)
            framed = expected.T.contiguous().T.clone() if transposed else expected.clone()
            expected[1:-1, left : left + n] = exact(a, b)
            caller(a, b, out=framed[1:-1, left : left + n])
            assert torch.equal(framed, expected), (n, left, right, transposed)


def test_workspaces_of_two_streams_stay_apart():
    caller, streams = plain(cases.WORKSPACE), [torch.cuda.Stream() for _ in range(2)]
    pairs = [(ints(900, 4096), ints(4096, 1000)) for _ in range(3)]
    torch.cuda.synchronize()
    found = [caller(*pairs[i % 3], stream=streams[i % 2]) for i in range(300)]
    torch.cuda.synchronize()
    expected = [exact(*pair).bfloat16() for pair in pairs]
    assert all(torch.equal(out, expected[i % 3]) for i, out in enumerate(found))


@pytest.mark.parametrize(
    "config",
    [cases.PINGPONG, cases.SPLIT, cases.WORKSPACE, cases.SWAPPED, dsl_cases.PINGPONG],
    ids=str,
)
def test_a_graph_of_dependent_launches_sees_fresh_inputs(config):
    caller = plain(config)
    x, weights = ints(200, 256), [ints(256, 256) for _ in range(3)]

    def chain(multiply):
        # The second product's result is the third's right operand, which it may prefetch.
        first = multiply(x, weights[0])
        return multiply(first, multiply(weights[1], weights[2]))

    chain(caller)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(caller)
    for _ in range(20):
        for each in (x, *weights):
            each.copy_(ints(*each.shape))
        for _ in range(50):
            graph.replay()
        assert_exact(out, chain(lambda a, b: exact(a, b).bfloat16()))


@pytest.mark.parametrize("config", [cases.PINGPONG, cases.SPLIT, cases.WORKSPACE], ids=str)
def test_results_repeat_bit_for_bit(config):
    a, b = torch.randn(2, 2048, 2048, device="cuda", dtype=torch.bfloat16)
    caller = plain(config)
    first = caller(a, b)
    assert all(torch.equal(caller(a, b), first) for _ in range(20))


@pytest.mark.parametrize("seed", range(8))
def test_random_epilogues(seed):
    problem = ct.GemmProblem(300, 400, 136, epilogue=random_epilogue(seed))
    config = (cases.config(128, 128), cases.SPLIT, cases.SWAPPED)[seed % 3]
    caller = ct.CuteGemmTemplate(problem).generate(config)
    assert GpuBenchmarker(problem, CUDA).check(caller) is None


@pytest.mark.parametrize("config", [cases.config(128, 128), dsl_cases.SMALL], ids=str)
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_an_activation_is_within_rounding_for_every_fp16_input(activation, config):
    x = torch.arange(-(2**15), 2**15, device="cuda").short().view(torch.float16).view(256, 256)
    problem = ct.GemmProblem(256, 256, 8, "fp16", epilogue=f"{activation}(acc + x[m,n])")
    zeros = torch.zeros(256, 8, device="cuda", dtype=torch.float16)
    template = ct.CuteDSLGemmTemplate if config is dsl_cases.SMALL else ct.CuteGemmTemplate
    found = template(problem).generate(config)(zeros, zeros.T, x)
    expected = evaluate(problem.graph, {"acc": zeros[0, 0], "x": x}, torch.float64)[0]
    torch.testing.assert_close(found.double(), expected, rtol=6e-4, atol=1e-5, equal_nan=True)
