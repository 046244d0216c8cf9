"""Forward and backward graphs, through the real Inductor."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.host.stand_in import ints


def weights(*shapes, dtype=torch.bfloat16):
    return [torch.nn.Parameter(ints(*x, dtype=dtype, seed=i) / 4) for i, x in enumerate(shapes)]


def check_step(function, compiled, x, parameters):
    results = [run(x, *parameters) for run in (compiled, function)]
    found, expected = (
        (y, *torch.autograd.grad(y, (x, *parameters), x.detach().to(y.dtype))) for y in results
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


def mlp(x, up, bias, down):
    return F.linear(F.gelu(F.linear(x, up, bias)), down) + x


def swiglu(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def stacked(x, both, down):
    gate, up = F.linear(x, both).chunk(2, -1)
    return F.linear(F.silu(gate) * up, down)


def shapes_of(problem):
    return len(problem.graph.products), len(problem.graph.inputs), len(problem.outputs)


def test_gelu_saves_its_input_and_backward_absorbs_its_derivative(gpu):
    compiled = torch.compile(mlp, backend="cutlass", dynamic=True)
    parameters = weights((32, 16), (32,), (16, 32))
    for i, shape in enumerate([(3, 5, 16), (7, 9, 16)]):
        x = ints(*shape).requires_grad_()
        torch._dynamo.mark_static(x, 2)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            check_step(mlp, compiled, x, parameters)
    forward, backward = [x for x in gpu.problems if "erf" in x.epilogue][:2]
    assert (shapes_of(forward), shapes_of(backward)) == ((1, 1, 2), (1, 1, 2))
    assert backward.outputs[1].reduced_axis == "m"  # the bias's gradient
    assert [dtype.name for _, dtype in backward.matrices] == ["bf16", "bf16"]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(swiglu, [(32, 16), (32, 16), (16, 32)]), (stacked, [(64, 16), (16, 32)])],
    ids=["two weights", "stacked"],
)
def test_swiglu_is_one_call_each_way(gpu, function, shapes):
    x = ints(3, 8, 16).requires_grad_()
    check_step(function, torch.compile(function, backend="cutlass"), x, weights(*shapes))
    activations = [each for each in gpu.problems if len(each.outputs) > 1]
    assert [shapes_of(each) for each in activations] == [(2, 0, 3), (1, 2, 2)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_stacked_weight_and_its_saved_product_are_never_copied(gpu, dynamic):
    x, parameters = ints(3, 8, 16).requires_grad_(), weights((64, 16), (16, 32))
    if dynamic:
        torch._dynamo.mark_dynamic(x, 1)
    check_step(stacked, torch.compile(stacked, backend="cutlass"), x, parameters)
    forward, backward = (
        v for v, p in zip(gpu.values, gpu.problems, strict=True) if len(p.outputs) > 1
    )

    def storages(values):
        return {each.untyped_storage().data_ptr() for each in values}

    assert storages(forward[1:3]) == storages(parameters[:1])
    assert storages(forward[3:5]) == storages(backward[2:4])
    assert len(storages(backward[4:])) == 1
    assert sum(storages(each[:1]) == storages(backward[4:]) for each in gpu.values) == 2


def test_autocast_with_checkpointing(gpu):
    def function(x, *parameters):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(mlp, x, *parameters, use_reentrant=False)

    x = ints(3, 8, 16, dtype=torch.float32).requires_grad_()
    parameters = weights((32, 16), (32,), (16, 32), dtype=torch.float32)
    check_step(function, torch.compile(function, backend="cutlass"), x, parameters)
    # Backward computes the activation again, its derivative and the bias's gradient in one kernel.
    assert [len(each.outputs) for each in gpu.problems if "erf" in each.epilogue] == [1, 3]
    assert {each.dtype for each in gpu.problems} == {"bf16"}
