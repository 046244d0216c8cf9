"""Convolutions that are GEMMs, and their epilogues."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.graph import convolutions
from cutlass_templates.inductor.passes import convolution
from tests.convolution_models import FEATURES as X
from tests.convolution_models import MIX as W
from tests.convolution_models import MODELS
from tests.host.stand_in import ints, rewritten


@pytest.mark.parametrize("name", MODELS)
def test_each_is_one_launch_with_the_strides_that_eager_gives(gpu, name):
    function, inputs, sizes, epilogue = MODELS[name]
    graph = rewritten(function, *inputs)
    assert [(x.gemm, x.fused) for x in ct.report()] == [(f"{sizes} bf16 rc", epilogue)]
    assert len(gpu.launches) == 1 and "convolution" not in graph.code
    assert graph(*inputs).squeeze().stride() == function(*inputs).squeeze().stride()


@pytest.mark.parametrize("name", MODELS)
def test_both_sides_of_the_comparison_give_the_same(gpu, name):
    function, inputs, *_ = MODELS[name]
    rewritten(function, *inputs)
    (subgraph,) = gpu.subgraphs
    assert "aten.convolution" in subgraph.text
    gpu.assert_sides_agree(subgraph)


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        (X.contiguous(), W, {}),
        (X, W, {"padding": 1}),
        (X, ints(24, 8, 1, 1), {"groups": 2}),
        (X, ints(24, 16, 3, 3), {}),
        (X, ints(24, 16, 2, 2), {"stride": (2, 1)}),
        (X, ints(24, 16, 2, 2), {"stride": 2, "dilation": 2}),
        (X.float(), W.float(), {}),
    ],
    ids=["channels first", "padded", "groups", "3x3", "overlapping", "dilated", "fp32"],
)
def test_any_other_is_left_and_listed(gpu, x, weight, options):
    rewritten(lambda x, weight: F.conv2d(x, weight, **options).relu(), x, weight)
    assert not gpu.launches
    assert [entry.notes for entry in ct.report()] == [("we have no kernel for it",)]


def test_a_transposed_one_is_left(gpu):
    rewritten(lambda x, weight: F.conv_transpose2d(x, weight, stride=2), X, ints(16, 16, 2, 2))
    assert not gpu.launches


def test_one_that_loses_stays_as_it_was(gpu):
    gpu.ours_us = lambda *_: 11.0
    function, inputs, *_ = MODELS["bottleneck"]
    assert rewritten(function, *inputs).code == survey.trace(function, *inputs).code
    (entry,) = ct.report()
    assert entry.gemm == "2x24x6x6 convolution" and "baseline is faster" in entry.notes[0]


def test_values_that_are_read_on_the_way_are_stored(gpu):
    def function(x, weight):
        y = F.conv2d(x, weight)
        return y, (z := y.relu()), z * z.mean((2, 3), keepdim=True)

    rewritten(function, X, W)
    assert [len(problem.outputs) for problem in gpu.problems] == [2]


def test_one_may_feed_the_next(gpu):
    def function(x, first, second):
        return F.conv2d(F.conv2d(x, first).relu(), second) + x

    graph = rewritten(function, X, W, ints(16, 24, 1, 1))
    assert len(gpu.launches) == 2 and "clone" not in graph.code


def test_proposing_changes_no_graph():
    function, inputs, *_ = MODELS["bottleneck"]
    graph = survey.trace(function, *inputs).graph
    before = str(graph)
    (rewrite,) = convolution.propose(next(convolutions.products_in(graph)))
    assert str(graph) == before
    assert {*rewrite.subgraph, *rewrite.results, *rewrite.sources} <= set(graph.nodes)


@pytest.mark.parametrize("name", ["patch embedding", "bottleneck"])
def test_one_graph_serves_every_batch(gpu, name):
    function, inputs, *_ = MODELS[name]
    compiled = torch.compile(function, backend="cutlass")
    for batch in (2, 3, 5):
        own = [x[[0, 1, 1, 0, 1][:batch]] if x.dim() == 4 and len(x) == 2 else x for x in inputs]
        gpu.launches.clear()
        torch.testing.assert_close(compiled(*own), function(*own), rtol=0.02, atol=0.02)
        assert len(gpu.launches) == 1
    assert sum(entry.count for entry in ct.report()) == 2


def test_a_reader_of_the_storage_sees_the_layout_that_eager_gives(gpu):
    def function(x, weight):
        return (F.conv2d(x, weight, stride=2) * 2).as_strided((5, 7), (11, 3)) + 1

    inputs = ints(2, 4, 6, 6), ints(24, 4, 2, 2)
    assert torch.equal(torch.compile(function, backend="cutlass")(*inputs), function(*inputs))
    assert len(gpu.launches) == 1


def test_a_frozen_cache_that_lacks_it_gives_no_warning(gpu, setting, logged):
    setting("FROZEN", 1)
    rewritten(F.conv2d, X, W)
    assert not gpu.launches and "the cache has no kernel for it" in str(ct.report())
    assert {record.levelname for record in logged.records} <= {"INFO"}
