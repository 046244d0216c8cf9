"""Reductions as users meet them. test_kernel.py and test_differential.py cover each schedule."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from tests import kernel_cases as cases
from tests.gpu.helpers import assert_exact, exact, ints
from tests.switches import without_split_k

STATISTICS = "y = acc * g[m // 100, n]; y, sum(y * y, n), amax(y, m)"


def expected(a, b, g):
    y = exact(a, b) * g.repeat_interleave(100, -2)[..., : a.shape[-2], :]
    return y, (y * y).sum(-1), y.amax(-2)


def drawn(m=1030, n=520, k=136):
    return ints(m, k), ints(n, k).T, ints(-(-m // 100), n)


def assert_all_exact(found, a, b, g):
    for each, wanted in zip(found, expected(a, b, g), strict=True):
        assert_exact(each, wanted)


@pytest.mark.parametrize("m", [1, 16, 1030])
def test_gemm_tunes_and_reduces(m, setting):
    setting("EFFORT", "fast")
    a, b, g = drawn(m)
    assert_all_exact(ct.gemm(a, b, STATISTICS, g=g), a, b, g)


@pytest.mark.parametrize("config", [cases.PINGPONG, cases.WORKSPACE], ids=str)
def test_a_cuda_graph_replays_both_kernels(config):
    caller = cases.template_for_any_size({"epilogue": STATISTICS}).generate(config)
    inputs = drawn()
    caller(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [caller(*inputs) for _ in range(3)]
    for _ in range(3):
        for old, new in zip(inputs, drawn(), strict=True):
            old.copy_(new)
        graph.replay()
        for found in results:
            assert_all_exact(found, *inputs)


@pytest.mark.parametrize("own_streams", [False, True])
def test_calls_in_flight_never_share_their_partials(own_streams):
    caller = cases.template_for_any_size({"epilogue": STATISTICS}).generate(cases.PINGPONG)
    sets = [drawn() for _ in range(4)]
    caller(*sets[0])
    torch.cuda.synchronize()

    def run(inputs):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            return [caller(*inputs) for _ in range(50)]

    with ThreadPoolExecutor(len(sets)) as threads:
        results = list(threads.map(run, sets))
    torch.cuda.synchronize()
    for inputs, calls in zip(sets, results, strict=True):
        for found in calls:
            assert_all_exact(found, *inputs)


def test_a_following_gemm_waits_for_the_finished_reduction():
    first = cases.template_for_any_size({"epilogue": "amax(acc, n)"}).generate(cases.PINGPONG)
    options = {"epilogue": "acc - top[m]", "input_dtypes": {"top": "fp32"}}
    second = cases.template_for_any_size(options).generate(cases.PINGPONG)
    for _ in range(20):
        a, b, _ = drawn(4096, 4096, 64)
        found, product = second(a, b, first(a, b)), exact(a, b)
        assert_exact(found, product - product.amax(-1, keepdim=True))


def test_without_split_k_a_rows_sum_depends_on_no_other_row(setting):
    setting("EFFORT", "fast")
    a, b = (torch.randn(*x, device="cuda").bfloat16() for x in ((3000, 1024), (2000, 1024)))
    with without_split_k():
        whole = ct.gemm(a, b.T, "sum(acc * acc, n)")
        for rows in (1, 17, 300):
            assert torch.equal(ct.gemm(a[-rows:], b.T, "sum(acc * acc, n)"), whole[-rows:])


def test_a_compiled_block_fuses_its_gate_and_its_bias_gradient(setting):
    def block(x, up, bias, down, gate):
        return x + gate * F.linear(F.linear(x, up, bias).relu(), down)

    setting("EFFORT", "none")
    setting("FORCE", 1)
    ct.report(clear=True)
    inputs, gradient = [ints(3, 200, 16), ints(32, 16), ints(32), ints(16, 32)], ints(3, 200, 16)
    gate, results = ints(3, 1, 16), []
    for function in (block, torch.compile(block, backend="cutlass")):
        leaves = [each.clone().requires_grad_() for each in inputs]
        y = function(*leaves, gate)
        results.append((y, *torch.autograd.grad(y, leaves, gradient)))
    torch.testing.assert_close(*results, rtol=2**-7, atol=0)
    fused = " ".join(entry.fused or "" for entry in ct.report() if entry.kernel)
    assert "[m//200,n]" in fused and ", m)" in fused


def test_a_tensors_fp8_scale_comes_from_the_epilogue(setting):
    def quantised(x, weight):
        y = F.linear(x, weight).relu()
        peak = y.abs().amax()
        return (y.float() * (256 / peak.float())).to(torch.float8_e4m3fn).float(), peak

    setting("FORCE", 1)
    inputs = ints(300, 64), ints(200, 64)
    found, peak = torch.compile(quantised, backend="cutlass")(*inputs)
    expected, true_peak = quantised(*inputs)
    assert_exact(peak, true_peak)
    torch.testing.assert_close(found, expected, rtol=2**-3, atol=0)  # one step of e4m3, at a tie
    assert ["amax(" in entry.fused for entry in ct.report()] == [True]
