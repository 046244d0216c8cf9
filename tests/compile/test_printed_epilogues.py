"""The printed C++, compiled for the host, against torch in fp64."""

import ctypes
import math
import re
import subprocess

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.bench.evaluation import evaluate
from cutlass_templates.bench.reference import SLACK
from cutlass_templates.build.package import TEMPLATES
from cutlass_templates.codegen.printers.cpp import print_epilogue
from tests.graphs import PRIMITIVES, random_epilogue

RANDOM = [
    ct.GemmProblem(
        8, 8, 8, epilogue=random_epilogue(seed), out_dtype="fp32" if seed % 2 else "bf16"
    )
    for seed in range(200)
]
#: Spelled as models spell them, which the printer recognises.
ACTIVATIONS = [
    "gelu(acc)",
    "gelu_tanh(acc)",
    "0.5 * acc * (1 + tanh(0.7978845608 * (acc + 0.044715 * acc ** 3)))",
    "acc / (exp(-acc) + 1)",
    "acc * sigmoid(1.702 * acc)",
    "relu(acc) * 0.5 * 0.5",
    "(1 + erf(-acc)) * (tanh(acc) + 1) * tanh(acc)",
    "1 + erf(acc * acc - 3)",
]
CHEAP_ERF = "acc * (1 + erf(acc))"
#: In these a cheap form would show. With each is a form that fp64 computes with no cancellation.
MAGNIFIED = {
    "log(1 + tanh(acc))": lambda x: torch.nn.functional.logsigmoid(2 * x) + math.log(2),
    "log(0.5 * (1 + erf(acc * 0.70710678)))": torch.special.log_ndtr,
    "1 + erf(acc)": lambda x: torch.erfc(-x),
    "1000 * gelu_tanh(acc)": lambda x: (
        1000 * x * torch.sigmoid(1.5957691216 * (x + 0.044715 * x**3))
    ),
}
NAMED = {x: ct.GemmProblem(8, 8, 8, epilogue=x) for x in [*ACTIVATIONS, CHEAP_ERF, *MAGNIFIED]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    problems = [*RANDOM, *NAMED.values()]
    lines = ['#include "ct/math.cuh"']
    for i, problem in enumerate(problems):
        count = len(problem.inputs) - 1 + len(problem.outputs)
        args = ", ".join(f"rows[{row} * n + i]" for row in range(count))
        lines.append(f"namespace p{i} {{\n{print_epilogue(problem)}\n}}")
        lines.append(f'extern "C" void run{i}(float* rows, long n) {{')
        lines.append(f"  for (long i = 0; i < n; ++i) p{i}::epilogue({args});\n}}")
    library = tmp_path_factory.mktemp("host") / "epilogues.so"
    command = [
        "g++",
        "-O1",
        "-shared",
        "-fPIC",
        f"-I{TEMPLATES / 'include'}",
        "-xc++",
        "-",
        "-o",
        library,
    ]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    loaded = ctypes.CDLL(str(library))

    def call(problem, values):
        """Returns the printed code's outputs, and torch's."""
        rows = torch.cat([values, torch.full((len(problem.outputs), values.shape[1]), torch.nan)])
        getattr(loaded, f"run{problems.index(problem)}")(
            ctypes.c_void_p(rows.data_ptr()), ctypes.c_long(rows.shape[1])
        )
        leaves = dict(zip(["acc", *(x.name for x in problem.graph.inputs)], values, strict=True))
        return rows[len(values) :].double(), torch.stack(
            evaluate(problem.graph, leaves, torch.float64)
        )

    return call


def test_the_random_graphs_use_every_primitive():
    assert {node.op for problem in RANDOM for node in problem.graph.nodes} >= PRIMITIVES


def test_random_graphs_match_torch(run):
    for seed, problem in enumerate(RANDOM):
        generator = torch.Generator().manual_seed(seed)
        found, expected = run(
            problem, torch.randn(len(problem.inputs) - 1, 2000, generator=generator)
        )
        assert ((found - expected).abs() <= SLACK * (1 + expected.abs())).all(), problem.epilogue


@pytest.mark.parametrize("text", ACTIVATIONS)
def test_activations_match_torch_over_the_whole_range(run, text):
    extremes = [0.0, 1e-30, 30.0, 1e4, 1e12, 1e30, math.inf, math.nan]
    x = torch.cat(
        [torch.linspace(-12, 12, 100_001), torch.tensor(extremes), -torch.tensor(extremes)]
    )
    found, expected = run(NAMED[text], x[None])
    torch.testing.assert_close(found, expected, rtol=SLACK, atol=SLACK / 2, equal_nan=True)


def test_the_cheap_erf_keeps_its_stated_bounds(run):
    x = torch.linspace(-50, 50, 2_000_001)
    x = x[x != 0]
    (found,), (expected,) = (each / x for each in run(NAMED[CHEAP_ERF], x[None]))
    assert "half_one_plus_erf" in print_epilogue(NAMED[CHEAP_ERF])
    error = (found - expected).abs()
    assert error.max() / 2 < 1e-5
    assert (error / expected)[x > -2].max() < 3e-5


@pytest.mark.parametrize("text", MAGNIFIED)
def test_gelus_cores_keep_their_relative_error_elsewhere(run, text):
    x = torch.linspace(-8, 1, 1001)
    (found,), _ = run(NAMED[text], x[None])
    torch.testing.assert_close(found, MAGNIFIED[text](x.double()), rtol=2e-5, atol=1e-6)
    assert not re.search("fast_tanh|half_one_plus_erf", print_epilogue(NAMED[text]))
