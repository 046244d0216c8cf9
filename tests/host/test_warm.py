"""`warm`, with a compiler that copies its source."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import cutlass_templates as ct
from cutlass_templates.warm import plan, run
from tests.host.helpers import command, wait_for
from tests.host.stand_in import StandIn, ints
from tests.host.stores import FORK

pytestmark = pytest.mark.usefixtures("fake_nvcc")


@pytest.fixture
def workload(tmp_path):
    def write(*rows):
        (tmp_path / "work.csv").write_text("\n".join(["m;n;k;dtype;epilogue", *rows]))
        return tmp_path / "work.csv"

    return write


def warm(capsys, path, *options):
    done = command(capsys, "warm", path, "--json", *options)
    done.json = json.loads(done.out)
    done.counts = [done.json[name] for name in ("compiled", "cached", "tuned", "failed")]
    return done


def test_a_second_run_builds_nothing(workload, capsys, fake_nvcc):
    path = workload("4096;4096;4096", "4096;4096;4096", "4096;4096;4096;;relu(acc)")
    first, second = (warm(capsys, path, "--gpu", "h200", "--top", 3, "--jobs", 2) for _ in "12")
    assert (first.counts, second.counts, fake_nvcc.runs()) == ([6, 0, 0, 0], [0, 6, 0, 0], 6)
    assert [each["epilogue"] for each in first.json["problems"]] == [None, None, "relu(acc)"]
    best = ct.CuteGemmTemplate(ct.GemmProblem(4096, 4096, 4096), "h200").generate()
    assert first.json["kernels"][0] == {"name": best.name, "path": str(best.precompile())}


def test_a_dry_run_touches_nothing(capsys, cache_dir):
    done = warm(capsys, Path(__file__).parents[2] / "benchmarks/suite.csv", "--dry-run")
    assert (done.status, len(done.json["problems"]), done.counts) == (0, 35, [0, 0, 0, 0])
    assert not cache_dir.exists()


def test_it_carries_on_past_failing_rows(workload, capsys, fake_nvcc):
    fake_nvcc.before_each_build("grep -q half_t kernel.cu && { echo 'error: no' >&2; exit 1; }")
    done = warm(capsys, workload("x;8;8", "8;8;8;int16", "8;8;8;fp16", "8;8;8"), "--top", 1)
    assert (done.status, done.counts) == (1, [1, 0, 0, 3])
    causes = (
        "line 2: m: 'x' is not",
        "line 3: 8x8x8: the CuTe kernel",
        "line 4: 8x8x8: nvcc failed",
    )
    assert all(cause in done.err for cause in causes)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.csv"], "cannot read missing.csv"),
        (["--gpu", "v100"], "unknown GPU name"),
        (["--family", "other"], "unknown family"),
    ],
)
def test_bad_arguments_are_one_line(workload, capsys, arguments, cause):
    path = [workload("8;8;8")] * arguments[0].startswith("--")
    done = command(capsys, "warm", *path, *arguments)
    assert (done.status, done.err.count("\n")) == (1, 1)
    assert cause in done.err


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_run_that_is_cut_short_is_resumed(workload, capsys, fake_nvcc, tmp_path, how, status):
    path, gate = workload("4096;4096;4096"), tmp_path / "gate"
    fake_nvcc.before_each_build(
        f"while [ $(wc -l < {tmp_path}/runs) -gt 2 ] && [ ! -e {gate} ]; do sleep 0.05; done"
    )
    arguments = ["-m", "cutlass_templates.cli.main", "warm", path, "--top", "6", "--jobs", "1"]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    start = {"start_new_session": True, "preexec_fn": heed}
    with subprocess.Popen([sys.executable, *arguments], **start) as process:
        wait_for(lambda: fake_nvcc.runs() == 3)
        os.killpg(process.pid, how)
    assert process.returncode == status
    gate.touch()
    assert warm(capsys, path, "--top", 6).counts == [4, 2, 0, 0]


def test_with_a_gpu_the_winner_serves_a_call_at_any_m_of_the_range(
    workload, capsys, monkeypatch, setting
):
    gpu = StandIn(monkeypatch, real_stores=True)
    assert warm(capsys, workload("3..40;32;16;;relu(acc)"), "--top", 2).counts[2:] == [5, 0]
    setting("FROZEN", 1)
    for m in (3, 5, 17, 33, 40, 64):
        assert ct.gemm(ints(m, 16), ints(32, 16).T, "relu(acc)").shape == (m, 32)
    assert len(gpu.launches) == 6
    with pytest.raises(ct.BuildError, match="no winner for 65x32x16"):
        ct.gemm(ints(65, 16), ints(32, 16).T, "relu(acc)")


def test_tuning_does_not_wait_for_a_long_workload_to_be_planned(workload, capsys, monkeypatch):
    StandIn(monkeypatch, real_stores=True)
    events, start = [], run._start
    monkeypatch.setattr(run, "ROWS_AHEAD", 2)
    monkeypatch.setattr(run, "_start", lambda row, *x: events.append(row.m) or start(row, *x))
    monkeypatch.setattr(plan, "tune", lambda row, *_: events.append(-row.m))
    assert warm(capsys, workload(*(f"{m};8;8" for m in range(1, 6))), "--top", 1).status == 0
    assert events == [1, 2, 3, -1, 4, -2, 5, -3, -4, -5]


def test_a_narrow_search_stands_until_a_wider_one_is_asked_for(workload, capsys, monkeypatch):
    StandIn(monkeypatch, real_stores=True)
    path = workload("512;512;512")
    assert [warm(capsys, path, "--top", top).counts[2] for top in (2, 2, 1, 3)] == [1, 0, 0, 1]
    assert ct.autotune(ct.GemmProblem(512, 512, 512)).cached


def test_another_gpu_than_the_named_one_only_builds(workload, capsys, monkeypatch):
    StandIn(monkeypatch, real_stores=True)
    assert warm(capsys, workload("8;8;8"), "--top", 1, "--gpu", "h200").counts == [1, 0, 0, 0]


def test_of_six_processes_on_one_cold_key_one_counts_the_build(
    workload, capsys, fake_nvcc, monkeypatch, tmp_path
):
    path, results, start = workload("512;512;512"), FORK.Queue(), run._start
    (arrivals := tmp_path / "arrivals").mkdir()
    fake_nvcc.before_each_build(f"until [ $(ls {arrivals} | wc -l) = 6 ]; do sleep 0.05; done")

    def start_and_arrive(*args):
        builds = start(*args)
        (arrivals / str(os.getpid())).touch()
        return builds

    monkeypatch.setattr(run, "_start", start_and_arrive)
    for _ in range(6):
        FORK.Process(target=lambda: results.put(warm(capsys, path, "--top", 1).counts)).start()
    counts = sorted(results.get(timeout=120) for _ in range(6))
    assert (counts, fake_nvcc.runs()) == ([[0, 1, 0, 0]] * 5 + [[1, 0, 0, 0]], 1)
