"""Prints an epilogue graph as one scalar function in the CuTe DSL."""

import math

from cutlass_templates.codegen.printers.cpp import Printer
from cutlass_templates.spec.epilogue.ir import OPS, constant_text, to_fp32
from cutlass_templates.spec.problem import GemmProblem

_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "logical_and": "&",
    "logical_or": "|",
    "logical_xor": "^",
}


class _DSLPrinter(Printer):
    """Every primitive but the operators is a function of that name in ct_dsl/functions.py."""

    def literal(self, value: float) -> str:
        value = to_fp32(value)
        return self.call("const", constant_text(value) if math.isfinite(value) else f'"{value}"')

    def form(self, op: str) -> str:
        if op in _OPERATORS:
            return f"{{}} {_OPERATORS[op]} {{}}"
        return self.call(op, *["{}"] * (len(OPS[op].arguments) if op in OPS else 1))

    def call(self, function: str, *args: str) -> str:
        return f"ct.{function}({', '.join(args)})"

    def statement(self, name: str, text: str, is_bool: bool) -> str:
        return f"{name} = {text}"


def print_dsl_epilogue(problem: GemmProblem) -> str:
    """`epilogue(products..., inputs...)`, which takes floats and returns a list of them."""
    printer, graph = _DSLPrinter(problem), problem.graph
    inputs = [x.field for x in problem.inputs if x.role == "input"]
    results = [
        printer.call("fp32", name) if graph.nodes[index].is_bool else name
        for index, name in zip(graph.outputs, printer.results, strict=True)
    ]
    body = "".join(f"\n    {line}" for line in (*printer.lines, f"return [{', '.join(results)}]"))
    return f"def epilogue({', '.join((*graph.products, *inputs))}):{body}"
