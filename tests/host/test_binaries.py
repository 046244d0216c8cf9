"""The keys of binaries, and what can go wrong with a compiler, for every family."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from cuda.bindings import driver as cu

import cutlass_templates as ct
from cutlass_templates.build import pool, toolchain
from cutlass_templates.build.binaries import get_binary
from cutlass_templates.build.dsl import DSLJob
from cutlass_templates.build.library import LibraryJob
from cutlass_templates.build.nvcc import CompileJob, InterruptedBuildError
from cutlass_templates.runtime import calls, driver, launcher
from tests.host.helpers import wait_for
from tests.host.keys import edit_keeping_the_time, keys
from tests.host.stores import FORK, H100, PROBLEM

JOB = CompileJob("cutlass_00000000", "the source", (("ct/a.cuh", "a header"),), "sm_90a")


@pytest.fixture(params=[CompileJob, LibraryJob, DSLJob])
def job(request, fake_dsl):
    return request.param(JOB.name, JOB.source, JOB.headers, JOB.arch)


def test_all_that_the_compiler_sees_is_in_the_key(job, fake_nvcc):
    changes = [
        {},
        {"source": "x"},
        {"headers": (("ct/a.cuh", "x"),)},
        {"arch": "sm_80"},
        {"flags": ("-G",)},
    ]
    for change in changes * 2:
        get_binary(replace(job, **change))
    assert fake_nvcc.runs() == len(changes)


@pytest.mark.parametrize("job", [CompileJob, LibraryJob], indirect=True)
def test_another_toolchain_builds_afresh(job, fake_nvcc, monkeypatch, tmp_path):
    get_binary(job)
    fake_nvcc.install("13.1.0")
    get_binary(job)
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-G")
    get_binary(job)
    edit_keeping_the_time(tmp_path / "cutlass/include/cute/config.hpp")
    toolchain._find.cache_clear()
    get_binary(job)
    assert fake_nvcc.runs() == 4


def test_another_install_path_and_hash_seed_hit_and_an_edited_header_misses(
    fake_nvcc, tmp_path, setting
):
    root, fingerprint = Path(__file__).parents[2], toolchain.find_toolchain().fingerprint
    for name in ("cutlass_templates", "templates"):
        shutil.copytree(root / name, tmp_path / "elsewhere" / name)
    env = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": str(root)}
    run = [sys.executable, "-m", "tests.host.keys"]
    out = subprocess.check_output(run, cwd=tmp_path / "elsewhere", env=env)
    moved, edited = json.loads(out)
    assert moved == keys()
    assert not set(edited) & set(moved)

    setting("NVCC", shutil.copy(tmp_path / "nvcc-13.0.88", tmp_path / "elsewhere"))
    setting("CUTLASS_DIR", shutil.move(tmp_path / "cutlass", tmp_path / "elsewhere"))
    assert toolchain.find_toolchain().fingerprint == fingerprint


def test_a_builder_that_is_killed_leaves_nothing_in_the_way(job, fake_nvcc):
    fake_nvcc.before_each_build("sleep 2")
    builder = FORK.Process(target=get_binary, args=(job,))
    builder.start()
    wait_for(lambda: fake_nvcc.runs() or not builder.is_alive())
    os.kill(builder.pid, signal.SIGKILL)
    builder.join()
    fake_nvcc.before_each_build("")
    assert (get_binary(job).cubin, fake_nvcc.runs()) == (b"the source", 2)


@pytest.mark.parametrize("damage", ["truncated", "missing", "another's"])
def test_a_damaged_binary_is_built_again_with_one_warning(job, fake_nvcc, logged, damage):
    path, other = (get_binary(x).path for x in (job, replace(job, name="other", source="other")))
    if damage == "truncated":
        path.write_bytes(b"the")
    elif damage == "missing":
        path.unlink()
    else:
        shutil.copytree(other.parent, path.parent, dirs_exist_ok=True)
    assert get_binary(job).cubin == get_binary(job).cubin == b"the source"
    assert (fake_nvcc.runs(), logged.text.count("the damaged cache entry")) == (3, 1)


def test_a_file_in_place_of_the_cache_costs_one_warning(fake_nvcc, cache_dir, logged):
    cache_dir.write_text("a file is in the way")
    assert get_binary(JOB).cubin == get_binary(JOB).cubin == b"the source"
    assert (fake_nvcc.runs(), logged.text.count("cannot write to the cache")) == (1, 1)


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_miss_with_no_compiler_names_cause_and_cure(job, setting, no_dsl, frozen):
    setting("NVCC", "/no/such/nvcc")
    setting("FROZEN", frozen)
    no_dsl()
    cause = "FROZEN forbids" if frozen else "(nvcc was not found|is not installed).*pip install"
    with pytest.raises(ct.BuildError, match=cause):
        get_binary(job)


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("kill -9 $$", "signal 9.*JOBS"),
        ("echo Killed >&2; exit 137", "signal 9.*JOBS"),
        ("echo 'g++: fatal error: Killed signal terminated program' >&2; exit 1", "Killed.*JOBS"),
        ("echo 'a.h(9): catastrophic error: out of memory' >&2; exit 1", "out of memory.*JOBS"),
        ("echo 'fatal error: No space left on device' >&2; exit 1", "out of space.*TMPDIR"),
        ("for x in kernel.*; do head -c 4096 /bin/sh > $x; done", "out of space.*TMPDIR"),
    ],
)
def test_a_passing_failure_is_told_from_a_bad_source(job, fake_nvcc, failure, cause):
    fake_nvcc.before_each_build(failure)
    with pytest.raises(InterruptedBuildError, match=cause):
        pool.submit(job).result()
    fake_nvcc.before_each_build("")
    assert pool.submit(job).result().cubin == b"the source"


def test_a_bad_source_is_reported_and_not_cached(job, fake_nvcc):
    fake_nvcc.before_each_build("echo 'error: oops' >&2; exit 2")
    with pytest.raises(ct.BuildError, match=f"failed on {job.name}: error: oops") as failure:
        pool.submit(job).result()
    assert not isinstance(failure.value, InterruptedBuildError)
    fake_nvcc.before_each_build("")
    assert pool.submit(job).result().cubin == b"the source"


def test_an_nvcc_that_fails_under_a_path_with_a_dollar_is_named(fake_nvcc, tmp_path, setting):
    (tmp_path / "a$b").mkdir()
    setting("NVCC", shutil.copy(tmp_path / "nvcc-13.0.88", tmp_path / "a$b"))
    fake_nvcc.before_each_build("echo 'fatal error: cuda_runtime.h: No such file' >&2; exit 1")
    with pytest.raises(ct.BuildError, match=r"cannot run from .*a\$b, as its path holds \$"):
        get_binary(JOB)


def test_an_old_nvcc_is_named(fake_nvcc):
    fake_nvcc.before_each_build("echo \"Unsupported gpu architecture 'compute_100a'\" >&2; exit 1")
    with pytest.raises(ct.BuildError, match=r"cannot build for sm_100a.*needs 12\.8"):
        get_binary(replace(JOB, arch="sm_100a"))
    fake_nvcc.install("11.8.89")
    with pytest.raises(ct.BuildError, match=r"is version 11\.8\.89"):
        get_binary(JOB)


@pytest.mark.parametrize("family", [ct.CuteGemmTemplate, ct.CuteDSLGemmTemplate])
def test_a_driver_that_is_older_than_the_compiler_is_named(family, fake_dsl, monkeypatch):
    request = family(PROBLEM, H100).generate().request
    refusal = (cu.CUresult.CUDA_ERROR_INVALID_IMAGE, None)
    monkeypatch.setattr(cu, "cuModuleLoadData", lambda image: refusal)
    monkeypatch.setattr(driver, "describe", lambda index: H100)
    monkeypatch.setattr(driver, "version", lambda: (12, 4))
    monkeypatch.setattr(driver, "pushed_context", contextlib.nullcontext)
    with pytest.raises(ct.DeviceError, match=r"supports CUDA 12\.4.*update the driver"):
        launcher.LoadedKernel(request._job, request._launch, 0)


def test_a_library_whose_runtime_is_newer_than_the_driver_gives_the_cure():
    library = SimpleNamespace(ct_prepare=lambda: b"CUDA driver version is insufficient")
    with pytest.raises(ct.DeviceError, match=r"insufficient.*update the driver"):
        calls.library_enqueue(JOB.name, library, 132, None)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Gives a function that makes this one of 64 cores."""

    def pretend(gib, limits):
        for name, text in ({"cpu.max": "max 100", "memory.max": "max"} | limits).items():
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(pool, "_CGROUP", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
        memory = SimpleNamespace(available=int(gib * 2**30))
        monkeypatch.setattr(pool.psutil, "virtual_memory", lambda: memory)

    return pretend


@pytest.mark.parametrize(
    ("gib", "limits", "jobs"),
    [
        (16, {}, 16),
        (512, {}, 64),
        (0.1, {}, 1),
        (512, {"cpu.max": "400 100"}, 4),
        (512, {"memory.max": str(2**33)}, 8),
    ],
)
def test_jobs_are_capped_by_cores_and_by_memory(machine, gib, limits, jobs):
    machine(gib, limits)
    assert pool.worker_count() == jobs


@pytest.mark.parametrize(
    ("gpu", "gib", "at_once"), [("a100", 16, 16), ("b200", 16, 5), ("b200", 2, 1)]
)
def test_large_builds_take_a_larger_share(machine, own_pool, monkeypatch, gpu, gib, at_once):
    machine(gib, {})
    job = ct.CollectiveGemmTemplate(PROBLEM, gpu).generate().request._job
    started, go_on = [], threading.Event()
    monkeypatch.setattr(pool, "get_binary", lambda job: started.append(job) or go_on.wait(120))
    builds = [pool.submit(replace(job, flags=(str(i),))) for i in range(20)]
    wait_for(lambda: len(started) >= at_once)
    time.sleep(0.1)
    running = len(started)
    go_on.set()
    assert (running, [each.result(120) for each in builds]) == (at_once, [True] * 20)


def test_a_build_that_is_waited_for_goes_before_those_that_are_foreseen(
    fake_nvcc, own_pool, setting, monkeypatch
):
    setting("JOBS", 1)
    job = ct.CuteGemmTemplate(PROBLEM, "h100").generate().request._job
    jobs = [replace(job, flags=(str(i),)) for i in range(5)]
    started, go_on = [], threading.Event()
    monkeypatch.setattr(pool, "get_binary", lambda job: started.append(job) or go_on.wait(120))
    builds = [pool.prefetch(jobs[0])]
    wait_for(lambda: started)
    builds += map(pool.prefetch, jobs[1:4])
    assert [pool.submit(jobs[i]) is builds[i] for i in (3, 0)] == [True, True]
    builds.append(pool.submit(jobs[4]))
    go_on.set()
    assert all(each.result(120) for each in builds)
    assert [*map(jobs.index, started)] == [0, 3, 4, 1, 2]


def test_a_build_that_was_cancelled_can_be_asked_for_again(
    fake_nvcc, own_pool, setting, monkeypatch
):
    setting("JOBS", 1)
    first = ct.CuteGemmTemplate(PROBLEM, "h100").generate().request._job
    second, started, go_on = replace(first, flags=("2",)), [], threading.Event()
    monkeypatch.setattr(pool, "get_binary", lambda job: started.append(job) or go_on.wait(120))
    pool.submit(first)
    assert pool.submit(second).cancel()
    again = pool.prefetch(second)
    go_on.set()
    assert again.result(120) and started == [first, second]
