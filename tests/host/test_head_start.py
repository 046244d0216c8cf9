"""The builds for all of a graph's comparisons start before the first."""

import gc
import weakref

import pytest
import torch
from torch._inductor import config, metrics
from torch._inductor.graph import GraphLowering

from cutlass_templates import compat
from cutlass_templates.inductor.autotune import contenders
from cutlass_templates.inductor.autotune.head_start import _start
from cutlass_templates.inductor.autotune.precedents import Race
from cutlass_templates.tune import api, loop
from tests.host.stand_in import ints, rewritten

CPU = torch.device("cpu")
INPUTS = (ints(8, 24), ints(24, 32), ints(32, 16), ints(16, 40))


def two_fused_and_one_plain(x, first, second, third):
    return ((x @ first).relu() @ second * 0.5) @ third


@pytest.fixture
def race(gpu):
    rewritten(two_fused_and_one_plain, *INPUTS)
    return Race((gpu.subgraphs[0].calls[0][0],), CPU, gpu.subgraphs[0])


def test_each_fusion_gets_one(gpu, race):
    assert [task.problem.n for task in gpu.head_starts] == [32, 16]


@pytest.mark.parametrize(
    ("backends", "has_workers", "lowerings", "kernels"),
    [("ATEN,TRITON", True, 1, 0), ("ATEN", True, 1, 1), ("ATEN", False, 0, 0)],
)
def test_it_goes_as_far_as_the_workers_can_use_and_waits_for_none(
    race, monkeypatch, backends, has_workers, lowerings, kernels
):
    lowered, run = [], GraphLowering.run
    monkeypatch.setattr(GraphLowering, "run", lambda *args: lowered.append(1) or run(*args))
    waits, wait = [], compat.AsyncCompile.wait
    monkeypatch.setattr(compat.AsyncCompile, "wait", lambda *args: waits.append(1) or wait(*args))
    monkeypatch.setattr(contenders, "_compiled_ahead", ahead := {})
    monkeypatch.setattr(compat.AsyncCompile, "use_process_pool", lambda *_: has_workers)
    metrics.reset()
    with config.patch(max_autotune_gemm=True, max_autotune_gemm_backends=backends):
        _start(race)
    assert (len(lowered), min(1, metrics.generated_kernel_count)) == (lowerings, kernels)
    assert not waits
    for each in ahead.values():  # later tests share its build, which must not outlive its folder
        each(*contenders.subgraph_inputs(race.subgraph, CPU))
    assert len(waits) == kernels


@pytest.mark.parametrize(("later", "compilations"), [({}, 1), ({"max_autotune_gemm": True}, 2)])
def test_the_comparison_runs_the_baseline_that_it_compiled(race, monkeypatch, later, compilations):
    lowered, run = [], GraphLowering.run
    monkeypatch.setattr(GraphLowering, "run", lambda *args: lowered.append(1) or run(*args))
    inputs = contenders.subgraph_inputs(race.subgraph, CPU)
    with config.patch(max_autotune_gemm_backends="ATEN"):
        contenders.start_kernels(race.subgraph, CPU, has_search=False)
        with config.patch(later):
            compiled = contenders._compiled_before(race.subgraph, inputs, CPU)
    for _ in range(2):
        torch.testing.assert_close(compiled(*inputs)[0], (inputs[0] @ inputs[1]).relu())
    assert len(lowered) == compilations


def test_its_tensors_are_freed_with_no_collection(race, monkeypatch):
    made, draw = [], contenders.subgraph_inputs

    def drawn(*args):
        inputs = draw(*args)
        made.extend(weakref.ref(each.untyped_storage()) for each in inputs)
        return inputs

    monkeypatch.setattr(contenders, "subgraph_inputs", drawn)
    gc.disable()
    try:
        contenders.start_kernels(race.subgraph, CPU, has_search=False)
        assert [each() is None for each in made] == [True, True]
    finally:
        gc.enable()


def test_the_other_buckets_of_each_gemm_are_queued_before_the_first_is_tuned(gpu, monkeypatch):
    events = []
    monkeypatch.setattr(loop, "prebuild", lambda x, *_: events.append((x.problem.m, x.problem.n)))
    monkeypatch.setattr(api, "tuned", lambda x, *_: events.append("tuned") or x.generate())
    x = INPUTS[0].clone()
    torch._dynamo.mark_dynamic(x, 0, min=2, max=64)
    torch.compile(two_fused_and_one_plain, backend="cutlass")(x, *INPUTS[1:])
    assert set(events[: events.index("tuned")]) == {(m, n) for m in (8, 64) for n in (32, 16, 40)}
