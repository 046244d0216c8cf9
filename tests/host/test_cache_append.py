"""Which writes to a static KV cache go into the QKV launch."""

import copy

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.runtime.program import Plan
from cutlass_templates.tune.gpu_benchmarker import GpuBenchmarker
from tests.cache_models import OTHER_PUTS, PUTS, assert_steps_agree, model_and_inputs
from tests.host import stand_in

DECODE_TILE = {"tile_m": 64, "tile_n": 32, "schedule": "cooperative"}


def run(put, batch, tokens, change=lambda model: None, **arguments):
    model, inputs = model_and_inputs(put, batch, tokens)
    twin = copy.deepcopy(model)
    change(model)
    assert_steps_agree(model, torch.compile(model, backend="cutlass", **arguments), twin, inputs)


@pytest.mark.parametrize(
    ("name", "batch", "tokens"), [("counter", 3, 2), ("positions", 2, 3), ("positions first", 1, 1)]
)
def test_k_and_v_are_appended_by_their_launch(gpu, name, batch, tokens):
    run(PUTS[name], batch, tokens)
    assert gpu.appended == [2, 2]


def test_with_symbolic_tokens(gpu):
    run(PUTS["counter"], 1, 3, dynamic=True)
    assert gpu.appended == [2, 2]


@pytest.mark.parametrize("name", OTHER_PUTS)
def test_other_writes_stay_with_inductor(gpu, name):
    run(OTHER_PUTS[name], 2, 2)
    assert gpu.launches and not gpu.appended


def test_torch_appends_to_a_cache_at_an_odd_address(gpu):
    def shift(model):
        model.keys = (
            torch.cat([model.keys.flatten()] * 2)[-1 - model.keys.numel() : -1]
            .view_as(model.keys)
            .copy_(model.keys)
        )

    run(PUTS["counter"], 2, 1, shift)
    assert gpu.launches and not gpu.appended


@pytest.mark.parametrize("is_spoiled", [False, True])
def test_the_tuner_checks_the_append(gpu, monkeypatch, is_spoiled):
    if is_spoiled:
        monkeypatch.setattr(stand_in, "append", lambda *_: True)
    problem = ct.GemmProblem(3, 64, 16, epilogue="swap(acc, 16, 32)")
    caller = ct.CuteGemmTemplate(problem, "h100").generate(ct.GemmConfig(**DECODE_TILE))
    reason = GpuBenchmarker(problem, torch.device("cpu"))._mismatch(caller)
    assert (gpu.appended, "KV cache" in (reason or "")) == ([1], is_spoiled)


def test_a_kernel_that_fails_still_leaves_the_cache_filled(gpu, monkeypatch, setting):
    def fail(*_):
        raise RuntimeError("no launch")

    setting("STRICT", 0)
    monkeypatch.setattr(Plan, "_launch", fail)
    monkeypatch.setattr(dispatch, "_abandoned", set())
    run(PUTS["positions"], 2, 2)
    assert len(dispatch._abandoned) == 1
