"""What a compilation tunes, at which effort, and how early its builds start."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates import log, settings
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.passes import fusion, minor, prefetch, residual
from cutlass_templates.inductor.passes import norm as norm_pass
from cutlass_templates.inductor.task import Task
from cutlass_templates.tune import api, loop
from tests.host.stand_in import ints
from tests.host.test_residual import drawn, stream

X, W = ints(8, 24), ints(32, 24)


def summed(x, w):
    """Its fusion with the sum has a rival, without it."""
    return F.linear(x, w).relu().sum(-1)


def has_sum(problem):
    return bool(problem.reduced_outputs)


@pytest.fixture
def events(gpu, monkeypatch):
    """Each is "queued" or "tuned", a problem and an effort."""
    found = []

    def queue(template, effort=None):
        found.append(("queued", template.problem, effort or settings.effort()))

    def tune(template, device, effort=None):
        found.append(("tuned", template.problem, effort or settings.effort()))
        return template.generate()

    monkeypatch.setattr(loop, "prebuild", queue)
    monkeypatch.setattr(api, "tuned", tune)
    return found


def tuned(events):
    return {(problem, effort) for kind, problem, effort in events if kind == "tuned"}


@pytest.mark.parametrize(
    ("arguments", "effort", "expected"),
    [
        ({}, None, "fast"),
        ({}, "default", "default"),
        ({"mode": "max-autotune-no-cudagraphs"}, None, "default"),
        ({"options": {"max-autotune-gemm": True}}, None, "default"),
    ],
)
def test_the_effort_follows_the_mode_in_backward_too(events, setting, arguments, effort, expected):
    if effort:
        setting("EFFORT", effort)
    x = X.clone().requires_grad_()
    with torch._inductor.config.patch(max_autotune_gemm_backends="ATEN"):
        result = torch.compile(lambda x: (x @ W.T).relu(), backend="cutlass", **arguments)(x)
        result.backward(ints(8, 32))
    assert {(x.n, effort) for x, effort in tuned(events)} == {(32, expected), (24, expected)}
    assert settings.effort() == (effort or "default")


@pytest.mark.parametrize(
    ("effort", "sum_us", "expected", "is_summed"),
    [
        ("fast", 6.0, {(True, "fast")}, True),
        ("default", 4.0, {(True, "default"), (False, "fast")}, True),
        ("default", 6.0, {(True, "default"), (False, "fast"), (False, "default")}, False),
        ("max", 4.0, {(True, "max"), (False, "max")}, True),
    ],
)
def test_a_rival_gets_a_short_search_until_it_wins(
    gpu, events, setting, effort, sum_us, expected, is_summed
):
    setting("EFFORT", effort)
    gpu.ours_us = lambda task, against: sum_us if has_sum(task.problem) else 5.0
    torch.testing.assert_close(torch.compile(summed, backend="cutlass")(X, W), summed(X, W))
    assert {(has_sum(x), effort) for x, effort in tuned(events)} == expected
    assert [*map(has_sum, gpu.problems)] == [is_summed]


@pytest.mark.parametrize(("effort", "is_summed"), [("fast", True), ("default", False)])
def test_frozen_with_no_mode_it_chooses_as_the_cache_was_tuned(machine, setting, effort, is_summed):
    def run():
        torch._dynamo.mark_dynamic(x := X.clone(), 0, min=2, max=64)
        with torch._inductor.utils.fresh_cache():
            torch.testing.assert_close(torch.compile(summed, backend="cutlass")(x, W), summed(X, W))
        assert [*map(has_sum, machine.problems)] == [is_summed]

    machine.ours_us = lambda task, against: 6.0 if has_sum(task.problem) else 5.0
    setting("EFFORT", effort)
    run()
    machine.ship()
    setting("EFFORT", "")
    run()
    assert log.counters["benchmarked"] == 0


@pytest.fixture
def wide_stream(gpu, monkeypatch):
    """A graph whose later calls read fp32 only because the earlier ones are fused."""
    monkeypatch.setattr(norm_pass, "MIN_DEFERRED_VALUES", 1)
    monkeypatch.setattr(residual, "MAX_SMALL_VALUES", 0)
    gpu.ours_us = lambda task, against: 1.0 if has_sum(task.problem) else 9.0
    with torch.no_grad():
        yield survey.trace(stream, *drawn(8)).graph


def test_every_build_is_queued_before_the_first_search(events, wide_stream):
    fusion.fuse(wide_stream)
    first = [kind for kind, *_ in events].index("tuned")
    assert any(("x0", "fp32") in x.input_dtypes for x, _ in tuned(events))
    assert tuned(events) <= {(problem, effort) for _, problem, effort in events[:first]}


def test_looking_ahead_leaves_the_graph_as_it_was(wide_stream):
    def state():
        return str(wide_stream), [sorted(node.meta) for node in wide_stream.nodes]

    before = state()
    assert prefetch.start(wide_stream, lambda gemm: None)
    assert state() == before


def layers(x, first, *weights):
    x = F.linear(x, first).relu()
    for each in weights:
        x = F.linear(x, each).abs().clamp(max=1)
    return x


@pytest.mark.parametrize(
    ("count", "effort", "expected"),
    [(9, None, ("fast", "default")), (3, None, ("default",) * 2), (9, "default", ("default",) * 2)],
)
def test_a_gemm_that_runs_once_among_many_gets_a_shorter_search(
    events, setting, count, effort, expected
):
    if effort:
        setting("EFFORT", effort)
    inputs = (X, W, *(ints(32, 32) for _ in range(count)))
    compiled = torch.compile(layers, backend="cutlass", options={"max_autotune_gemm": True})
    with torch._inductor.config.patch(max_autotune_gemm_backends="ATEN"):
        torch.testing.assert_close(compiled(*inputs), layers(*inputs))
    assert {(x.k, effort) for x, effort in tuned(events)} == {*zip((24, 32), expected, strict=True)}
    assert {(x.k, e) for _, x, e in events if e == "default"} == {
        (x.k, e) for x, e in tuned(events) if e == "default"
    }


def test_a_minor_gemm_whose_fusion_loses_keeps_its_shorter_search(gpu, events):
    gpu.ours_us = lambda task, against: 50.0 if task.problem.k == 24 else 5.0
    inputs = (X, W, *(ints(32, 32) for _ in range(9)))
    torch.testing.assert_close(torch.compile(layers, backend="cutlass")(*inputs), layers(*inputs))
    found = {(x.graph.is_identity, effort) for x, effort in tuned(events) if x.k == 24}
    assert found == {(False, "none"), (True, "none")}
    first = [kind for kind, *_ in events].index("tuned")
    assert {(str(x), e) for _, x, e in events} == {(str(x), e) for _, x, e in events[:first]}


def test_a_minor_gemm_is_not_searched_in_full_as_the_rival_of_another(wide_stream, monkeypatch):
    """A first layer's Q, K and V have no fused norm, and so are a rival of every later layer's."""
    tasks = prefetch.start(wide_stream, lambda gemm: None)
    first = next(iter(tasks))
    monkeypatch.setattr(minor, "among", lambda rewrites: {x for x in rewrites if first in x})
    assert first not in prefetch.start(wide_stream, lambda gemm: None)


def test_a_long_gemm_is_not_minor_though_it_runs_once():
    block, head, small = ((Task(ct.GemmProblem(8192, n, 1024)),) for n in (4096, 128_000, 1024))
    assert minor.among([small, *[block] * 28, head]) == {small}
    assert minor.among([small, block, head]) == set()


def test_frozen_it_asks_for_no_rival_that_a_minor_fusion_never_met(machine):
    def model(x, last, *weights):
        return F.linear(layers(x, *weights), last).relu().sum(-1)

    inputs = (X, ints(16, 32), W, *(ints(32, 32) for _ in range(24)))

    def run():
        compiled = torch.compile(model, backend="cutlass", options={"max_autotune_gemm": True})
        with (
            torch._inductor.utils.fresh_cache(),
            torch._inductor.config.patch(max_autotune_gemm_backends="ATEN"),
        ):
            torch.testing.assert_close(compiled(*inputs), model(*inputs))
        assert any(map(has_sum, machine.problems))

    run()
    machine.ship()
    run()
    assert log.counters["benchmarked"] == 0
