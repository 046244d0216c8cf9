"""The benchmarker's verdicts. These want a GPU that nothing else is using."""

import time

import pytest
import torch

from cutlass_templates.bench.timer import measure
from tests.gpu.helpers import ints

CYCLES_PER_US = 1800
BOTH_MODES = pytest.mark.parametrize("may_capture", [True, False])


def spin(us, host_delay_us=0):
    def run(_):
        until = time.perf_counter() + host_delay_us / 1e6
        while time.perf_counter() < until:
            pass
        torch.cuda._sleep(us * CYCLES_PER_US)

    return run


@BOTH_MODES
def test_the_faster_kernel_wins_however_slow_its_host(may_capture):
    contenders, sets = {"fast": spin(3, host_delay_us=100), "slow": spin(6)}, [(ints(8),)] * 8
    for _ in range(20):
        times = measure(contenders, sets, warmup_ms=1, may_capture=may_capture)
        assert times["fast"] < times["slow"]


@BOTH_MODES
def test_a_kernels_place_among_the_contenders_does_not_matter(may_capture):
    sets = [(ints(4096, 4096), ints(4096, 4096))]
    times = measure(dict.fromkeys(range(8), torch.mm), sets * 4, may_capture=may_capture)
    assert times[0] == pytest.approx(times[7], rel=0.03)
