"""The printed fp64 epilogues, compiled for the host, against torch."""

import ctypes
import subprocess

import torch

import cutlass_templates as ct
from cutlass_templates.bench.evaluation import evaluate
from cutlass_templates.build.package import TEMPLATES
from cutlass_templates.codegen.printers.cpp import print_fp64_epilogue
from tests.graphs import random_epilogue

BY_HAND = {
    "gelu(acc)": torch.nn.functional.gelu,
    "acc ** 3 / 3.3": lambda x: x**3 / 3.3,
    "fp32(acc)": lambda x: x.float().double(),
}
TEXTS = [*BY_HAND, *map(random_epilogue, range(100))]


def test_fp64_epilogues_match_torch(tmp_path):
    problems = [ct.GemmProblem(8, 8, 8, "fp64", epilogue=text) for text in TEXTS]
    lines = ['#include "collective/values.cuh"']
    for i, problem in enumerate(problems):
        count = len(problem.inputs) - 1 + len(problem.outputs)
        args = ", ".join(f"rows[{row} * n + i]" for row in range(count))
        lines.append(f"namespace p{i} {{\n{print_fp64_epilogue(problem)}\n}}")
        lines.append(f'extern "C" void run{i}(double* rows, int n) {{')
        lines.append(f"  for (int i = 0; i < n; ++i) p{i}::epilogue({args});\n}}")
    folders = [f"-I{TEMPLATES / each}" for each in ("include", "collective/include")]
    command = ["g++", "-std=c++17", "-shared", "-fPIC", *folders, "-xc++", "-", "-o", "all.so"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True, cwd=tmp_path)
    library = ctypes.CDLL(str(tmp_path / "all.so"))

    for i, (text, problem) in enumerate(zip(TEXTS, problems, strict=True)):
        names = ["acc", *(each.name for each in problem.graph.inputs)]
        shape = (len(names) + len(problem.outputs), 500)
        rows = torch.randn(shape, dtype=torch.double, generator=torch.Generator().manual_seed(i))
        getattr(library, f"run{i}")(ctypes.c_void_p(rows.data_ptr()), shape[1])
        if text in BY_HAND:
            expected = [BY_HAND[text](rows[0])]
        else:
            expected = evaluate(problem.graph, dict(zip(names, rows, strict=False)), torch.double)
        found = rows[len(names) :]
        torch.testing.assert_close(found, torch.stack(expected).double(), rtol=1e-12, atol=1e-12)
