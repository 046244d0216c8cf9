"""What a comparison with the baseline makes of its timings."""

import math
from types import SimpleNamespace

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.bench.timer import Timing
from cutlass_templates.inductor.autotune import baseline, benchmark
from cutlass_templates.inductor.task import Task
from cutlass_templates.runtime import driver
from cutlass_templates.spec.device import named_device

TASK = Task(ct.GemmProblem(16, 32, 32, epilogue="relu(acc)"))
OURS = SimpleNamespace(name="cutlass_00000000", runtime_args={})


@pytest.fixture
def run(monkeypatch):
    """Times our kernel, given the times of ours, of Inductor's search and of plain Inductor."""

    def run(**times):
        monkeypatch.setattr(
            benchmark, "measure", lambda each, _: {name: Timing([times[name]]) for name in each}
        )
        return benchmark.run(TASK, OURS, benchmark.Against.INDUCTOR, torch.device("cpu"))

    monkeypatch.setattr(driver, "describe", lambda _: named_device("h100"))
    monkeypatch.setattr(baseline, "as_compiled", lambda *_, **__: lambda *inputs: None)
    return run


@pytest.mark.parametrize("us", [0.0, -1.0, math.nan])
def test_an_impossible_time_is_refused_and_not_stored(run, us):
    with pytest.raises(ct.DeviceError, match="which no kernel takes"):
        run(ours=us, baseline=10.0, plain=10.0)
    assert run(ours=9.0, baseline=10.0) == benchmark.Outcome(9.0, 10.0)


def test_a_baseline_that_is_far_too_slow_is_not_believed(run):
    assert run(ours=5.0, baseline=30.0, plain=6.0) == benchmark.Outcome(5.0, 6.0)
    assert run() == benchmark.Outcome(5.0, 6.0)


@pytest.mark.parametrize(
    ("first_us", "second_us", "expected"),
    [
        (9.5, 9.5, benchmark.Outcome(9.5, 10.0)),
        (9.5, 10.5, benchmark.Outcome(10.5, 10.0)),
        (8.0, None, benchmark.Outcome(8.0, 10.0, 1.0)),
        (10.5, None, benchmark.Outcome(10.5, 10.0, 1.0)),
    ],
)
@pytest.mark.usefixtures("run")
def test_only_a_gain_within_the_spread_is_timed_again(first_us, second_us, expected, monkeypatch):
    def measure(_timed, _sets, rounds=None):
        if rounds:
            return {"ours": Timing([second_us]), "baseline": Timing([10.0])}
        return {"ours": Timing([first_us]), "baseline": Timing([9.0, 10.0, 11.0])}

    monkeypatch.setattr(benchmark, "measure", measure)
    assert benchmark.run(TASK, OURS, benchmark.Against.INDUCTOR, torch.device("cpu")) == expected
