"""What the driver does with a rewrite, whichever pass proposes it."""

from dataclasses import replace

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.autotune import benchmark
from cutlass_templates.inductor.graph import nodes
from cutlass_templates.inductor.passes import epilogue, gated, rewrite_driver
from cutlass_templates.inductor.passes.rewrite import Rewrite
from tests.host.stand_in import ints, rewritten

X, FIRST, SECOND = ints(8, 32), ints(32, 48), ints(48, 16)


def two_layers(x, first, second):
    return ((x @ first).relu() @ second).relu()


def both_layers(gemm, rejected):
    """A pass whose one rewrite spans two GEMMs."""
    gemms = list(nodes.gemms_in(gemm.graph))
    if len(gemms) == 2 and gemm is gemms[0]:
        first, second = (next(epilogue.propose(each)) for each in gemms)
        inputs = tuple(first.results.get(x, x) for x in second.calls[0].inputs)
        call = replace(second.calls[0], inputs=inputs)
        results = dict.fromkeys(second.results, call)
        yield Rewrite((*first.subgraph, *second.subgraph), (*first.calls, call), results)


@pytest.mark.parametrize(("ours_us", "launches"), [(9.0, 2), (11.0, 0)])
def test_a_rewrite_of_two_calls_is_timed_once_and_taken_whole(gpu, monkeypatch, ours_us, launches):
    monkeypatch.setattr(rewrite_driver, "STAGES", [[both_layers]])
    gpu.ours_us = lambda *_: ours_us
    rewritten(two_layers, X, FIRST, SECOND)
    assert (len(gpu.launches), [len(each.calls) for each in gpu.subgraphs]) == (launches, [2])


def test_one_that_crosses_an_effect_is_refused_before_it_is_timed(gpu, monkeypatch):
    def function(x, first, second):
        hidden = (x @ first).relu()
        drawn = torch.ops.aten.bernoulli.p(x, 1.0)
        return (hidden @ second).relu(), drawn

    monkeypatch.setattr(rewrite_driver, "STAGES", [[both_layers]])
    rewritten(function, X, FIRST, SECOND)
    assert (gpu.launches, gpu.subgraphs) == ([], [])
    assert "would cross an effect" in str(ct.report())


def test_one_that_reads_its_own_result_is_refused():
    graph = survey.trace(two_layers, X, FIRST, SECOND).graph
    first, second = (next(epilogue.propose(each)) for each in nodes.gemms_in(graph))
    joined = Rewrite(first.subgraph + second.subgraph, second.calls, second.results)
    with pytest.raises(ct.CantImplementError, match="computed after it"):
        rewrite_driver.check(joined)


def test_proposing_changes_no_graph():
    def function(x, w):
        gate, up = (whole := (x @ w).view(2, 4, 48)).chunk(2, -1)
        return gate.relu() * up, whole

    graph = survey.trace(function, X, FIRST).graph
    before = str(graph)
    (rewrite,) = gated.propose(next(nodes.gemms_in(graph)))
    assert str(graph) == before
    assert {*rewrite.subgraph, *rewrite.results, *rewrite.sources} <= set(graph.nodes)


def test_a_gain_within_the_spread_is_not_taken(gpu, monkeypatch):
    monkeypatch.setattr(benchmark, "run", lambda *_: benchmark.Outcome(9.8, 10.0, 0.3))
    rewritten(two_layers, X, FIRST, SECOND)
    assert not gpu.launches
    assert all("within the noise" in entry.notes[0] for entry in ct.report())
    assert len(ct.report()) == 2
