"""From a recording to a frozen process, through the real Inductor and the real stores."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import fresh_cache

import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.inductor.loss import rewrite as loss_rewrite
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.inductor.passes import norm
from cutlass_templates.workload.reader import read_workload
from tests import loss_models
from tests.block_models import Blocks, block_inputs, error
from tests.convolution_models import BIAS, FILTERS, IMAGE
from tests.host.helpers import command, snapshot
from tests.host.stand_in import StandIn, ints
from tests.sum_models import LORA, ROWS, lora

WEIGHTS = [ints(*shape) for shape in ((32, 16), (16, 16), (64, 32), (8, 32))]


def model(x, q, k, both, down):
    gate, up = F.linear(F.linear(x, q), both).chunk(2, -1)
    return F.linear((gate.relu() * up).sign(), down), F.linear(x, k), x.float() @ k.float()


def run(m=24, dynamic=False):
    """As a new process with an empty Inductor cache would."""
    torch.compiler.reset()
    dispatch.programs_of.cache_clear()
    dispatch._runners.cache_clear()
    x = ints(m, 16)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    with fresh_cache():
        found = torch.compile(model, backend="cutlass")(x, *WEIGHTS)
    torch.testing.assert_close(found, model(x, *WEIGHTS), rtol=0, atol=0)


@pytest.fixture
def gpu(monkeypatch, fake_nvcc):
    yield StandIn(monkeypatch, real_stores=True)
    torch.compiler.reset()


@pytest.fixture
def ship(gpu, tmp_path, capsys, setting):
    """Records a run, warms it, and leaves the process frozen on an imported cache."""

    def do(run=run, **how):
        with ct.record(tmp_path / "work.jsonl"):
            run(**how)
        assert not gpu.launches
        assert not log.counters
        assert command(capsys, "warm", tmp_path / "work.jsonl", "--top", 2).status == 0
        assert command(capsys, "cache", "export", tmp_path / "bundle").status == 0
        setting("CACHE_DIR", tmp_path / "imported")
        assert command(capsys, "cache", "import", tmp_path / "bundle").status == 0
        setting("CACHE_DIR", (tmp_path / "imported").rename(tmp_path / "moved"))
        setting("NVCC", "/no/such/nvcc")
        setting("FROZEN", 1)
        log.counters.clear()

    return do


def run_sums():
    """The LoRA layers' bases are siblings, should their sums lose."""

    def function(x, w, v, a, b, *pairs):
        return lora(x, w, a, b), lora(x, v, a, b), pairs[0] @ pairs[1] + pairs[2] @ pairs[3]

    torch.compiler.reset()
    dispatch.programs_of.cache_clear()
    dispatch._runners.cache_clear()
    inputs = [ints(*shape, seed=i) for i, shape in enumerate((*LORA[:2], *LORA[1:], *ROWS))]
    with fresh_cache():
        found = torch.compile(function, backend="cutlass")(*inputs)
    torch.testing.assert_close(found, function(*inputs), rtol=0.01, atol=0)


@pytest.mark.parametrize("wins", [True, False])
def test_a_frozen_process_has_its_sums_and_what_stands_in_for_them(gpu, ship, wins):
    gpu.ours_us = lambda task, against: (1.0 if wins else 11.0) if task.problem._added_k else 9.0
    ship(run_sums)
    run_sums()
    assert sum(bool(each._added_k) for each in gpu.problems) == 3 * wins
    assert not log.counters


@pytest.mark.parametrize("loser", [None, "siblings", "stacked"])
def test_a_frozen_process_has_all_that_it_needs_whoever_won(gpu, ship, tmp_path, loser):
    lost = {
        None: lambda x: False,
        "siblings": lambda x: x.siblings.sizes,
        "stacked": lambda x: x.is_stacked,
    }
    gpu.ours_us = lambda task, against: 11.0 if lost[loser](task) else 1.0
    ship()
    before = snapshot(tmp_path / "moved")
    run()
    assert len(gpu.launches) == (4 if loser == "siblings" else 3)
    assert not log.counters
    assert snapshot(tmp_path / "moved") == before


@pytest.mark.parametrize(("m", "dynamic"), [(300, True), (5, False)])
def test_a_symbolic_recording_serves_any_first_size(gpu, ship, m, dynamic):
    ship(dynamic=True)
    run(m, dynamic)
    assert len(gpu.launches) == 3
    assert not log.counters


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("is_fused", [True, False])
def test_a_frozen_process_serves_whole_blocks(gpu, ship, monkeypatch, tokens, is_fused):
    def blocks():
        torch.compiler.reset()
        with fresh_cache(), torch.no_grad():
            return torch.compile(layers, backend="cutlass")(*inputs)

    def ours_us(task, _):
        fused_us = 8.0 if task.problem.graph.has_heads else 1.0
        return (fused_us if is_fused else 11.0) if task.problem.features else 9.0

    monkeypatch.setattr(norm, "MIN_DEFERRED_VALUES", 1)
    gpu.ours_us = ours_us
    layers, inputs = Blocks(qk_norm=True).bfloat16(), block_inputs(1, tokens)
    ship(blocks)
    assert error(blocks(), layers(*inputs).double()) < 0.02
    assert (len(gpu.launches), log.counters) == (8, {})
    assert sum(bool(each.features) for each in gpu.problems) == is_fused * (4 if tokens == 1 else 5)


