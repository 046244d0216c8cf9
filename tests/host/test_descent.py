"""Inductor's coordinate descent, with its candidates built ahead."""

import math
from types import SimpleNamespace

import pytest
from torch._inductor.runtime.coordinate_descent_tuner import CoordescTuner

from cutlass_templates import compat
from cutlass_templates.inductor.autotune import descent

START = SimpleNamespace(kwargs={"XBLOCK": 1, "R0_BLOCK": 512}, num_warps=4, num_stages=1)
WIDER = SimpleNamespace(**vars(START) | {"num_warps": 8})


def sizes(config):
    return *config.kwargs.values(), config.num_warps


def searched(best, known, monkeypatch=None):
    """The winner, the configs that were timed, those built ahead, and those that were not."""
    timed, built, missed = [], [], []

    def ms(config):
        distances = (abs(math.log2(x / y)) for x, y in zip(sizes(config), best, strict=True))
        return (1 + sum(distances)) / 100

    def time_of(config):
        timed.append(sizes(config))
        missed.extend({sizes(config)} - {sizes(START), *built})
        return ms(config)

    tuner = CoordescTuner(size_hints={"x": 4096, "r0_": 2048})
    for each in known:
        tuner.cache_benchmark_result(each, ms(each))
    if monkeypatch:
        monkeypatch.setattr(descent, "_build", lambda _, configs: built.extend(map(sizes, configs)))
        tuner = descent._building_ahead(SimpleNamespace(coordesc_tuner=tuner))
    return sizes(tuner.autotune(time_of, START, None)), timed, built, missed


@pytest.mark.parametrize("known", [[], [START], [START, WIDER]], ids=len)
@pytest.mark.parametrize("best", [(1, 512, 4), (8, 128, 4), (2, 2048, 16)])
def test_the_search_is_the_same_and_each_candidate_is_built_once_before_it_is_timed(
    monkeypatch, best, known
):
    """Where a kernel has several first configs, their times are `known` before the descent."""
    winner, timed, built, missed = searched(best, known, monkeypatch)
    assert (winner, timed) == searched(best, known)[:2]
    assert (winner, missed) == (best, [])
    assert len(set(built)) == len(built)


def test_the_installed_torch_has_what_it_needs():
    descent.install()
    assert compat.CachingAutotuner._coordinate_descent_tuning.__wrapped__
