"""The Hopper kernel's reductions: their partials, and the second kernel that finishes them."""

from typing import Any

import sympy

from cutlass_templates.codegen.printers.params import print_params
from cutlass_templates.space import sm90
from cutlass_templates.spec.epilogue.ops import REDUCTIONS
from cutlass_templates.spec.launch import (
    BATCH,
    FinishLaunch,
    KernelArg,
    M,
    N,
    PartialsArg,
    SizeArg,
    TensorArg,
    entry_suffix,
)
from cutlass_templates.spec.problem import GemmProblem

_FINISH_WARPS = 16
_WARP_THREADS = 32


def partials_args(problem: GemmProblem, kernel: sm90.Kernel) -> list[PartialsArg]:
    return [
        PartialsArg(partials.field, output.field, span=kernel.span(output.reduced_axis))
        for output, partials in zip(problem.reduced_outputs, problem.partials, strict=True)
    ]


def finish_launch(problem: GemmProblem, kernel: sm90.Kernel) -> FinishLaunch | None:
    if not problem.reduced_outputs:
        return None
    args: list[KernelArg] = []
    blocks = []
    for output, partials in zip(
        problem.reduced_outputs, partials_args(problem, kernel), strict=True
    ):
        is_by_row = output.reduced_axis == "n"
        size, reduced = (M, N) if is_by_row else (N, M)
        args += [
            partials,
            TensorArg(output.field, output.field, transposed=is_by_row),
            SizeArg(f"{output.field}_parts", "int", sympy.ceiling(reduced / partials.span)),
            SizeArg(f"{output.field}_size", "int", size),
        ]
        blocks.append(sympy.ceiling(size / _WARP_THREADS))
    return FinishLaunch(
        args=(*args, SizeArg("batches", "int", BATCH)),
        grid=(BATCH * sum(blocks),),
        threads=_FINISH_WARPS * _WARP_THREADS,
        dependent=True,
    )


def describe_reductions(problem: GemmProblem, kernel: sm90.Kernel) -> dict[str, Any]:
    """The variables of the Jinja files."""
    reductions = []
    for index, name, axis in problem.graph.reductions:
        kind = "RowReduction" if kernel.reduces_within_rows(axis) else "ColumnReduction"
        op = REDUCTIONS[name].cpp
        cpp = f"ct::{kind}<Gemm, {op}, /*Span*/ {kernel.span(axis)}>"
        field = problem.outputs[index].field
        reductions.append({"index": index, "field": field, "op": op, "type": cpp})
    finish = (launch := finish_launch(problem, kernel)) and {
        "params": print_params(problem, launch.args, "FinishParams"),
        "entry": entry_suffix(launch),
        "warps": _FINISH_WARPS,
    }
    return {"reductions": reductions, "finish": finish}
