"""A cache that `warm` filled with no GPU, on a machine that lacks the compiler."""

import json

import pytest

import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.build import dsl
from tests.host.helpers import command
from tests.host.stand_in import Benchmarker, StandIn, ints

pytestmark = pytest.mark.usefixtures("fake_dsl")


@pytest.fixture
def warm(capsys, tmp_path):
    def run(row, *options):
        (tmp_path / "work.csv").write_text(f"m,n,k,dtype,epilogue\n{row}")
        done = command(capsys, "warm", tmp_path / "work.csv", "--json", *options)
        assert done.status == 0, done.err
        return json.loads(done.out)

    return run


@pytest.fixture
def ship(capsys, tmp_path, setting):
    """Moves to a machine with no nvcc, and brings a bundle along."""

    def move(name="server"):
        assert command(capsys, "cache", "export", tmp_path / "bundle").status == 0
        setting("CACHE_DIR", tmp_path / name)
        setting("NVCC", "/no/such/nvcc")
        assert command(capsys, "cache", "import", tmp_path / "bundle").status == 0
        log.counters.clear()

    yield move
    dsl._find.cache_clear()


def names(result):
    return [each["name"] for each in result["kernels"]]


@pytest.mark.parametrize("has_dsl", [True, False])
@pytest.mark.parametrize("top", [1, 3])
@pytest.mark.parametrize(
    "row", ["512,512,512", "1,4096,4096", "1..20,512,512,fp16,relu(acc)", "512,512,512,e4m3"]
)
def test_warming_again_builds_nothing(warm, ship, no_dsl, row, top, has_dsl):
    shipped = names(warm(row, "--top", top))
    ship()
    if not has_dsl:
        no_dsl()
    for options in (["--top", top], []):
        assert sorted(names(warm(row, *options))) == sorted(shipped)
    assert not log.counters["compiled"]


def test_the_dsls_kernels_serve_where_there_is_no_compiler(warm, ship, no_dsl):
    shipped = names(warm("512,512,512", "--top", 2, "--family", "dsl"))
    ship()
    no_dsl()
    assert names(warm("512,512,512")) == shipped


def test_what_was_not_shipped_goes_to_the_dsl(warm, ship):
    warm("512,512,512", "--top", 1)
    ship()
    assert [warm("512,512,512,fp16", "--top", top)["compiled"] for top in (1, 3)] == [1, 2]


def test_the_gpu_times_what_was_shipped_and_the_winner_ships_in_turn(warm, ship, monkeypatch):
    shipped = names(warm("512,512,512,,relu(acc)", "--top", 3))
    ship()
    gpu = StandIn(monkeypatch, real_stores=True)
    monkeypatch.setattr(
        Benchmarker, "time_us", staticmethod(lambda x: 2.0 - (x.name == shipped[2]))
    )
    assert [warm("512,512,512,,relu(acc)")["tuned"] for _ in "12"] == [1, 0]
    assert not log.counters["compiled"]
    ship("another")
    assert names(warm("512,512,512,,relu(acc)")) == [shipped[2]]
    ct.gemm(ints(512, 512), ints(512, 512).T, "relu(acc)")
    assert (gpu.launches[-1].job.name, +log.counters) == (shipped[2], {})


def test_a_call_is_tuned_among_what_was_shipped(warm, ship, monkeypatch):
    shipped = names(warm("512,512,512", "--top", 2))
    ship()
    StandIn(monkeypatch, real_stores=True)
    result = ct.autotune(ct.GemmProblem(512, 512, 512))
    assert {each.name for each in result.candidates} == set(shipped)
    assert not log.counters["compiled"]


def test_a_winner_of_the_dsl_comes_before_candidates(warm, setting, monkeypatch, tmp_path):
    warm("512,512,512", "--top", 1)
    setting("NVCC", "/no/such/nvcc")
    setting("CACHE_DIR", tmp_path / "server")
    StandIn(monkeypatch, real_stores=True)
    winner = ct.autotune(ct.GemmProblem(512, 512, 512), effort="fast").winner
    assert isinstance(winner.config, ct.CuteDSLGemmConfig)
    setting("BASE_CACHE_DIRS", tmp_path / "cache")
    again = ct.autotune(ct.GemmProblem(512, 512, 512), effort="fast")
    assert (again.cached, again.winner.name) == (True, winner.name)
