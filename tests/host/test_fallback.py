"""A fault is injected at each point where torch.compile calls us, and the model must still run."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import lowering

import cutlass_templates as ct
from cutlass_templates.inductor import post_grad, survey
from cutlass_templates.inductor.autotune import choices
from cutlass_templates.inductor.graph import rounding
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.inductor.passes import splice
from cutlass_templates.runtime import program
from cutlass_templates.tune import api
from tests.host.stand_in import ints

A, B = ints(24, 16), ints(16, 32)


@pytest.fixture(autouse=True)
def _lenient(setting):
    setting("STRICT", 0)


def failing(*_, **__):
    raise KeyError("injected")


def warnings_in(logged):
    return [x.message for x in logged.records if x.levelname == "WARNING" and "cutlass" in x.name]


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="cutlass", **options)


def model(x, both, q, k, bias, rows):
    gate, up = (whole := F.linear(x, both)).chunk(2, -1)
    hidden = (gate.relu() * up).sign()
    return F.linear(hidden, q, bias).relu(), F.linear(hidden, k, bias).relu(), whole, x @ q * rows


INPUTS = (A, ints(32, 16), ints(16, 16), ints(16, 16, seed=1), ints(16), ints(24, 1))


@pytest.mark.parametrize(
    ("module", "name"),
    [(splice, "_move_after"), (splice, "apply"), (rounding, "keep_in_templates")],
)
def test_a_pass_that_fails_half_way_is_undone(gpu, monkeypatch, logged, setting, module, name):
    def failing_late(*args, real=getattr(module, name)):  # noqa: B008
        real(*args)
        failing()

    graph = survey.trace(model, *INPUTS)
    before = [node.target for node in graph.graph.nodes]
    monkeypatch.setattr(module, name, failing_late)
    post_grad.CutlassPass()(graph.graph)
    graph.graph.lint()
    graph.recompile()
    assert [node.target for node in graph.graph.nodes] == before
    torch.testing.assert_close(graph(*INPUTS), model(*INPUTS), rtol=0, atol=0)
    assert warnings_in(logged) == ["leaving GEMMs to plain Inductor: KeyError: 'injected'"]
    assert sum(x.count for x in ct.report() if "injected" in x.notes[0] and not x.kernel) == 4
    assert sum(x.count for x in ct.report()) == 4
    setting("STRICT", 1)
    with pytest.raises(KeyError, match="injected"):
        post_grad.CutlassPass()(graph.graph)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(choices, "_is_for_the_pass"), (choices._Choice, "output_node")],
)
def test_forward_and_backward_survive_a_fault(gpu, monkeypatch, logged, owner, name):
    monkeypatch.setattr(owner, name, failing)
    a = A.clone().requires_grad_()
    out = compiled(lambda a, b: a @ b)(a, B)
    out.backward(A @ B)
    assert torch.equal(out, A @ B)
    assert torch.equal(a.grad, A @ B @ B.T)
    assert [x.endswith("KeyError: 'injected'") for x in warnings_in(logged)] == [True]


def test_a_fault_in_our_cache_key_turns_the_cache_off(monkeypatch, logged):
    monkeypatch.setattr(post_grad, "source_hash", failing)
    assert (post_grad.CutlassPass().uuid(), len(warnings_in(logged))) == (None, 1)


def test_a_fault_in_our_lowering_is_compiled_again_by_the_baseline(
    gpu, monkeypatch, logged, setting
):
    monkeypatch.setitem(lowering.lowerings, dispatch.FUSED_ONE_OP, failing)
    assert torch.equal(compiled(torch.mm, dynamic=True)(A, B), A @ B)
    assert (len(warnings_in(logged)), [x.kernel for x in ct.report()]) == (1, [None])
    setting("STRICT", 1)
    with pytest.raises(Exception, match="injected"):
        compiled(torch.mm, dynamic=True)(A, B)


def test_what_the_baseline_cannot_compile_is_not_blamed_on_us(gpu, monkeypatch, logged):
    monkeypatch.setitem(lowering.lowerings, torch.ops.aten.mm.default, failing)
    with pytest.raises(Exception, match="injected"):
        compiled(torch.mm)(A, B)
    assert not warnings_in(logged)


def test_running_out_of_memory_warns_once_frees_it_and_does_not_last(gpu, monkeypatch, logged):
    held = []

    def exhausted(*_):
        tensor = torch.empty(8)
        held.append(weakref.ref(tensor))
        raise torch.OutOfMemoryError(f"Tried to allocate {len(held)} GiB")

    def function(a, b):
        return a @ b, b.T @ a.T

    with monkeypatch.context() as patch:
        patch.setattr(api, "tuned", exhausted)
        assert torch.equal(compiled(function)(A, B)[0], A @ B)
    assert [x[-34:] for x in warnings_in(logged)] == ["GPU ran out of memory while tuning"]
    assert ([each() for each in held], gpu.launches) == ([None, None], [])
    compiled(function)(A, B)
    assert len(gpu.launches) == 2


def test_cached_code_runs_when_its_kernel_is_lost(gpu, monkeypatch, logged, setting):
    def function(bias, a, b):
        return torch.addmm(bias, a, b, alpha=2)

    def no_nvcc(job):
        raise ct.BuildError("nvcc was not found")

    inputs, tally = (ints(24, 1), A, B), torch._dynamo.utils.counters["inductor"]
    compiled(function)(*inputs)
    hits = tally["fxgraph_cache_hit"]
    dispatch.programs_of.cache_clear()
    monkeypatch.setattr(dispatch.pool, "submit", no_nvcc)
    again = compiled(function)
    assert all(torch.equal(again(*inputs), function(*inputs)) for _ in range(2))
    assert (tally["fxgraph_cache_hit"] - hits, len(gpu.launches)) == (1, 1)
    assert warnings_in(logged) == ["leaving GEMMs to plain Inductor: nvcc was not found"]
    dispatch._abandoned.clear()
    setting("STRICT", 1)
    with pytest.raises(ct.BuildError):
        again(*inputs)


def test_fused_calls_run_eagerly_when_they_cannot_be_launched(gpu, monkeypatch, logged):
    def function(*inputs):
        batch = inputs[1].view(2, 16, 16)
        return *model(*inputs), (batch @ batch + inputs[4]).relu()

    graph = survey.trace(function, *INPUTS)
    post_grad.CutlassPass()(graph.graph)
    graph.recompile()
    assert "aten.mm" not in graph.code
    assert "aten.bmm" not in graph.code
    monkeypatch.setattr(program.Plan, "_launch", failing)
    torch.testing.assert_close(graph(*INPUTS), function(*INPUTS), rtol=0, atol=0)
    assert len(warnings_in(logged)) == 1