def test_every_miss_together_is_one_warning(gpu, ship, setting, logged):
    ship()
    setting("STRICT", 0)
    logged.clear()
    run(m=48)
    assert not gpu.launches
    (warning,) = [x.message for x in logged.records if x.levelname == "WARNING"]
    assert "FROZEN" in warning


def test_a_base_cache_is_read_and_never_written(gpu, ship, tmp_path, setting, fake_nvcc):
    ship()
    fake_nvcc.install()
    for name, value in (
        ("FROZEN", 0),
        ("CACHE_DIR", tmp_path / "top"),
        ("BASE_CACHE_DIRS", tmp_path / "moved"),
    ):
        setting(name, value)
    before = snapshot(tmp_path / "moved")
    run()
    assert (len(gpu.launches), log.counters) == (3, {})
    run(m=48)
    assert log.counters["tuned"] == 3
    assert snapshot(tmp_path / "moved") == before


@pytest.mark.parametrize("is_won", [True, False])
def test_convolutions_and_padded_gemms_are_served_frozen(gpu, ship, is_won):
    def function(image, filters, bias, weight):
        rows = F.conv2d(image, filters, bias, stride=4).mean((2, 3))
        return F.linear(F.pad(rows, (0, 0, 0, 6)), weight)[:-6].relu()

    def run():
        torch.compiler.reset()
        inputs = IMAGE, FILTERS, BIAS, ints(32, 24)
        with fresh_cache():
            found = torch.compile(function, backend="cutlass")(*inputs)
        torch.testing.assert_close(found, function(*inputs), rtol=0.02, atol=0.1)

    gpu.ours_us = lambda *_: 1.0 if is_won else 11.0
    ship(run)
    run()
    assert len(gpu.launches) == 2 * is_won
    assert not log.counters["benchmarked"] and not log.counters["tuned"]


def test_a_compiled_model_is_seen_and_is_not_left_on_the_baseline(gpu, tmp_path):
    compiled = torch.compile(lambda x, w: F.linear(x, w).relu(), backend="cutlass")

    def launches():
        gpu.launches.clear()
        compiled(ints(24, 16), WEIGHTS[0])
        return len(gpu.launches)

    with fresh_cache():
        assert launches() == 1
        with ct.record(tmp_path / "work.jsonl"):
            assert launches() == 0
        assert launches() == 1
    rows = [(row.race, row.epilogue) for _, row in read_workload(tmp_path / "work.jsonl").rows]
    assert rows == [("inductor", "max(acc, 0.0)"), ("cublas", None)]


@pytest.mark.parametrize("name", ["work.csv", "work.jsonl"])
def test_direct_calls_are_recorded_once_and_not_timed(gpu, tmp_path, name, setting):
    def calls():
        for m in (20, 24, 100):
            ct.gemm(ints(m, 16), WEIGHTS[0].T, "acc * s[m]", s=ints(m, dtype=torch.float32))

    for _ in range(2):
        with ct.record(tmp_path / name):
            calls()
    setting("RECORD", tmp_path / f"by-setting-{name}")
    calls()
    for path in tmp_path.glob(f"*{name}"):
        rows = [row for _, row in read_workload(path).rows]
        assert [(row.m, row.input_dtypes) for row in rows] == [
            (m, (("s", "fp32"),)) for m in (20, 100)
        ]
    assert len(list(tmp_path.glob(f"*{name}"))) == 2
    assert not log.counters["benchmarked"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("notes.csv", "m,n,k\n1,2,3\n", "holds something else"),
        ("config.json", '{\n  "layers": 2\n}', "holds something else"),
        ("log.jsonl", '{"loss": 2}\n', "holds something else"),
        ("later.csv", "m,n,k,workload_format\n1,2,3,4\n", "later cutlass-templates"),
        (
            "later.jsonl",
            '{"m": 1, "n": 2, "k": 3, "workload_format": 4}',
            "later cutlass-templates",
        ),
    ],
)
def test_a_recording_never_spoils_another_file(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(ct.InvalidInputError, match=cause), ct.record(tmp_path / name):
        pass
    assert (tmp_path / name).read_text() == text


def test_a_recording_that_cannot_be_written_says_so(tmp_path):
    with pytest.raises(ct.InvalidInputError, match="cannot record"), ct.record(tmp_path):
        pass


def test_a_head_and_its_loss_are_served_frozen_at_another_length(gpu, ship, monkeypatch):
    monkeypatch.setattr(loss_rewrite, "MIN_LOGITS", 0)

    def run(tokens=20):
        torch.compiler.reset()
        dispatch.programs_of.cache_clear()
        values = loss_models.inputs(shape=(3, tokens))
        with fresh_cache(), torch.no_grad():
            found = torch.compile(loss_models.torchtitan, backend="cutlass")(*values)
        torch.testing.assert_close(found, loss_models.torchtitan(*values), rtol=1e-3, atol=0)

    ship(run)
    run(50)
    assert ["is_needed" in each.epilogue for each in gpu.problems] == [True, True]
    assert not log.counters
