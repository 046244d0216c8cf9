"""GEMMs whose M or N Inductor has padded."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.autotune import contenders
from cutlass_templates.inductor.graph import nodes
from tests.host.stand_in import ints, rewritten

X, Q, K, V = ints(4, 32), ints(64, 32), ints(16, 32), ints(16, 32, seed=1)


def padded(x, weight, bias=None, rows=4):
    return F.linear(F.pad(x, (0, 0, 0, rows)), weight, bias)[:-rows]


def projections(x, q, k, v):
    return padded(x, q), F.linear(x, k), F.linear(x, v)


def test_q_joins_k_and_v_and_is_timed_against_its_padded_form(gpu):
    graph = rewritten(projections, X, Q, K, V)
    assert [entry.gemm for entry in ct.report()] == ["4x(64+16+16)x32 bf16 rc"]
    assert len(gpu.launches) == 1 and "pad" not in graph.code
    (subgraph,) = gpu.subgraphs
    assert subgraph.text.count("constant_pad_nd") == 1
    gpu.assert_sides_agree(subgraph)


@pytest.mark.parametrize("bias", [None, ints(64), ints(1, 64)])
def test_it_gets_its_epilogue(gpu, bias):
    rewritten(lambda x, weight: padded(x, weight, bias).relu(), X, Q)
    assert [(x.gemm, x.fused[:4]) for x in ct.report()] == [("4x64x32 bf16 rc", "max(")]


def test_one_that_loses_is_padded_again(gpu):
    gpu.ours_us = lambda *_: 11.0
    graph, original = (run(lambda *x: padded(*x), X, Q) for run in (rewritten, survey.trace))
    assert {x.target for x in graph.graph.nodes} == {x.target for x in original.graph.nodes}
    assert [entry.count for entry in ct.report()] == [1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.linear(F.pad(x, (0, 0, 0, 4)), w)[:5],
        lambda x, w: F.linear(F.pad(x, (0, 0, 0, 4)), w)[1:5],
        lambda x, w: F.linear(F.pad(x, (0, 0, 0, 4)), w)[::2],
        lambda x, w: F.linear(F.pad(x, (0, 0, 4, 0)), w)[:4],
        lambda x, w: (y := F.linear(F.pad(x, (0, 0, 0, 4)), w))[:4] + y[4:],
        lambda x, w: padded(x, w, ints(8, 64)),
        lambda x, w: padded(x.T.contiguous().T, w),
    ],
    ids=["more rows", "other rows", "every other", "in front", "read", "matrix bias", "by columns"],
)
def test_padding_that_matters_stays(gpu, function):
    assert "constant_pad_nd" in rewritten(function, X, Q).code


ODD = ints(61, 32)


def with_odd_n(x, weight, bias=None, rows=0):
    """As Inductor writes it."""
    a, b = F.pad(x, (0, 0, 0, rows)) if rows else x, F.pad(weight.T, (0, 3, 0, 0))
    if bias is not None and bias.shape[-1] > 1:
        bias = torch.cat([bias, bias.new_zeros(*bias.shape[:-1], 3)], -1)
    whole = a @ b if bias is None else torch.addmm(bias, a, b)
    return (whole[:-rows] if rows else whole)[:, :-3]


@pytest.mark.parametrize(
    ("bias", "rows"), [(None, 0), (ints(61), 0), (ints(1, 61), 4), (ints(1), 0), (ints(4, 61), 0)]
)
def test_an_odd_n_is_timed_against_its_padded_form(gpu, bias, rows):
    graph = rewritten(lambda x, weight: with_odd_n(x, weight, bias, rows).relu(), X, ODD)
    assert [(x.gemm, x.fused[:4]) for x in ct.report()] == [("4x61x32 bf16 rc", "max(")]
    assert "pad" not in graph.code and "cat" not in graph.code
    before = gpu.subgraphs[0].function("before", torch.device("cpu"))
    inputs = contenders.subgraph_inputs(gpu.subgraphs[0], torch.device("cpu"))
    found = survey.trace(lambda *x: before(*x), *inputs).graph
    assert [nodes.value(x).shape for x in nodes.gemms_in(found)] == [(4 + rows, 64)]


def test_a_reduction_that_reads_the_odd_rows_is_timed_too(gpu):
    rewritten(lambda x, weight: with_odd_n(x, weight).softmax(-1), X, ODD)
    assert gpu.subgraphs and all("amax" in each.text for each in gpu.subgraphs)


@pytest.mark.parametrize(("ours_us", "step"), [(1.0, 61), (11.0, 64)])
def test_a_returned_result_has_eagers_strides_if_we_win(gpu, ours_us, step):
    def head(x, weight, bias):
        return with_odd_n(x, weight, bias, rows=4).unflatten(0, (2, 2))

    gpu.ours_us = lambda *_: ours_us
    found = torch.compile(head, backend="cutlass")(X, ODD, bias := ints(61))
    assert torch.equal(found, head(X, ODD, bias)) and found.stride() == (2 * step, step, 1)
    assert [(x.count, bool(x.kernel)) for x in ct.report()] == [(1, step == 61)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: with_odd_n(x, w),
        lambda x, w: with_odd_n(x, w) @ w,
        lambda x, w: with_odd_n(x, w).as_strided((2, 8), (64, 1)) * 2,
        lambda x, w: with_odd_n(x, w.T.contiguous().T) * 2,
        lambda x, w: (x @ F.pad(w.T, (0, 3, 0, 0)))[:, 1:62] * 2,
        lambda x, w: (x @ F.pad(w.T, (3, 0, 0, 0)))[:, :61] * 2,
        lambda x, w: (F.pad(x, (0, 8, 0, 0)) @ F.pad(w.T, (0, 3, 0, 8)))[:, :61] * 2,
        lambda x, w: torch.addmm(F.pad(w[:, 0], (3, 0)), x, F.pad(w.T, (0, 3, 0, 0)))[:, :61] * 2,
    ],
    ids=["saved", "gemm", "as_strided", "by rows", "other columns", "in front", "and K", "bias"],
)
def test_padding_of_n_that_matters_stays(gpu, function):
    rewritten(function, X, ODD)
    assert ct.report()[0].gemm.startswith("4x64x")


def test_a_frozen_cache_with_only_the_padded_gemm_still_serves_it(machine, monkeypatch, setting):
    def launches():
        torch.compiler.reset()
        machine.values.clear()
        with torch._inductor.utils.fresh_cache():
            found = torch.compile(projections, backend="cutlass")(X, Q, K, V)
        assert all(map(torch.equal, found, projections(X, Q, K, V)))
        return sorted(len(values[0]) for values in machine.values)

    with monkeypatch.context() as patch:
        patch.setattr("cutlass_templates.inductor.passes.padding.remove", lambda graph: [])
        assert launches() == [4, 8]
    setting("FROZEN", 1)
    assert launches() == [4, 8]
    setting("FROZEN", 0)
    assert launches() == [4]
    setting("FROZEN", 1)
    assert launches() == [4]
