import json
import multiprocessing
import os
import shutil
import signal
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import cutlass_templates as ct
from cutlass_templates.build import pool, toolchain
from cutlass_templates.build.binaries import get_binary
from cutlass_templates.build.nvcc import CompileJob

JOB = CompileJob("cutlass_00000000", "the source", (("ct/a.cuh", "a header"),), "sm_90a")
SPAWN = multiprocessing.get_context("spawn")


def test_a_binary_is_built_once(fake_nvcc, cache_dir):
    first = get_binary(JOB)
    assert first == get_binary(JOB)
    assert (first.path.read_bytes(), fake_nvcc.runs()) == (b"the source", 1)
    assert str(cache_dir.parent) not in first.path.with_name("entry.json").read_text()


def test_all_that_the_compiler_sees_is_in_the_key(fake_nvcc, monkeypatch, tmp_path):
    changes = [
        {},
        {"source": "x"},
        {"headers": (("ct/a.cuh", "x"),)},
        {"arch": "sm_80"},
        {"flags": ()},
    ]
    for change in changes:
        get_binary(replace(JOB, **change))
    fake_nvcc.install("13.1.0")
    get_binary(JOB)
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-G")
    get_binary(JOB)
    (tmp_path / "cutlass/include/cute/config.hpp").write_text("edited")
    toolchain._find.cache_clear()
    get_binary(JOB)
    assert fake_nvcc.runs() == len(changes) + 3


def test_sixteen_processes_on_one_cold_key_compile_once(fake_nvcc):
    fake_nvcc.before_each_build("sleep 3")
    with SPAWN.Pool(16) as processes:
        binaries = processes.map(get_binary, [JOB] * 16, chunksize=1)
    assert ({each.cubin for each in binaries}, fake_nvcc.runs()) == ({b"the source"}, 1)


def test_a_builder_that_is_killed_leaves_nothing_in_the_way(fake_nvcc):
    fake_nvcc.before_each_build("sleep 2")
    builder = SPAWN.Process(target=get_binary, args=(JOB,))
    builder.start()
    while builder.is_alive() and not fake_nvcc.runs():
        time.sleep(0.02)
    os.kill(builder.pid, signal.SIGKILL)
    builder.join()
    fake_nvcc.before_each_build("")
    assert (get_binary(JOB).cubin, fake_nvcc.runs()) == (b"the source", 2)


@pytest.mark.parametrize(
    ("name", "content"), [("kernel.cubin", b"the"), ("entry.json", b""), ("entry.json", b"[1\xff")]
)
def test_damage_is_repaired_with_one_warning(fake_nvcc, logged, name, content):
    get_binary(JOB).path.with_name(name).write_bytes(content)
    assert get_binary(JOB).cubin == get_binary(JOB).cubin == b"the source"
    assert (fake_nvcc.runs(), logged.text.count("damaged")) == (2, 1)


def test_an_entry_of_a_newer_format_is_left_alone(fake_nvcc, logged):
    entry = get_binary(JOB).path.with_name("entry.json")
    entry.write_text('{"format": 99}')
    assert get_binary(JOB).cubin == b"the source"
    assert json.loads(entry.read_text()) == {"format": 99}
    assert "from a newer cutlass-templates" in logged.text


def test_a_cache_that_cannot_be_written_costs_one_warning(fake_nvcc, cache_dir, logged):
    cache_dir.write_text("a file is in the way")
    assert get_binary(JOB).cubin == get_binary(JOB).cubin == b"the source"
    assert (fake_nvcc.runs(), logged.text.count("cannot write to the cache")) == (1, 1)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("NVCC", "/no/such/nvcc", "nvcc was not found.*pip install"), ("FROZEN", 1, "FROZEN forbids")],
)
def test_a_moved_cache_needs_no_compiler(fake_nvcc, cache_dir, setting, name, value, cause):
    get_binary(JOB)
    setting("CACHE_DIR", shutil.move(cache_dir, cache_dir.with_name("moved")))
    setting(name, value)
    assert get_binary(JOB).cubin == b"the source"
    with pytest.raises(ct.BuildError, match=cause):
        get_binary(replace(JOB, source="another"))


@pytest.mark.parametrize(
    ("failure", "cause"),
    [("echo 'kernel.cu(3): error: oops' >&2; exit 2", "error: oops"), ("kill -9 $$", "signal 9")],
)
def test_a_failure_is_reported_and_not_cached(fake_nvcc, failure, cause):
    fake_nvcc.before_each_build(failure)
    with pytest.raises(ct.BuildError, match=cause):
        pool.submit(JOB).result()
    fake_nvcc.before_each_build("")
    assert pool.submit(JOB).result().cubin == b"the source"


def test_an_old_nvcc_is_named(fake_nvcc):
    fake_nvcc.install("11.8.89")
    with pytest.raises(ct.BuildError, match=r"is version 11\.8\.89"):
        get_binary(JOB)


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
def test_jobs_are_capped_by_cores_and_by_memory(monkeypatch, tmp_path, gib, limits, jobs):
    for name, text in ({"cpu.max": "max 100", "memory.max": "max"} | limits).items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(pool, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(
        pool.psutil, "virtual_memory", lambda: SimpleNamespace(available=int(gib * 2**30))
    )
    assert pool.worker_count() == jobs
