"""Kernels that trap, hang or overrun cost themselves, and never this process's context."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.runtime.isolation import supervisor, trials
from examples.custom_template import SimpleConfig, SimpleGemmTemplate
from tests.gpu.families import CALLERS
from tests.gpu.helpers import assert_exact, exact, ints
from tests.processes import is_running

PROBLEM = ct.GemmProblem(128, 64, 32, dtype="fp32")
SPIN = """
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (now - start < 7000000000ull);
"""
#: By tile: a statement that the kernel starts with, and the reason for its rejection.
FAULTS = {
    16: ("__trap();", "failed its trial in a separate process: CUDA_ERROR_"),
    32: (SPIN, "did not finish in 4 s"),
    4: ("return;", "is nan"),
    10: ("params.out0(0, params.m, 0) = 1;", "CUDA_ERROR_ILLEGAL_ADDRESS"),
    12: ("*const_cast<float*>(params.a.data) = 1;", "failed its trial"),
}


class Faulty(SimpleGemmTemplate):
    def configs(self):
        return [SimpleConfig(tile) for tile in (*FAULTS, 8)]

    def render(self, config):
        fault = FAULTS.get(config.tile, ("",))[0]
        return super().render(config).replace("float acc = 0;", f"float acc = 0; {fault}")


class TrapsWhenTall(SimpleGemmTemplate):
    def configs(self):
        return [SimpleConfig(16), SimpleConfig(8)]

    def render(self, config):
        fault = "if (kTile == 16 && params.m > 128) __trap();"
        return super().render(config).replace("float acc = 0;", f"float acc = 0; {fault}")


@pytest.fixture(autouse=True)
def _nothing_has_run(monkeypatch, tmp_path):
    monkeypatch.setattr(trials, "_has_run", {})
    monkeypatch.setattr(trials, "MARK", f"has-run-{tmp_path.parent.name}-{tmp_path.name}")
    monkeypatch.setattr(supervisor.of_gpu(0), "_failure", ("", -1e9))


def operands(dtype=torch.float32):
    return ints(128, 32, dtype=dtype), ints(32, 64, dtype=dtype)


def check_product(caller, dtype=torch.float32):
    a, b = operands(dtype)
    assert_exact(caller(a, b), exact(a, b))


def test_bad_candidates_are_rejected_and_the_context_lives(setting, cache_dir):
    setting("CACHE_DIR", cache_dir)
    setting("TRIAL_SECONDS", 4)
    result = ct.autotune(Faulty(PROBLEM), effort="fast")
    reasons = {each.config.tile: each.rejection for each in result.candidates}
    for tile, (_, reason) in FAULTS.items():
        assert reason in reasons[tile]
    assert result.winner.config == SimpleConfig(8)
    check_product(result.winner)


def test_a_binary_that_has_run_is_tried_again_at_each_size_that_is_tuned(setting, cache_dir):
    setting("CACHE_DIR", cache_dir)
    winners = [ct.autotune(TrapsWhenTall(replace(PROBLEM, m=m))).winner for m in (128, 256)]
    assert [each.config.tile for each in winners] == [16, 8]


@pytest.mark.parametrize(
    ("family", "before", "after", "reason"),
    [
        ("cute", r'(extern "C"[^{]*\{)', r"\1 if (blockIdx.x == 0) ct::fault();", "ILLEGAL_ADDR"),
        ("collective", r"Kernel::run\(arguments, smem\);", "__trap();", "CUDA_ERROR_"),
        ("collective", r"return Kernel::launch.*", "abort();", "signal 6"),
    ],
)
def test_a_direct_call_of_a_faulty_kernel_is_an_error(family, before, after, reason):
    caller = CALLERS[family]()
    source, count = re.subn(before, after, caller.source)
    assert count == 1
    job = replace(caller.request._job, source=source)
    faulty = replace(caller, request=replace(caller.request, _job=job))
    with pytest.raises(ct.DeviceError, match=f"failed its trial.*{reason}"):
        faulty(*operands(torch.bfloat16))
    check_product(caller, torch.bfloat16)


@pytest.mark.parametrize("family", CALLERS)
def test_a_binary_has_one_trial_and_not_in_a_capture(family, logged):
    caller, (a, b) = CALLERS[family](), (ints(256, 1024), ints(1024, 264))
    caller.precompile()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        caller(a, b)
    assert log.counters["tried"] == 0
    for rows in (256, 256, 100):
        assert_exact(caller(a[:rows], b), exact(a[:rows], b))
    trials._has_run.clear()  # as in a new process
    check_product(CALLERS[family](), torch.bfloat16)
    assert (log.counters["tried"], logged.text) == (1, "")


def test_the_worker_needs_no_memory_for_large_tensors(logged):
    a, b = ints(65536, 64), ints(64, 32776)
    assert_exact(CALLERS["cute"]()(a, b)[-8:], exact(a[-8:], b))
    assert (log.counters["tried"], logged.text) == (1, "")


def test_with_no_room_for_a_worker_there_is_one_warning(monkeypatch, logged):
    greedy = (
        "import cutlass_templates.runtime.isolation.worker as w; w.MIN_FREE_BYTES = 2**60\nserve("
    )
    monkeypatch.setattr(supervisor, "_PROGRAM", supervisor._PROGRAM.replace("serve(", greedy))
    supervisor.of_gpu(0).stop()
    for family in ("cute", "split"):
        check_product(CALLERS[family](), torch.bfloat16)
    assert ["too full" in each.message for each in logged.records] == [True]


WARM_START = """
import os, psutil, torch, cutlass_templates as ct
a = torch.ones(256, 128, device="cuda", dtype=torch.bfloat16)
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # too late for this process, and not for a child
assert ct.gemm(a, a.T).eq(128).all()
print(ct.log.counters["tried"], *(x.pid for x in psutil.Process().children()))
"""


def test_a_cold_start_has_a_worker_until_it_exits_and_a_warm_start_has_none(setting, cache_dir):
    setting("CACHE_DIR", cache_dir)

    def run():
        return subprocess.check_output([sys.executable, "-c", WARM_START]).split()

    tried, worker = run()
    assert tried == b"2"  # with early loads, and without
    for mark in cache_dir.glob("binaries/*/*/has-run"):
        mark.unlink()  # as in a bundle
    assert run() == [b"0"]
    assert not is_running(int(worker))


FIRST_USE = """
import torch, cutlass_templates as ct
from cutlass_templates.tune.gpu_benchmarker import GpuBenchmarker
problem = ct.GemmProblem(256, 264, 128)
judge = GpuBenchmarker(problem, torch.device("cuda", 0))
print(judge.check(ct.CuteGemmTemplate(problem, "h100").generate()))
"""


def test_a_check_may_be_the_first_use_of_cuda():
    assert subprocess.check_output([sys.executable, "-c", FIRST_USE]).split() == [b"None"]
