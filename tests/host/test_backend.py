"""The backend's plumbing, through the real Inductor on the CPU."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import fresh_cache

import cutlass_templates as ct
from cutlass_templates.bench.inputs import make_inputs
from cutlass_templates.bench.reference import Reference
from cutlass_templates.inductor import choices, dispatch, fusion, race
from cutlass_templates.tune import loop
from tests.host.test_matcher import ints, stand_in

CPU = torch.device("cpu")
PROGRAM_OF = dispatch.program_of
A, B = ints(24, 16), ints(16, 32)


@pytest.fixture(autouse=True)
def _fresh():
    with fresh_cache(), config.patch({"cpp.weight_prepack": False}):
        yield
    torch.compiler.reset()


def test_a_cpu_model_is_left_to_stock_with_the_reason(logged):
    compiled = torch.compile(
        lambda a, b: a @ b, backend="cutlass", mode="max-autotune-no-cudagraphs"
    )
    assert torch.equal(compiled(A, B), A @ B)
    assert "left to stock, since it is on cpu" in logged.text


class Noting(CustomGraphPass):
    runs = 0

    def __call__(self, graph):
        Noting.runs += 1

    def uuid(self):
        return "noting"


def test_the_users_own_pass_still_runs():
    Noting.runs = 0
    options = {"post_grad_custom_post_pass": Noting()}
    torch.compile(lambda a, b: a @ b, backend="cutlass", options=options)(A, B)
    assert Noting.runs == 1


def test_the_uuid_follows_settings_and_chained_passes(setting):
    def uuid(theirs=None):
        options = ct.inductor_options(options={"post_grad_custom_post_pass": theirs})
        return options["post_grad_custom_post_pass"].uuid()

    plain = uuid()
    assert plain == uuid() != uuid(Noting())
    assert uuid(lambda graph: None) is None
    setting("FORCE", 1)
    assert uuid() != plain


def test_options_hold_the_mode():
    assert ct.inductor_options()["max_autotune"]
    assert ct.inductor_options("default")["max_autotune_gemm_backends"] == "ATEN"
    with pytest.raises(ct.InvalidInputError, match="unknown mode 'fastest'"):
        ct.inductor_options("fastest")


@pytest.fixture
def table(monkeypatch):
    """Lets our row into the table on the CPU, with a chosen time, and notes what is called."""
    state = SimpleNamespace(ours_us=1.0, calls=[])

    def program_of(spec, a):
        state.spec = spec
        state.calls.append(json.loads(spec)["problem"]["epilogue"])
        return lambda inputs, outs: outs[0].copy_(stand_in(spec, inputs)[0])

    monkeypatch.setattr(choices, "require_usable", lambda device: None)
    monkeypatch.setattr(choices.api, "template_for", lambda x, _: ct.CuteGemmTemplate(x, "h100"))
    monkeypatch.setattr(choices.api, "tuned", lambda template, *_: template.generate())
    monkeypatch.setattr(loop, "prebuild", lambda *_: None)
    monkeypatch.setattr(race.Race, "run", lambda *_: race.Outcome(state.ours_us, 10.0))
    monkeypatch.setattr(dispatch, "program_of", program_of)
    return state


@pytest.mark.parametrize("forced", [False, True])
def test_our_kernel_joins_the_table_of_each_operation(table, setting, forced):
    def function(a, b, row, batch):
        return a @ b, torch.addmm(row, a, b, alpha=2), torch.bmm(batch, batch.mT)

    setting("FORCE", int(forced))
    inputs = (A, B, ints(24, 1), ints(3, 8, 16))
    found = torch.compile(function, backend="cutlass")(*inputs)
    torch.testing.assert_close(found, function(*inputs), rtol=0, atol=0)
    assert sorted(table.calls) == ["(acc * 2.0) + x0[m]", "acc", "acc"]


def test_stock_wins_when_it_is_faster(table, logged):
    table.ours_us = 11.0
    assert torch.equal(torch.compile(torch.mm, backend="cutlass")(A, B), A @ B)
    assert not table.calls
    assert "cuBLAS is faster" in logged.text


def test_other_compilations_never_see_our_kernels(table):
    torch.compile(lambda a, b: a @ b, options=ct.inductor_options("default"), dynamic=True)(A, B)
    assert table.calls == ["acc"]
    stock = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "ATEN"}
    torch.compile(lambda a, b: b.T @ a.T, options=stock)(A, B)
    assert table.calls == ["acc"]


def test_a_symbolic_m_gets_a_kernel_for_each_bucket(table):
    a, b = ints(8, 1024), ints(4096, 1024).T
    torch._dynamo.mark_dynamic(a, 0)
    torch.compile(lambda a, b: a @ b, backend="cutlass")(a, b)
    names = [PROGRAM_OF(table.spec, torch.empty(m, 0)).job.name for m in (1, 16, 17, 10**6)]
    kernels = json.loads(table.spec)["kernels"]
    assert names == [kernels[i]["name"] for i in (0, 0, 1, -1)]
    small, large = (
        x["config"]["tile_m"] * x["config"]["tile_n"] for x in (kernels[0], kernels[-1])
    )
    assert 4 * small <= large


def test_cached_code_finds_our_dispatcher(table):
    def function(a, b):
        return a @ b

    hits = torch._dynamo.utils.counters["inductor"]
    before = hits["fxgraph_cache_hit"]
    for _ in range(2):
        torch.compiler.reset()
        torch.compile(function, backend="cutlass")(A, B)
    assert (hits["fxgraph_cache_hit"] - before, table.calls) == (1, ["acc", "acc"])


def test_our_failure_costs_one_warning_and_not_the_model(table, monkeypatch, setting, logged):
    def fail(*_):
        raise ct.BuildError("nvcc was not found")

    monkeypatch.setattr(choices.api, "tuned", fail)
    with pytest.raises(Exception, match="nvcc was not found"):
        torch.compile(lambda a, b: a @ b, backend="cutlass")(A, B)
    setting("STRICT", 0)
    found = torch.compile(lambda a, b: (a @ b, b.T @ a.T), backend="cutlass")(A, B)
    assert torch.equal(found[0], A @ B)
    assert [x.levelname for x in logged.records].count("WARNING") == 1


def test_stock_is_compiled_from_inside_the_pass(monkeypatch):
    verdicts = []

    def choose(problem, device, is_m_symbolic):
        with race.real_tensors(device):
            reference = Reference(problem, CPU)
            rounded = race.compile_stock(problem, make_inputs(problem, CPU))(*reference.inputs)
            verdicts.append((rounded[0] - reference._low[0][0]).abs().max().item())

    monkeypatch.setattr(fusion, "require_usable", lambda device: None)
    monkeypatch.setattr(fusion, "_prebuild", lambda graph: None)
    monkeypatch.setattr(fusion, "choose", choose)
    function = torch.compile(lambda a, b, c: torch.addmm(c, a, b).relu() * 3, backend="cutlass")
    assert torch.equal(function(A, B, ints(32)), torch.addmm(ints(32), A, B).relu() * 3)
    assert len(verdicts) == 1
    assert verdicts[0] < 0.2
