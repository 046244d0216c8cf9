"""Recordings of each format warm what today's compiler asks for."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import fresh_cache

import cutlass_templates as ct
from cutlass_templates import log, settings
from cutlass_templates.inductor.autotune.contenders import subgraph_inputs
from cutlass_templates.inductor.autotune.subgraph import Subgraph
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


def test_warming_times_the_recorded_subgraphs_and_compiling_times_nothing(gpu, capsys, tmp_path):
    run()
    compiled = {each.text for each in gpu.subgraphs}
    with ct.record(path := tmp_path / "work.csv"):
        run()
    gpu.subgraphs.clear()
    with settings.overridden(CACHE_DIR=str(tmp_path / "another")):
        assert command(capsys, "warm", path).status == 0
        assert {each.text for each in gpu.subgraphs} == compiled != set()
        log.counters.clear()
        run()
        assert not log.counters["benchmarked"]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_recording_of_format_3_gives_its_subgraphs(suffix):
    workload = read_workload(HERE / f"workload_format_3.{suffix}")
    rows = [row for _, row in workload.rows if row.subgraph]
    assert (workload.errors, len(rows)) == ([], 3)
    for row in rows:
        subgraph, device = Subgraph(row.subgraph), torch.device("cpu")
        assert subgraph.calls[0][0].problem.to_json() == row.problem().to_json()
        results = subgraph.function("before", device)(*subgraph_inputs(subgraph, device))
        assert {each.shape for each in results} == {(row.m, row.n)}


def test_a_row_that_was_edited_is_timed_without_its_subgraph(gpu, capsys, tmp_path):
    text = (HERE / "workload_format_3.jsonl").read_text().replace('"m": 24', '"m": 48')
    (path := tmp_path / "work.jsonl").write_text(text)
    assert command(capsys, "warm", path, "--top", 1).status == 0
    assert (gpu.subgraphs, log.counters["tuned"]) == ([], 6)


def test_a_csv_file_of_an_earlier_format_can_be_added_to(gpu, tmp_path):
    (path := tmp_path / "work.csv").write_text(old := (HERE / "workload_format_1.csv").read_text())
    with ct.record(path):
        run()
    workload = read_workload(path)
    assert (path.read_text().startswith(old), workload.errors) == (True, [])
    assert len(workload.rows) > len(old.splitlines())


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_recording_of_format_2_still_opens(suffix):
    workload = read_workload(HERE / f"workload_format_2.{suffix}")
    assert not workload.errors
    assert {(row.sum_order, row.lacks_roundings) for _, row in workload.rows} == {
        ("unsplit", False)
    }
    assert workload.rows[2][1].epilogue == "(bf16(acc) + x0[m,n]) * 2.0"
