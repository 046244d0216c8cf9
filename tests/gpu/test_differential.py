"""Drawn kernels, on drawn calls, against fp64."""

from functools import partial

import pytest
import torch

from tests import collective_cases
from tests.drawn import calls, direct, far, kernels, quantized
from tests.gpu.helpers import build_all, ints

NAMES = [*kernels.NAMES, *(f"collective-{name}" for name in collective_cases.CASES)]


def callers_of(name, seed):
    """A collective kernel takes too long to build, so only its calls are drawn."""
    if case := collective_cases.CASES.get(name.removeprefix("collective-")):
        return [case.on_hopper(swizzle=swizzle) for swizzle in (8, 1, 2)]
    return kernels.callers(name, seed)


@pytest.fixture(scope="module")
def callers(request, shared_cache):
    seed = request.config.getoption("--seed")
    selected = [x for x in request.session.items if x.path == request.path]
    names = [x.callspec.params["name"] for x in selected if "name" in x.fixturenames]
    made = {name: callers_of(name, seed) for name in names}
    build_all([each[0] for each in made.values()], shared_cache)
    return made


@pytest.fixture(scope="module")
def arena():
    return torch.empty(far.ROWS * far.PITCH_BYTES, dtype=torch.uint8, device="cuda")


@pytest.fixture
def check(name, callers, request, record_property):
    def run(count, make_call):
        seed = request.config.getoption("--seed")
        faults = calls.check(callers[name], count, partial(make_call, seed=seed))
        again = f"pytest '{request.node.nodeid}' --seed={seed} --calls={count}"
        assert not faults, "\n\n".join([f"{len(faults)} calls fail in {again}", *faults[:4]])
        record_property("drawn calls matched fp64", count)

    return run


@pytest.mark.parametrize("name", NAMES)
def test_drawn_calls_match_fp64(name, check, request):
    kind = quantized.QuantizedCall if name.startswith("quantized") else calls.Call
    check(request.config.getoption("--calls"), partial(kind, device=torch.device("cuda", 0)))


@pytest.mark.parametrize("name", NAMES)
def test_strides_past_32_bits(name, check, arena):
    kind = quantized.FarQuantizedCall if name.startswith("quantized") else far.FarCall
    check(calls.SMALL_CALLS, partial(kind, arena=arena))


def test_drawn_broadcasts_of_gemm_match_fp64(request, record_property):
    first = 1000 * request.config.getoption("--seed")
    for seed in range(first, first + 300):
        direct.check(seed, ints)
    record_property("drawn calls of ct.gemm matched fp64", 300)
