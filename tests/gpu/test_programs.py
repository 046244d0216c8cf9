"""The compiler's differential test."""

import math

import pytest

from cutlass_templates.inductor.autotune import benchmark, selection
from tests.drawn import programs

DEFAULT_PROGRAMS = 100


def pytest_generate_tests(metafunc):
    first, count = map(metafunc.config.getoption, ("--seed", "--programs"))
    metafunc.parametrize("seed", range(first, first + (count or DEFAULT_PROGRAMS)))


@pytest.fixture(autouse=True)
def _few_builds(monkeypatch, setting):
    """Kernels have a test of their own, so two ranges of M will do, with no trial."""
    monkeypatch.setattr(selection, "BUCKETS", {64: 64, math.inf: 192})
    setting("TRIAL_SECONDS", 0)


def test_a_drawn_program(seed, monkeypatch, record_property, logged):
    program = programs.draw(seed)
    ours_us = programs.rigged_outcome(program)
    monkeypatch.setattr(benchmark, "run", lambda task, *_: benchmark.Outcome(ours_us(task), 10.0))
    record_property("of their calls on our kernels", programs.check(program, "cuda"))
    record_property("programs", 1)
    assert "is rejected for" not in logged.text
