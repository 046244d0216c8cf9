"""One weight whose product is cut in half, and outputs that are put together again."""

import pytest
import torch
import torch.nn.functional as F

from tests.host.stand_in import ints, rewritten

X, W, BIAS = ints(2, 8, 24), ints(32, 24), ints(32)
CUTS = {
    "chunk": lambda y: y.chunk(2, -1),
    "split": lambda y: y.split([16, 16], 2),
    "slices": lambda y: (y[..., :16], y[..., 16:]),
    "reversed": lambda y: y.chunk(2, -1)[::-1],
}


def swiglu(y, cut=CUTS["chunk"]):
    gate, up = cut(y)
    return F.silu(gate) * up


def targets(graph):
    return {str(node.target) for node in graph.graph.nodes}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize(
    "linear",
    [
        lambda x, w, _: F.linear(x, w),
        F.linear,
        lambda x, w, c: (x.flatten(0, 1) @ w.T + c).view(2, 8, 32),
    ],
    ids=["no bias", "addmm", "mm then add"],
)
def test_a_stacked_weight_is_one_gated_call(gpu, linear, cut):
    graph = rewritten(lambda *inputs: swiglu(linear(*inputs), CUTS[cut]), X, W, BIAS)
    assert [problem.graph.products for problem in gpu.problems] == [("gate", "up")]
    assert not targets(graph) & {"aten.mm.default", "aten.addmm.default", "aten.cat.default"}


def test_the_whole_product_is_stored_in_place_for_its_other_readers(gpu):
    graph = rewritten(lambda *inputs: (y := F.linear(*inputs), swiglu(y)), X, W, BIAS)
    assert [len(problem.outputs) for problem in gpu.problems] == [3]
    assert "aten.cat.default" not in targets(graph)


@pytest.mark.parametrize(
    "function",
    [
        lambda y: swiglu(y, lambda y: y.chunk(2, 1)),
        lambda y: swiglu(y, lambda y: (y[..., ::2], y[..., 1::2])),
        lambda y: swiglu(y, lambda y: y.chunk(4, -1)[:2]),
        lambda y: swiglu(y.view(2, 16, 16)),
        lambda y: (swiglu(y), y[..., 16:]),
        lambda y: [half.relu() for half in y.chunk(2, -1)],
    ],
    ids=["rows", "interleaved", "quarters", "reshaped", "a half escapes", "halves never meet"],
)
def test_other_cuts_leave_the_gemm_whole(gpu, function):
    graph = rewritten(lambda x, w: function(F.linear(x, w)), X, W)
    assert not gpu.launches
    assert sum(node.target is torch.ops.aten.mm.default for node in graph.graph.nodes) == 1


def test_the_gemm_is_not_put_off_past_a_mutation(gpu):
    def function(x, w, bias):
        a = x.flatten(0, 1).clone()
        product = a @ w.T
        torch.ops.aten.copy_.default(a, w[:16])
        return swiglu(product + bias), a

    rewritten(function, X, W, BIAS)
    assert not gpu.launches


def test_a_stacked_weight_that_loses_stays_one_gemm(gpu):
    gpu.ours_us = lambda task, against: 11.0 if task.is_stacked else 1.0
    graph = rewritten(lambda x, w: swiglu(F.linear(x, w)), X, W)
    assert not gpu.launches
    assert sum(node.target is torch.ops.aten.mm.default for node in graph.graph.nodes) == 1


@pytest.mark.parametrize(
    ("join", "is_packed"),
    [
        (lambda p, q: torch.cat([q, p], -1), True),
        (lambda p, q: torch.cat([p, q], 1), False),
        (lambda p, q: torch.cat([p, q, p], -1), False),
        (lambda p, q: (torch.cat([p, q], -1), p.sum(0)), False),
    ],
    ids=["columns", "rows", "repeated", "read elsewhere"],
)
def test_outputs_are_packed_only_for_a_cat_of_columns(gpu, join, is_packed):
    graph = rewritten(lambda x, w: join((y := F.linear(x, w)).relu(), y * 2), X, W)
    assert len(gpu.launches) == 1
    assert ("aten.cat.default" not in targets(graph)) == is_packed
