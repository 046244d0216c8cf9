"""Prints an epilogue as one scalar C++ function."""

import math

from cutlass_templates.codegen.printers.statements import Statement, parameters, statements
from cutlass_templates.spec.epilogue.heads import per_element
from cutlass_templates.spec.epilogue.ir import Epilogue, constant_text
from cutlass_templates.spec.epilogue.ops import KERNEL_OPS
from cutlass_templates.spec.epilogue.simplify import simplify
from cutlass_templates.spec.problem import GemmProblem

_REDUCTION_INSTRUCTIONS = 3  # the mask, the step, and a share of the shuffles


def _signed(text: str, value: float) -> str:
    return f"(-{text})" if math.copysign(1, value) < 0 else text


def _float(value: float) -> str:
    if math.isnan(value):
        return "NAN"
    return _signed("INFINITY" if math.isinf(value) else f"{constant_text(abs(value))}f", value)


def _double(value: float) -> str:
    if math.isnan(value):
        return "double(NAN)"
    return _signed("double(INFINITY)" if math.isinf(value) else repr(abs(value)), value)


def _function(
    graph: Epilogue, real: str, body: list[Statement], results: list[str], name: str = "epilogue"
) -> str:
    lines = [f"const {'bool' if x.is_bool else real} {x.name} = {x.text};" for x in body]
    lines += [f"out{i} = {name};" for i, name in enumerate(results)]
    declared = [f"{real} {each}" for each in parameters(graph)]
    declared += [f"{real}& out{i}" for i in range(len(results))]
    indented = "".join(f"  {line}\n" for line in lines)
    return f"CT_INLINE void {name}({', '.join(declared)}) {{\n{indented}}}"


def _functions(problem: GemmProblem) -> dict[str, Epilogue]:
    split = per_element(problem.graph)
    graphs = {"head_terms": split.terms, "epilogue": split.main}
    return {k: simplify(x, problem.allows_cheap_forms) for k, x in graphs.items() if x}


def instruction_count(problem: GemmProblem) -> int:
    """About how many instructions the epilogue takes for one value."""
    nodes = (node for graph in _functions(problem).values() for node in graph.nodes)
    pointwise = sum(KERNEL_OPS[node.op].instructions for node in nodes if node.args)
    return pointwise + _REDUCTION_INSTRUCTIONS * len(problem.reduced_outputs)


def print_epilogue(problem: GemmProblem) -> str:
    """`void epilogue(products..., inputs..., outputs&...)`, all floats. It needs ct/math.cuh.

    For a reduction, the output is this element's term. `head_terms` gives those of heads' sums.
    """
    return "\n\n".join(
        _function(graph, "float", *statements(graph, lambda op: op.cpp, _float), name)
        for name, graph in _functions(problem).items()
    )


def print_fp64_epilogue(problem: GemmProblem) -> str:
    """The same on doubles, with no approximation. It needs collective/values.cuh."""
    graph = problem.graph
    return _function(graph, "double", *statements(graph, lambda op: op.fp64 or op.call(), _double))
