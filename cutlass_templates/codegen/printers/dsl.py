"""Prints an epilogue as one scalar function in the CuTe DSL."""

import math

from cutlass_templates.codegen.printers.statements import parameters, statements
from cutlass_templates.spec.epilogue.ir import constant_text
from cutlass_templates.spec.epilogue.simplify import simplify
from cutlass_templates.spec.problem import GemmProblem


def _literal(value: float) -> str:
    return f"ct.const({constant_text(value)})" if math.isfinite(value) else f'ct.const("{value}")'


def print_dsl_epilogue(problem: GemmProblem) -> str:
    """`epilogue(products..., inputs...)`, which takes floats and returns a list of them."""
    graph = simplify(problem.graph, problem.allows_cheap_forms)
    body, names = statements(graph, lambda op: op.dsl or op.call("ct."), _literal)
    results = [
        f"ct.fp32({name})" if graph.nodes[index].is_bool else name
        for index, name in zip(graph.outputs, names, strict=True)
    ]
    lines = [*(f"{each.name} = {each.text}" for each in body), f"return [{', '.join(results)}]"]
    return f"def epilogue({', '.join(parameters(graph))}):" + "".join(f"\n    {x}" for x in lines)
