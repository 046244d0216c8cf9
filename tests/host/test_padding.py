"""GEMMs whose M Inductor has padded."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.inductor import survey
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
