"""Rewrites that are really timed against Inductor's code for the user's subgraph."""

import re

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.inductor.autotune import benchmark
from tests import narrow_models
from tests.gpu.helpers import ints
from tests.host.helpers import command


@pytest.fixture
def timed(monkeypatch, setting, cache_dir):
    """The outcome of each subgraph that is timed."""

    def measure(*args, real=benchmark._measure):
        outcome = real(*args)
        found.extend([outcome] if args[-1] else [])
        return outcome

    found = []
    monkeypatch.setattr(benchmark, "_measure", measure)
    setting("CACHE_DIR", cache_dir)
    return found


def layers(x, stacked, down, gain):
    for _ in range(2):
        gate, up = F.linear(F.rms_norm(x, gain.shape, gain), stacked).chunk(2, -1)
        x = F.linear(F.silu(gate) * up, down) * 0.5 + x
    return x


def layer_inputs(m):
    return ints(m, 256), ints(1024, 256) / 16, ints(256, 512) / 16, ints(256)


@pytest.mark.parametrize("mode", [None, "max-autotune"])
@pytest.mark.parametrize("m", [1, 512])
def test_layers_with_a_norm_between_them(timed, mode, m):
    inputs = layer_inputs(m)
    found = torch.compile(layers, backend="cutlass", mode=mode)(*inputs)
    expected = layers(*(each.double() for each in inputs))
    assert (found - expected).norm() < 2 * (layers(*inputs) - expected).norm()
    assert len(timed) >= 2
    assert all(0 <= each.spread_us < each.stock_us for each in timed)


@pytest.mark.parametrize("name", narrow_models.MODELS)
def test_each_format_has_inputs_to_be_timed_on(timed, name):
    model, inputs, _ = narrow_models.MODELS[name]
    torch.compile(lambda *values: model(*values), backend="cutlass")(*(x.cuda() for x in inputs))
    assert len(timed) >= 1
    assert re.search(r"ours [\d.]+ us", str(ct.report()))


def test_warming_times_what_a_recording_carries(timed, tmp_path, capsys):
    inputs = layer_inputs(512)
    with ct.record(path := tmp_path / "work.csv"):
        torch.compile(layers, backend="cutlass")(*inputs)
    assert command(capsys, "warm", path).status == 0
    assert len(timed) >= 2
    log.counters.clear()
    torch.compile(layers, backend="cutlass")(*inputs)
    assert not log.counters["compiled"]
    assert not log.counters["tuned"]
