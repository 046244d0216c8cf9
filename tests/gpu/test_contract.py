"""The numerical contract, and torch's switches, on our kernels."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.direct import plans
from cutlass_templates.inductor.autotune import benchmark, choices
from tests.contract_cases import Contract, ours
from tests.gpu.helpers import assert_exact, exact, ints, our_launches, randn
from tests.switches import deterministic, without_split_k

MAX_AUTOTUNE = "max-autotune-no-cudagraphs"


class TestThroughInductor(Contract):
    device = "cuda"


@pytest.mark.parametrize("ours_us", [1.0, 100.0])
def test_a_product_of_one_row_is_as_wide_as_it_was_written(ours_us, monkeypatch):
    def function(x, h, w, v, u, plain):
        halves = (h.half() @ u.half()).float()
        return x @ w.t().float(), h.float() @ v.t().float(), halves, F.linear(h, plain)

    monkeypatch.setattr(benchmark, "run", lambda *_: benchmark.Outcome(ours_us, 10.0))
    h, w = ints(1, 64) * 64 + 3, ints(96, 64) * 3
    inputs = h.float() + 1 / 64, h, w, w.clone(), w.T.contiguous(), w.clone()
    compiled = torch.compile(function, backend="cutlass", mode=MAX_AUTOTUNE)
    found, expected = compiled(*inputs), function(*inputs)
    for i in (0, 1, 3):
        assert torch.equal(found[i], expected[i])
    assert (found[2] - exact(h, w.T)).abs().max() <= (expected[2] - exact(h, w.T)).abs().max()
    assert our_launches(partial(compiled, *inputs)) >= (ours_us < 10)
    assert sum(entry.count for entry in ct.report()) == 4


def test_triton_rounds_the_product_that_it_keeps(monkeypatch):
    monkeypatch.setattr(benchmark, "run", lambda *_: benchmark.Outcome(100.0, 10.0))
    monkeypatch.setattr(choices, "_offer", lambda *_: (None, list))
    a = torch.full((64, 32), 64, dtype=torch.float16, device="cuda")
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    compiled = torch.compile(lambda: (a @ a.T) * 0.25, backend="cutlass", options=options)
    assert compiled().isinf().all()


def test_rows_past_the_last_group_are_cleaned(setting):
    setting("FORCE", 1)
    compiled = torch.compile(lambda *x: torch.nan_to_num(torch._grouped_mm(*x)), backend="cutlass")
    x, w = ints(512, 64), ints(2, 128, 64).mT
    offsets = torch.tensor([208, 400], dtype=torch.int32, device="cuda")
    for _ in range(2):
        poisoned = [x.new_full((512, 128), math.nan) for _ in range(8)]
        del poisoned
        found = compiled(x, w, offsets)
        assert found.isfinite().all()
    assert_exact(found[208:400], exact(x[208:400], w[1]))
    assert our_launches(partial(compiled, x, w, offsets)) == 1


def epilogue_of(values, text, out_dtype):
    b = torch.zeros(len(values), 8, dtype=torch.bfloat16, device="cuda")
    b[:, 0] = values
    return ct.gemm(torch.eye(8, device="cuda").bfloat16(), b.T, text, out_dtype=out_dtype)[0]


@pytest.mark.parametrize("family", ["cute", "dsl"])
class TestApproximations:
    @pytest.fixture(autouse=True)
    def _family(self, family, setting):
        setting("FAMILY", family)
        plans._plans.clear()
        plans._programs.clear()

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
    def test_at_the_end_of_the_range(self, dtype):
        text = "exp(acc) / (1 + exp(acc)), log(sigmoid(-acc))"
        a = torch.ones(8, 8, dtype=torch.bfloat16, device="cuda")
        one, log = ct.gemm(a, a * 11, text, out_dtype=dtype)
        torch.testing.assert_close((one, log), (torch.ones_like(one), torch.full_like(log, -88)))

    @pytest.mark.parametrize("text", ["exp(acc)", "sigmoid(-acc)"])
    def test_in_fp32_they_are_within_a_few_ulp(self, text):
        x = torch.arange(20, 84, 0.5, device="cuda").double()
        true = x.exp() if text == "exp(acc)" else (-x).sigmoid()
        assert (epilogue_of(x, text, torch.float32) / true - 1).abs().max() < 4 * 2**-23

    def test_gelus_cores_are_exact_elsewhere(self):
        x = torch.arange(-8, 8, 0.25, device="cuda").double()
        for text, true in (
            ("log(1 + tanh(acc))", F.logsigmoid(2 * x) + math.log(2)),
            ("log(0.5 * (1 + erf(acc * 0.70710678)))", torch.special.log_ndtr(x)),
        ):
            found = epilogue_of(x, text, torch.bfloat16)
            torch.testing.assert_close(found.double(), true, rtol=2**-7, atol=2e-7)
            assert ct.gemm(randn(256, 1024), randn(1024, 256) / 32, text).isfinite().all()


ROWS = (1, 7, 16, 100, 1500)


def check_rows_alone(run):
    x = randn(max(ROWS), 8192)
    whole = run(x)
    for m in ROWS:
        others = torch.cat([randn(m - 1, 8192), x[5:6]])
        assert torch.equal(run(x[:m]), whole[:m]), m
        assert torch.equal(run(others)[-1], whole[5]), m
        assert our_launches(partial(run, others)) == 1


def test_without_split_k_a_direct_calls_row_depends_on_nothing_else(setting):
    setting("EFFORT", "fast")
    w = randn(256, 8192)
    run = partial(ct.gemm, b=w.T, out_dtype=torch.float32)
    x = randn(1500, 8192)
    assert not torch.equal(run(x[:16]), run(x)[:16])  # or this would show nothing
    with without_split_k():
        check_rows_alone(run)


@pytest.mark.parametrize("dynamic", [False, True])
def test_without_split_k_a_compiled_row_depends_on_nothing_else(dynamic):
    w, bias = randn(256, 8192) / 64, randn(256)
    function = lambda x: F.gelu(F.linear(x, w, bias))  # noqa: E731
    with without_split_k():
        check_rows_alone(
            torch.compile(function, backend="cutlass", mode=MAX_AUTOTUNE, dynamic=dynamic)
        )
    assert not any("split-K" in str(entry) for entry in ct.report())


def test_deterministic_algorithms_give_the_same_bits_at_any_effort(setting):
    x, w, results = randn(48, 8192), randn(256, 8192), []
    for effort in ("none", "fast"):
        setting("EFFORT", effort)
        torch.compiler.reset()
        with deterministic():
            compiled = torch.compile(lambda x, w: (x @ w.T, (w @ x.T).tanh()), backend="cutlass")
            results.append(compiled(x, w))
            assert our_launches(partial(compiled, x, w)) == 2
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert {entry.stock_us for entry in ours()} == {None}
