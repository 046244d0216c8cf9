"""Recordings of each format warm what today's compiler asks for."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import fresh_cache

import cutlass_templates as ct
from cutlass_templates.workload.reader import read_workload
from tests.host.helpers import command
from tests.host.stand_in import StandIn, ints
from tests.switches import without_split_k

HERE = Path(__file__).parent


def model(x, up, bias, gate, down):
    """`recorded_model_format_1.jsonl` is its recording by the first release."""
    before = F.linear(x, up, bias)
    hidden = F.silu(F.linear(y := F.gelu(before), gate)) * F.linear(y, down)
    return before, (F.linear(hidden, up.T.contiguous()) + x) * 2


def run():
    torch.compiler.reset()
    with fresh_cache():
        inputs = ints(24, 16), ints(32, 16), ints(32), ints(32, 32), ints(32, 32, seed=1)
        torch.compile(model, backend="cutlass", options={"pattern_matcher": False})(*inputs)


@pytest.fixture
def gpu(monkeypatch, fake_nvcc):
    yield StandIn(monkeypatch, real_stores=True)
    torch.compiler.reset()


def test_a_recording_of_format_1_serves_a_frozen_process(gpu, capsys, setting):
    assert command(capsys, "warm", HERE / "recorded_model_format_1.jsonl", "--top", 1).status == 0
    setting("FROZEN", 1)
    run()
    assert ["bf16(" in each.epilogue for each in gpu.problems] == [True] * 3


def test_a_recording_keeps_the_switch_for_split_k(gpu, capsys, setting, tmp_path):
    with without_split_k(), ct.record(path := tmp_path / "work.csv"):
        run()
    assert command(capsys, "warm", path, "--top", 1).status == 0
    setting("FROZEN", 1)
    with without_split_k():
        run()
    assert len(gpu.launches) == 3


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_recording_of_format_2_still_opens(suffix):
    workload = read_workload(HERE / f"workload_format_2.{suffix}")
    assert not workload.errors
    assert {(row.sum_order, row.lacks_roundings) for _, row in workload.rows} == {
        ("unsplit", False)
    }
    assert workload.rows[2][1].epilogue == "(bf16(acc) + x0[m,n]) * 2.0"
