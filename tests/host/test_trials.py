"""The trial worker as a real process, with a script in place of its GPU."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from cuda.bindings import driver as cu

import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.build.binaries import get_binary
from cutlass_templates.runtime import driver, tensors
from cutlass_templates.runtime.binding import bind
from cutlass_templates.runtime.isolation import supervisor, trials, worker
from cutlass_templates.spec.device import named_device
from cutlass_templates.tune import api, loop
from tests.host.stand_in import Benchmarker, ints
from tests.processes import comes_true, is_running

#: A trial's name says what its kernel does.
SCRIPT = """
import os, time
from cutlass_templates.runtime.isolation import worker

class Gpu:
    def __init__(self):
        if "FULL" in os.environ:
            raise worker.DeviceError("the GPU is too full")
    def prepare(self, trial):
        self.name = trial.name
        return lambda stream: {"hang": lambda: time.sleep(30), "crash": os.abort}.get(trial.name, int)()
    def fault(self):
        heavy = {"torch", "sympy", "numpy"} & set(sys.modules)
        return {"trap": "TRAP", "tell": f"{os.environ['CUDA_VISIBLE_DEVICES']} {heavy}"}.get(self.name)
    def clear(self):
        pass

worker.Gpu = Gpu
serve("""  # noqa: E501
PROBLEM = ct.GemmProblem(24, 32, 16)
UUIDS = {0: bytes(range(16)), 1: bytes(range(16, 32))}


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    """Two GPUs. Notes each that the driver is asked about."""
    state = SimpleNamespace(asked=set(), compute_mode=0)

    def get(index):
        state.asked.add(index)
        return index

    def uuid_of(handle):
        return 0, SimpleNamespace(bytes=UUIDS[handle])

    monkeypatch.setattr(driver, "_handle", get)
    monkeypatch.setattr(driver, "describe", lambda index: named_device("h100"))
    monkeypatch.setattr(cu, "cuDeviceGetAttribute", lambda *_: (0, state.compute_mode))
    monkeypatch.setattr(cu, "cuDeviceGetUuid_v2", uuid_of, raising=False)
    monkeypatch.setattr(supervisor, "_PROGRAM", supervisor._PROGRAM.replace("serve(", SCRIPT))
    monkeypatch.setattr(supervisor, "_supervisors", {})
    monkeypatch.setattr(trials, "_has_run", {})
    yield state
    supervisor.stop_all()


def ask(name, index=0, limit_s=20):
    return supervisor.of_gpu(index).ask(worker.Trial(name, b"", None, None, 1, []), limit_s)


def worker_id():
    return supervisor.of_gpu(0).process.popen.pid


def try_out(job):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensors, "require_on_gpu", lambda *_: None)
        values = (ints(24, 16), ints(16, 32), ints(24, 32))
        binding = bind(PROBLEM, values[:2], values[2:])
    binding = tensors.Binding(**vars(binding) | {"device": torch.device("cuda", 0)})
    trials.run(job, get_binary(job), PROBLEM, [binding], values, None, None)


def job_of(place=0):
    template = ct.CuteGemmTemplate(PROBLEM, "h100")
    return template.generate(template.configs()[place]).request._job


@pytest.mark.parametrize(
    ("name", "limit_s", "reason"),
    [("trap", 20, "TRAP"), ("hang", 0.1, "did not finish in 0.1 s"), ("crash", 20, "signal 6")],
)
def test_a_fault_ends_the_worker_and_the_next_trial_has_a_new_one(name, limit_s, reason):
    supervisor.of_gpu(0).start()
    first = worker_id()
    word, text = ask(name, limit_s=limit_s)
    assert (word, reason in text, is_running(first)) == (worker.FAULTED, True, False)
    assert ask("good") == (worker.PASSED, "")


def test_threads_share_one_worker_and_its_loss_is_no_kernels_fault():
    ask("good")
    first = worker_id()
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(ask, ["good"] * 20)) == {(worker.PASSED, "")}
    assert worker_id() == first
    os.kill(first, signal.SIGKILL)
    assert ask("good") == (worker.PASSED, "")


def test_a_worker_sees_only_its_gpu_and_imports_little(gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    assert ask("tell", index=1)[1] == "GPU-10111213-1415-1617-1819-1a1b1c1d1e1f set()"
    assert gpus.asked == {1}


def test_tuning_for_one_gpu_asks_about_no_other(gpus, monkeypatch, fake_nvcc):
    def describe(index):
        gpus.asked.add(index)
        return named_device("h200" if index else "a100")

    monkeypatch.setattr(driver, "describe", describe)
    monkeypatch.setattr(api, "GpuBenchmarker", Benchmarker)
    device = torch.device("cuda", 1)
    winner = api.tuned(api.template_for(PROBLEM, device), device, "none")
    assert (winner.request._job.arch, gpus.asked, set(supervisor._supervisors)) == (
        "sm_90a",
        {1},
        {1},
    )


def test_an_idle_worker_ends_unless_it_is_kept(monkeypatch):
    monkeypatch.setattr(supervisor, "IDLE_S", 0.05)
    with trials.expecting(0):
        first = worker_id()
        ask("good")
        assert not comes_true(lambda: not is_running(first), limit_s=0.2)
    assert comes_true(lambda: not is_running(first))


PARENT = """
import os, subprocess, sys, time
from multiprocessing.connection import Pipe
ours, theirs = Pipe()
ids = [str(theirs.fileno()), str(os.getpid())]
child = subprocess.Popen([sys.executable, "-c", sys.argv[1], *ids, *sys.path], pass_fds=[theirs.fileno()])
from cutlass_templates.runtime.isolation.worker import Trial
ours.recv(), ours.send(Trial("hang", b"", None, None, 1, [])), ours.recv()
print(child.pid, flush=True)
time.sleep(30)
"""  # noqa: E501


def test_a_worker_in_a_hung_kernel_ends_with_its_parent():
    command = [sys.executable, "-c", PARENT, supervisor._PROGRAM]
    with subprocess.Popen(command, cwd=Path(ct.__file__).parents[1], stdout=subprocess.PIPE) as top:
        child = int(top.stdout.readline())
        top.kill()
    assert comes_true(lambda: not is_running(child), limit_s=10)


@pytest.mark.parametrize("cause", ["too full", "one process at a time"])
def test_where_no_worker_can_run_there_is_one_warning(cause, gpus, monkeypatch, fake_nvcc, logged):
    if cause == "too full":
        monkeypatch.setenv("FULL", "1")
    else:
        gpus.compute_mode = 3
    for place in range(2):
        try_out(job_of(place))
    assert [cause in each.message for each in logged.records] == [True]
    assert (log.counters["tried"], supervisor.of_gpu(0).process) == (0, None)


def test_a_pass_is_remembered_beside_the_binary(fake_nvcc):
    job = job_of()
    assert trials.is_due(job)
    try_out(job)
    trials._has_run.clear()
    assert not trials.is_due(job)
    with trials.insisting():
        assert trials.is_due(job)
    trials._has_run.clear()
    fake_nvcc.install("13.1.1")
    get_binary(job)
    assert trials.is_due(job)


def test_a_search_starts_a_worker_and_a_stored_winner_needs_none(fake_nvcc):
    def tune():
        supervisor.stop_all()
        trials._has_run.clear()
        before = set(psutil.Process().children())
        result = loop.tune(ct.CuteGemmTemplate(PROBLEM, "h100"), Benchmarker(), "none", gpu_index=0)
        started = set(psutil.Process().children()) - before
        return len(started), trials.is_due(result.winner.request._job)

    assert tune() == (1, True)  # this judge launches nothing
    assert tune() == (0, False)
    fake_nvcc.install("13.1.1")
    assert tune() == (0, True)


@pytest.mark.parametrize(("name", "value"), [("FROZEN", 1), ("TRIAL_SECONDS", 0)])
def test_settings_that_start_no_worker(setting, name, value):
    setting(name, value)
    with trials.expecting(0), trials.insisting():
        assert (trials.is_due(job_of()), supervisor.of_gpu(0).process) == (False, None)


@pytest.mark.parametrize(("stride", "ends"), [(1, [2, 5, 8]), (2, [2, 2, 5, 5, 8, 8]), (2**20, [])])
def test_made_up_offsets_do_not_grow_with_a_long_stride(stride, ends):
    views = {"offsets": tensors.View((3, 1, 1), (stride, 0, 0))}
    binding = tensors.Binding({"batch": 3, "m": 8}, views, (8, 16), torch.device("cpu"))
    assert memoryview(trials._even_offsets(binding)).cast("i").tolist() == ends
