"""The compiler's differential test, through the real Inductor on the CPU."""

import pytest
import torch

from tests.drawn import programs

DEFAULT_PROGRAMS = 12


def pytest_generate_tests(metafunc):
    first, count = map(metafunc.config.getoption, ("--seed", "--programs"))
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(first, first + (count or DEFAULT_PROGRAMS)))


def test_a_drawn_program(gpu, seed, record_property):
    program = programs.draw(seed)
    gpu.ours_us = lambda task, _: programs.rigged_outcome(program)(task)
    calls = programs.check(program, "cpu")
    assert gpu.launches or not calls
    record_property("programs", 1)
    record_property("of their calls on our kernels", calls)


@pytest.mark.parametrize(
    ("count", "step", "faulty"),
    [(1, 2**-23, ["1"]), (1, 2**-21, ["0", "1"]), (2, 2**-23, ["0", "1"])],
)
def test_only_a_single_loss_may_be_out_by_a_rounding_of_its_sum(count, step, faulty):
    program, right = programs.draw(12), [torch.full([count], -5e-6)] * 2
    faults = programs._faults(program, right, right, right, [x + step for x in right])
    assert [each.split()[1] for each in faults] == faulty
