"""Products that are added, from the graph to the launch."""

import copy

import pytest
import torch

import cutlass_templates as ct
from tests import sum_models
from tests.gpu.helpers import assert_exact, ints, our_launches
from tests.sum_models import SUMS


@pytest.fixture(autouse=True)
def _forced(setting):
    setting("FORCE", 1)


def sums_in_report():
    return sum(each.count for each in ct.report() if "x(" in each.gemm and each.kernel)


def test_each_form_of_sum_is_exact():
    """They share a graph, so that their kernels build side by side."""
    names = [name for name in SUMS if "lora" not in name]
    inputs = [[ints(*shape) for shape in SUMS[name][1]] for name in names]

    def every(inputs):
        return [SUMS[name][0](*own) for name, own in zip(names, inputs, strict=True)]

    compiled = torch.compile(every, backend="cutlass")
    expected = every([[x.double() for x in own] for own in inputs])
    for found, true in zip(compiled(inputs), expected, strict=True):
        assert_exact(found, true)
    assert our_launches(lambda: compiled(inputs)) == sums_in_report() == len(names)


def step(run, model, x, under_autocast=True):
    """The result, and the gradients of the input and of the factors."""
    with torch.autocast(x.device.type, torch.bfloat16, under_autocast):
        y = run(x)
    leaves = [x, *(each for each in model.parameters() if each.requires_grad)]
    return y, *torch.autograd.grad(y.double().square().sum(), leaves)


def test_a_lora_step_is_as_close_to_fp64_as_eager():
    model = sum_models.LoraMlp(256, 512).cuda()
    x = torch.randn(2, 100, 256, device="cuda").bfloat16().requires_grad_()
    exact = copy.deepcopy(model).double()
    truth = step(exact, exact, x.double(), under_autocast=False)
    found = step(torch.compile(model, backend="cutlass"), model, x)
    for ours, eager, true in zip(found, step(model, model, x), truth, strict=True):
        assert (ours - true).norm() <= 1.2 * (eager - true).norm()
    assert sum("+" in x.gemm.split()[0].rpartition("x")[2] for x in ct.report() if x.kernel) == 5


def test_one_graph_serves_every_m_and_k():
    def function(a, b, c, d):
        return a @ b + (c @ d) * 0.5

    compiled = torch.compile(function, backend="cutlass", dynamic=True)
    for m, k, added in ((300, 128, 16), (7, 520, 72), (5000, 64, 200)):
        inputs = ints(m, k), ints(k, 192), ints(m, added), ints(added, 192)
        assert_exact(compiled(*inputs), function(*(x.double() for x in inputs)))
    assert our_launches(lambda: compiled(*inputs)) == sums_in_report() == 1
