"""The benchmarker's verdicts. These want a GPU that nothing else is using."""

import signal
import subprocess
import sys
import time

import pytest
import torch

from cutlass_templates.bench.timer import measure
from tests.gpu.helpers import ints

CYCLES_PER_US = 1800
BOTH_MODES = pytest.mark.parametrize("may_capture", [True, False])
NEIGHBOUR = """
import time, torch
x, until = torch.randn(4096, 4096, device="cuda"), time.monotonic() + 120
print(float((x @ x).sum()), flush=True)
while time.monotonic() < until:
    x @ x
"""


@pytest.fixture
def busy_neighbour():
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield
        was_running = process.poll() is None
        process.kill()
    assert was_running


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


@BOTH_MODES
@pytest.mark.usefixtures("busy_neighbour")
def test_the_faster_kernel_wins_beside_a_busy_process(may_capture):
    sets = [(ints(8),)] * 8
    for us in range(40, 160, 6):
        contenders = {"fast": spin(us), "slow": spin(round(1.15 * us))}
        times = measure(contenders, sets, warmup_ms=1, may_capture=may_capture)
        assert times["fast"] < times["slow"]


def test_a_host_that_is_late_with_every_launch_adds_nothing(monkeypatch):
    def late(graph, real=torch.cuda.CUDAGraph.replay):
        time.sleep(0.003)
        real(graph)

    sets = [(ints(8),)] * 8
    prompt = measure({"kernel": spin(20)}, sets, warmup_ms=1)["kernel"]
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", late)
    assert measure({"kernel": spin(20)}, sets, warmup_ms=1)["kernel"] < 2 * prompt


@pytest.fixture
def _heeding_ctrl_c():
    """A shell starts a background job with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("step", ["after capture_begin", "before capture_end", "after capture_end"])
@pytest.mark.usefixtures("_heeding_ctrl_c")
def test_ctrl_c_leaves_no_stream_captured(step, monkeypatch):
    when, name = step.split()

    def interrupted(*args, real=getattr(torch.cuda.CUDAGraph, name), **named):  # noqa: B008
        monkeypatch.setattr(torch.cuda.CUDAGraph, name, real)
        if when == "after":
            real(*args, **named)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(torch.cuda.CUDAGraph, name, interrupted)
    sets = [(ints(8),)] * 8
    with pytest.raises(KeyboardInterrupt):
        measure({"kernel": torch.neg}, sets, warmup_ms=1)
    torch.cuda.synchronize()
    assert torch.randn(8, device="cuda").isfinite().all()
    assert measure({"kernel": torch.neg}, sets, warmup_ms=1)["kernel"] > 0
