"""Inductor's search of Triton GEMMs is left out only where it cannot win."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch._inductor import config

import cutlass_templates as ct
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.autotune import benchmark, triton_search
from cutlass_templates.inductor.graph import nodes
from cutlass_templates.inductor.task import Task
from cutlass_templates.runtime import driver
from cutlass_templates.spec.device import named_device
from tests.host.stand_in import ints, rewritten

CPU = torch.device("cpu")
REGULAR = ct.GemmProblem(16, 256, 256, epilogue="relu(acc)")
OURS = SimpleNamespace(name="cutlass_00000000", runtime_args={})


@pytest.fixture(autouse=True)
def _max_autotune():
    with config.patch(max_autotune=True, max_autotune_gemm_backends="ATEN,TRITON"):
        yield


@pytest.mark.parametrize(
    "change",
    [
        *({"n": 248}, {"k": 248}, {"n": 257}, {"batch": 2}, {"layout": "cr"}, {"dtype": "int8"}),
        *({"dtype": "tf32"}, {"operand_alignment": 2}, {"grouped": True}, {"sparse": True}),
    ],
    ids=str,
)
def test_an_irregular_product_keeps_it(change):
    assert triton_search.is_needless(Task(REGULAR), CPU)
    assert not triton_search.is_needless(Task(replace(REGULAR, **change)), CPU)


def test_it_stays_where_it_is_the_users_only_backend():
    with config.patch(max_autotune_gemm_backends="TRITON"):
        assert not triton_search.is_needless(Task(REGULAR), CPU)


@pytest.mark.parametrize(("m", "is_needless"), [(16, False), (256, True)])
def test_a_weight_that_is_computed_keeps_it_for_few_rows(gpu, m, is_needless):
    rewritten(lambda x, w: (x @ w.bfloat16()).relu(), ints(m, 256), ints(256, 256).float())
    (subgraph,) = gpu.subgraphs
    assert triton_search.is_needless_in(subgraph, subgraph.calls[0][0], CPU) == is_needless


@pytest.mark.parametrize(
    ("tail", "ours_us", "is_needless"),
    [
        (lambda y: y, 10.2, True),
        (lambda y: y, 11.0, False),
        (lambda y: y.view(-1).atan(), 9.0, False),
        (lambda y: y.atan().sum(-1), 9.0, True),
    ],
)
def test_a_plain_gemm_keeps_it_if_we_are_slow_or_it_could_fuse_more(tail, ours_us, is_needless):
    graph = survey.trace(lambda x, w: tail(x @ w), ints(16, 256), ints(256, 256)).graph
    (gemm,), outcome = nodes.gemms_in(graph), benchmark.Outcome(ours_us, 10.0)
    assert triton_search.is_needless_for(gemm, Task(REGULAR), outcome) == is_needless


@pytest.mark.parametrize(
    ("efforts", "backends"),
    [(["default", "max", "default"], ["ATEN", "ATEN,TRITON"]), (["max", "fast"], ["ATEN,TRITON"])],
)
def test_a_comparison_with_the_search_stands_for_one_without_but_not_the_reverse(
    monkeypatch, setting, efforts, backends
):
    def measure(*_):
        timed.append(config.max_autotune_gemm_backends)
        return benchmark.Outcome(1.0, 2.0)

    timed = []
    monkeypatch.setattr(driver, "describe", lambda _: named_device("h100"))
    monkeypatch.setattr(benchmark, "_measure", measure)
    for effort in efforts:
        setting("EFFORT", effort)
        benchmark.run(Task(REGULAR), OURS, benchmark.Against.INDUCTOR, CPU)
    assert timed == backends
