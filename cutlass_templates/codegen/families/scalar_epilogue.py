"""The variables of collective/fusion.cuh.jinja: an epilogue that works on one value at a time."""

from typing import Any

from cutlass_templates.codegen.printers.cpp import print_fp64_epilogue
from cutlass_templates.spec.problem import Argument, GemmProblem


def place(argument: Argument, column: str = "col") -> str:
    """The row and the column at which an input is read."""
    rows, columns = argument.dims
    column += f" % {argument.head}" if argument.head else ""
    return f"{'row' if rows else 0}, {column if columns else 0}"


def describe_fusion(problem: GemmProblem) -> dict[str, Any]:
    weights = [x.field for x in problem.inputs[1:] if x.role == "operand"]
    inputs = [x for x in problem.inputs if x.role == "input"]
    fp64 = {"epilogue_function": print_fp64_epilogue(problem)} if problem.graph.is_wide else {}
    return {
        **fp64,
        "compute": "double" if problem.graph.is_wide else "float",
        "weights": weights,
        "tensors": [{"field": x.field, "place": place(x)} for x in inputs if x.dtype],
        "outputs": [
            {"field": x.field, "type": x.dtype.cutlass_type} for x in problem.outputs if x.dtype
        ],
        "arguments": [
            *(f"products[{i}]" for i in range(len(weights))),
            *(f"{'in' if x.dtype else 'params'}.{x.field}" for x in inputs),
            *(f"out.{x.field}" for x in problem.outputs),
        ],
    }
