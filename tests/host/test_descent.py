"""Inductor's coordinate descent, with its candidates built ahead."""

import math
from concurrent.futures import FIRST_COMPLETED, Future
from types import SimpleNamespace
from weakref import WeakKeyDictionary

import pytest
from torch._inductor import config as inductor_config
from torch._inductor.runtime.coordinate_descent_tuner import CoordescTuner

from cutlass_templates import compat
from cutlass_templates.inductor.autotune import descent, descent_guesses, triton_builds

WORKERS = 32


def config(warps, **blocks):
    return SimpleNamespace(kwargs=blocks, num_warps=warps, num_stages=1)


def sizes(config):
    return *config.kwargs.values(), config.num_warps


START, WIDER = config(4, XBLOCK=1, R0_BLOCK=512), config(8, XBLOCK=1, R0_BLOCK=512)


class Workers:
    """Each wait ends the oldest build."""

    def __init__(self):
        self.started, self.running, self.built = [], [], set()

    def submit(self, _function, config, _path, name, _variables):
        self.started.append((name, sizes(config)))
        self.running.append((self.started[-1], Future()))
        return self.running[-1][1]

    def wait(self, futures, _limit_s, until=None):
        while not all(each.done() for each in futures):
            build, future = self.running.pop(0)
            self.built.add(build)
            future.set_result(None)
            if until == FIRST_COMPLETED:
                return


class Kernel:
    """What a descent uses of a `CachingAutotuner`. Its time grows with the distance from `best`."""

    def __init__(self, name, best, first=START, hints=None):
        self.fn = SimpleNamespace(__name__=name, src=name)
        self.filename, self.triton_meta = f"{name}.py", {}
        self.size_hints = hints or {"x": 4096, "r0_": 2048}
        split = first.kwargs.get("RSPLIT_SIZE")
        self.inductor_meta = {"coordinate_descent_tuning": True, "RSPLIT_SIZE": split}
        self.coordesc_tuner = CoordescTuner(
            size_hints=self.size_hints, is_mix_order_reduction=bool(split)
        )
        self.launchers = self.compile_results = [SimpleNamespace(config=first)]
        self.best, self.timed = best, []

    def ms(self, config):
        distances = (abs(math.log2(x / y)) for x, y in zip(sizes(config), self.best, strict=True))
        return (1 + sum(distances)) / 100

    def descend(self, check=lambda _: None):
        first = self.launchers[0].config

        def time_of(config):
            if config is not first:
                self.timed.append((self.fn.__name__, sizes(config)))
                check(self.timed[-1])
            return self.ms(config)

        return sizes(self.coordesc_tuner.autotune(time_of, first, None))


def split_trial(size, name="triton_"):
    first = config(2, XBLOCK=4, RSPLIT_SIZE=size, NUM_STAGES=1)
    return Kernel(name, (8, size, 1, 2), first, {"x": 4096, "r0_": 128})


@pytest.fixture
def workers(monkeypatch):
    pool = Workers()
    monkeypatch.setattr(compat.AsyncCompile, "process_pool", lambda: pool)
    monkeypatch.setattr(compat.AsyncCompile, "use_process_pool", lambda: True)
    monkeypatch.setattr(triton_builds, "wait", pool.wait)
    monkeypatch.setattr(triton_builds, "_started", set())
    monkeypatch.setattr(triton_builds, "_running", {})
    monkeypatch.setattr(descent_guesses, "_paths", {})
    monkeypatch.setattr(descent, "_untuned", WeakKeyDictionary())
    with inductor_config.patch(compile_threads=WORKERS):
        yield pool


def load(*kernels):
    for each in kernels:
        descent._noting(lambda _: None)(each)


def tune(kernel, workers):
    """The winner, and the candidates that were timed before a worker had built them."""
    missed = []
    winner = descent._side_by_side(Kernel.descend)(
        kernel, lambda build: missed.extend({build} - workers.built)
    )
    return winner, missed


