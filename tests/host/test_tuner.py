"""The tuner's logic, with scripted verdicts and times in place of a GPU."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.bench.timer import Timing
from cutlass_templates.tune import loop, winners

PROBLEM = ct.GemmProblem(4096, 4096, 1024, epilogue="relu(acc + bias[n])")
pytestmark = pytest.mark.usefixtures("fake_nvcc")


def template(gpu="h100", **changes):
    return ct.CuteGemmTemplate(replace(PROBLEM, **changes), gpu)


class Script:
    """Config i takes 100 + i us, unless told otherwise."""

    def __init__(self, heat=(), final=(), wrong=(), best_swizzle=8):
        self.times = [dict(heat), dict(heat) | dict(final)]
        self.wrong = wrong
        self.best_swizzle = best_swizzle
        self.checked, self.timed = [], []

    def check(self, caller):
        self.checked.append(caller)
        return "wrong result" if place(caller) in self.wrong else None

    def time(self, callers, rounds):
        assert set(callers) <= set(self.checked)
        times = self.times[len(self.timed)]
        self.timed.append({place(each) for each in callers})
        return {
            x: Timing(
                [
                    times.get(place(x), 100.0 + place(x))
                    + 0.1 * (x.runtime_args["swizzle"] != self.best_swizzle)
                ]
            )
            for x in callers
        }


def place(caller):
    return template().configs().index(caller.config)


@pytest.fixture
def with_variants(monkeypatch):
    """The operands then overflow L2, so the finalists have other orders of tiles to try."""
    monkeypatch.setitem(globals(), "PROBLEM", replace(PROBLEM, k=4096))


def test_finalists_are_timed_again_and_that_decides(with_variants):
    benchmarker = Script(heat={4: 90.0, 2: 91.0}, final={4: 95.0}, best_swizzle=4)
    result = loop.tune(template(), benchmarker, "default")
    assert benchmarker.timed == [set(range(16)), {2, 4}]
    assert (place(result.winner), result.winner.runtime_args["swizzle"]) == (2, 4)
    assert {each.config for each in result.candidates} == set(template().configs()[:16])


def test_a_fast_search_tries_the_knobs_of_the_leader_alone(with_variants):
    benchmarker = Script(heat={4: 90.0, 2: 91.0}, best_swizzle=4)
    result = loop.tune(template(), benchmarker, "fast")
    assert benchmarker.timed == [set(range(6)), {2, 4}]
    assert {place(each) for each in benchmarker.checked[6:]} == {4}
    assert (place(result.winner), result.winner.runtime_args["swizzle"]) == (4, 4)


def test_a_wrong_kernel_is_never_timed_and_a_nan_never_wins():
    benchmarker = Script(heat={0: 1.0, 1: math.nan, 2: 0.0 - 0.1}, wrong={0})
    result = loop.tune(template(), benchmarker, "fast")
    assert 0 not in benchmarker.timed[0]
    assert place(result.winner) == 3
    assert "rejected: wrong result" in str(result)
    assert "rejected: its time was nan" in str(result)


def test_a_config_that_fails_to_build_is_rejected(fake_nvcc):
    name = template().generate().name
    fake_nvcc.before_each_build(f"if grep -q {name} kernel.cu; then echo 'error: no'; exit 1; fi")
    result = loop.tune(template(), Script(), "fast")
    assert place(result.winner) == 1
    assert result.candidates[-1].rejection == f"nvcc failed on {name}: error: no"


def test_a_tuning_with_an_interrupted_build_is_not_stored(fake_nvcc):
    fake_nvcc.before_each_build(
        f"if grep -q {template().generate().name} kernel.cu; then kill -9 $$; fi"
    )
    assert place(loop.tune(template(), Script(), "fast").winner) == 1
    fake_nvcc.before_each_build("")
    assert place(loop.tune(template(), Script(), "fast").winner) == 0


def test_when_nothing_works_the_error_says_why(setting):
    with pytest.raises(ct.CantImplementError, match=r"no config works(.|\n)*wrong result"):
        loop.tune(template(), Script(wrong=range(6)), "fast")
    setting("NVCC", "/no/such/nvcc")
    with pytest.raises(ct.BuildError, match=r"^nvcc was not found"):
        loop.tune(template(dtype="fp16"), Script(), "fast")


def test_effort_none_checks_but_does_not_time(fake_nvcc):
    benchmarker = Script(wrong={0})
    result = loop.tune(template(), benchmarker, "none")
    assert (place(result.winner), result.time_us, benchmarker.timed, fake_nvcc.runs()) == (
        1,
        None,
        [],
        2,
    )


def test_a_stored_winner_is_readable_and_needs_no_work(cache_dir, fake_nvcc):
    first = loop.tune(template(), Script(heat={3: 50.0}, wrong={1}, best_swizzle=16), "fast")
    (path,) = cache_dir.glob("winners/*/*.json")
    record = json.loads(path.read_text())
    assert ct.GemmConfig(**record["winner"]["config"]) == first.winner.config
    assert (record["format"], record["gpu"]) == (1, "NVIDIA H100 80GB HBM3")

    again = loop.tune(template(epilogue=" max(acc+bias[n], 0)"), None, "fast")
    assert (again.cached, again.candidates) == (True, first.candidates)
    assert again.winner.runtime_args == first.winner.runtime_args
    assert fake_nvcc.runs() == 6


def test_another_size_gpu_or_effort_is_tuned_afresh():
    loop.tune(template(), Script(), "fast")
    assert loop.stored(template(), "fast")
    assert not any(loop.stored(x, "fast") for x in (template(m=2048), template("h200")))
    assert not loop.stored(template(), "default")


def test_racing_callers_tune_once():
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: loop.tune(template(), Script(), "fast"), range(4)))
    assert (sum(not each.cached for each in results), log.counters["tuned"]) == (1, 1)


def test_frozen_takes_any_stored_winner_and_never_tunes(setting):
    loop.tune(template(), Script(heat={2: 1.0}), "fast")
    setting("FROZEN", 1)
    assert place(loop.tune(template(), None, "max").winner) == 2
    with pytest.raises(ct.BuildError, match="FROZEN forbids tuning"):
        loop.tune(template(m=64), None)


def test_a_winner_of_format_1_still_opens(cache_dir, setting):
    shutil.copytree(Path(__file__).parent / "cache_format_1", cache_dir)
    setting("FROZEN", 1)
    result = loop.tune(template(), None)
    assert result.winner.config == ct.GemmConfig(tile_m=128, tile_n=192, cluster_m=2)
    assert (result.winner.runtime_args, result.time_us) == ({"swizzle": 4, "band_cols": True}, 2.0)
    assert result.candidates[1].rejection == "wrong result"
    assert winners.representative(template(m=4000)) == {"batch": 1, "m": 4096}


def test_sizes_in_one_bucket_share_a_tuning():
    assert [winners.bucket(m) for m in (1, 3, 16, 17, 256, 257, 385)] == [
        1,
        4,
        16,
        32,
        256,
        384,
        512,
    ]
    assert [winners.representative(template(m=m))["m"] for m in (1000, 900, 700)] == [
        1000,
        1000,
        700,
    ]


def test_progress_shows_on_a_terminal_only(monkeypatch, capsys):
    loop.tune(template(), Script(), "fast")
    assert not capsys.readouterr().err
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    loop.tune(template(dtype="fp16"), Script(), "fast")
    assert "tuning 4096x4096x1024 fp16 rc -> relu(acc + bias[n])" in capsys.readouterr().err
