"""Which calls of a compiled graph may load their weights before the previous kernel ends."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.runtime.program import Plan
from cutlass_templates.spec.launch import EARLY_B
from cutlass_templates.tune.gpu_benchmarker import GpuBenchmarker
from tests.host.stand_in import ints


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.first, self.second = (torch.nn.Parameter(ints(32, 32, seed=i)) for i in range(2))

    def forward(self, x, other):
        return self.function(self, x, other)


def layer(x, weight):
    return F.linear(x, weight).relu()


def written(model, x, _):
    result = layer(x * 2, model.first)
    model.first.mul_(-1)
    return result


#: A function, and whether each of its calls may.
CASES = {
    "only our own kernels": (lambda m, x, _: layer(layer(x, m.first), m.second), [0, 0]),
    "behind one of Inductor's": (lambda m, x, _: layer(layer(x * 2, m.first), m.second), [1, 1]),
    "behind a view only": (lambda m, x, _: layer(x[2:], m.first), [0]),
    "an input that is no parameter": (lambda m, x, other: layer(x * 2, other), [0]),
    "a computed weight": (lambda m, x, _: layer(x * 2, m.first + m.second), [0]),
    "a reshape that copies": (
        lambda m, x, _: layer(x * 2, m.first.view(2, 16, 32).transpose(0, 1).reshape(32, 32)),
        [0],
    ),
    "a weight that the graph writes": (written, [0]),
    "one such sibling": (lambda m, x, other: (layer(y := x * 2, m.first), layer(y, other)), [0]),
}


def early(gpu):
    return [
        next(x.value for x in each.launch.args if x.name == EARLY_B.name) for each in gpu.launches
    ]


@pytest.mark.parametrize("name", CASES)
def test_only_unwritten_parameters_behind_a_kernel(gpu, name):
    function, expected = CASES[name]
    with torch.no_grad():
        torch.compile(Model(function), backend="cutlass")(ints(8, 32), ints(32, 32, seed=5))
    assert early(gpu) == expected


@pytest.mark.parametrize("is_spoiled", [False, True])
def test_the_tuners_check_runs_both_ways(gpu, monkeypatch, is_spoiled):
    def launch(plan, values, real=Plan._launch):
        real(plan, values)
        values[-1][0, 0] += is_spoiled and early(gpu)[-1]

    monkeypatch.setattr(Plan, "_launch", launch)
    problem = ct.GemmProblem(8, 16, 16)
    caller = ct.CuteGemmTemplate(problem, "h100").generate()
    benchmarker = GpuBenchmarker(problem, torch.device("cpu"))
    reason = benchmarker._mismatch(caller)
    assert (early(gpu), "loads B early" in (reason or "")) == ([0, 1], is_spoiled)


def test_never_in_training(gpu):
    model = Model(CASES["behind one of Inductor's"][0])
    torch.compile(model, backend="cutlass")(ints(8, 32), None).sum().backward()
    assert len(gpu.launches) > 2 and not any(early(gpu))