@pytest.mark.parametrize("known", [[], [START], [START, WIDER]], ids=len)
@pytest.mark.parametrize("best", [(1, 512, 4), (8, 128, 4), (2, 2048, 16)])
def test_the_search_is_the_same_and_each_candidate_is_built_once_before_it_is_timed(
    workers, best, known
):
    """Where a kernel has several first configs, their times are `known` before the descent."""
    names = ("first", "second")
    ours, alone = ([Kernel(name, best) for name in names] for _ in range(2))
    for kernel in (*ours, *alone):
        for each in known:
            kernel.coordesc_tuner.cache_benchmark_result(each, kernel.ms(each))
    load(*ours)
    for kernel, twin in zip(ours, alone, strict=True):
        assert tune(kernel, workers) == (twin.descend(), []) == (best, [])
        assert kernel.timed == twin.timed
    assert len(set(workers.started)) == len(workers.started)


def test_the_next_kernels_first_candidates_build_during_this_ones_descent(workers):
    first, second = Kernel("first", (8, 128, 4)), Kernel("second", sizes(START))
    load(first, second)
    tune(first, workers)
    ahead = set(workers.started)
    tune(second, workers)
    assert ahead >= set(second.timed) != set()


def test_the_next_split_sizes_candidates_build_during_this_ones_descent(workers):
    first, second = split_trial(32), split_trial(64)
    tune(first, workers)
    ahead = set(workers.started)
    assert tune(second, workers) == (second.best, [])
    assert ahead >= {("triton_", (4, 64, 1, 2)), *second.timed}
    assert len(set(workers.started)) == len(workers.started)


def test_a_kernel_starts_at_once_what_the_last_of_its_sizes_asked_for(workers):
    tune(split_trial(32), workers)
    kernel, at_first_timing = split_trial(64, "the_graphs_own"), []
    descent._side_by_side(Kernel.descend)(
        kernel, lambda _: at_first_timing.append(set(workers.started))
    )
    assert at_first_timing[0] >= set(kernel.timed)
    assert {x[1] for name, x in workers.started if name == "the_graphs_own"} == {64}


@pytest.mark.parametrize(
    ("later", "unwanted"),
    [
        (Kernel("later", None, config(4, XBLOCK=8, R0_BLOCK=2048)), (16, 2048, 4)),
        (Kernel("later", None, config(4, XBLOCK=8), {"x": 4096, "r0_": 2048}), (8, 2)),
    ],
    ids=["looped", "persistent"],
)
def test_a_block_that_would_spill_is_not_guessed(workers, later, unwanted):
    first = Kernel("first", sizes(START))
    load(first, later)
    tune(first, workers)
    guessed = {x for name, x in workers.started if name == "later"}
    assert guessed and unwanted not in guessed


def test_a_block_beyond_the_split_size_is_not_guessed(workers):
    tune(split_trial(32), workers)
    tune(split_trial(8, "smaller"), workers)
    assert ("triton_", (16, 32, 1, 2)) in workers.started
    assert max(x[0] for name, x in workers.started if name == "smaller") == 8


def test_guesses_leave_half_of_the_workers_free(workers):
    kernel = Kernel("kernel", None)
    guesses = ((kernel, config(4, XBLOCK=size)) for size in range(1, 100))
    triton_builds.Builder().finish((kernel, START), guesses)
    assert len(workers.running) == WORKERS // 2


def test_nothing_is_built_for_a_kernel_that_was_tuned_before(workers):
    tuned = SimpleNamespace(**vars(START), found_by_coordesc=True)
    first, second = Kernel("first", sizes(START)), Kernel("second", None, tuned)
    load(first, second)
    tune(first, workers)
    assert {name for name, _ in workers.started} == {"first"}


def test_no_guess_still_builds_once_the_last_kernel_is_tuned(workers):
    first, last = Kernel("first", (64, 32, 16)), Kernel("last", sizes(START))
    tune(first, workers)
    tune(last, workers)
    assert {x for x in workers.started if x[0] == "last"} > set(last.timed)
    assert not workers.running


def test_another_cache_gets_its_own_builds(workers, monkeypatch, tmp_path):
    for folder in ("one", "other"):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / folder))
        triton_builds.Builder().start([(Kernel("kernel", None), START)] * 2)
    assert len(workers.started) == 2


def test_the_installed_torch_has_what_it_needs():
    descent.install()
    assert compat.CachingAutotuner._coordinate_descent_tuning.__wrapped__
    assert compat.CachingAutotuner.precompile.__wrapped__
