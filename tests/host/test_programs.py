"""The compiler's differential test, through the real Inductor on the CPU."""

from tests.drawn import programs

DEFAULT_PROGRAMS = 12


def pytest_generate_tests(metafunc):
    first, count = map(metafunc.config.getoption, ("--seed", "--programs"))
    metafunc.parametrize("seed", range(first, first + (count or DEFAULT_PROGRAMS)))


def test_a_drawn_program(gpu, seed, record_property):
    program = programs.draw(seed)
    gpu.ours_us = lambda task, _: programs.rigged_outcome(program)(task)
    calls = programs.check(program, "cpu")
    assert gpu.launches or not calls
    record_property("programs", 1)
    record_property("of their calls on our kernels", calls)
