"""The suite's fp64 and sparse rows, beside stock in one run.

For fp64, stock is the fastest of `addmm` and of the expression as written, eager and compiled.
For the sparse row it is the faster of the dense product and of torch's semi-structured one.
"""

import argparse
import csv
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.bench.inputs import timing_sets
from cutlass_templates.bench.profile import kernel_counts, ours_among
from cutlass_templates.bench.timer import measure
from cutlass_templates.workload.row import from_fields

OURS = ("backend", "direct")
MAX_ERROR = {"fp64": 1e-14, "fp16": 1e-3}
Contenders = dict[str, Callable[..., torch.Tensor]]


def fp64_contenders(problem: ct.GemmProblem) -> Contenders:
    # Dynamo keeps its cache on the code object, so each contender has its own.
    return {
        "addmm": lambda a, b, c: torch.addmm(c, a, b, alpha=0.01),
        "eager": lambda a, b, c: 0.01 * (a @ b) + c,
        "max-autotune": torch.compile(
            lambda a, b, c: 0.01 * (a @ b) + c, mode="max-autotune-no-cudagraphs"
        ),
        "backend": torch.compile(lambda a, b, c: 0.01 * (a @ b) + c, backend="cutlass"),
        "direct": lambda a, b, c: ct.gemm(a, b, problem.epilogue, c=c),
    }


def sparse_contenders(sets: Sequence[Sequence[Any]]) -> Contenders:
    """Each weight is converted before it is timed."""
    dense = {b: b.to_dense().T for _, b in sets}
    theirs = {b: torch.sparse.to_sparse_semi_structured(weight) for b, weight in dense.items()}
    return {
        "dense": lambda a, b: F.linear(a, dense[b]),
        "semi-structured": lambda a, b: F.linear(a, theirs[b]),
        "direct": ct.gemm,
    }


def run_case(name: str, problem: ct.GemmProblem, skipped: Sequence[str]) -> None:
    torch.compiler.reset()
    sets = timing_sets(problem, torch.device("cuda", torch.cuda.current_device()))
    every = sparse_contenders(sets) if problem.sparse else fp64_contenders(problem)
    runs = {key: run for key, run in every.items() if key not in skipped}
    expected = next(iter(runs.values()))(*sets[0]).double()
    for key, run in runs.items():
        error = float((run(*sets[0]) - expected).norm() / expected.norm())
        if not error < MAX_ERROR[problem.dtype]:
            raise SystemExit(f"{name}: {key} is wrong, with a relative error of {error}")
    times = measure(runs, sets)
    stock_us = min(us for key, us in times.items() if key not in OURS)
    print(f"{name}: {problem}")
    for key, us in times.items():
        ran = ours_among(kernel_counts(lambda key=key: runs[key](*sets[0]))) if key in OURS else ()
        print(f"  {key:<16}{us:9.2f} us{stock_us / us:7.2f}x stock  {', '.join(ran)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="cases; the default is all")
    parser.add_argument("--skip", nargs="*", default=(), help="contenders to leave out")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU to time on")
    with Path(__file__).with_name("suite.csv").open() as file:
        rows = [from_fields(each) for each in csv.DictReader(file)]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for row in rows:
        if (row.dtype == "fp64" or row.op == "sparse") and row.name in (args.only or [row.name]):
            run_case(row.name, row.problem(), args.skip)


if __name__ == "__main__":
    main()
