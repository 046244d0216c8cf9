"""The variables of gemv/heads.cuh.jinja: the source of each printed function's arguments."""

from typing import Any

from cutlass_templates.codegen.families.scalar_epilogue import place
from cutlass_templates.codegen.printers.statements import parameters
from cutlass_templates.spec.epilogue.heads import per_element
from cutlass_templates.spec.epilogue.ir import COLUMNS, HEAD_SUM, Epilogue
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import Siblings


def describe_heads(problem: GemmProblem, siblings: Siblings) -> dict[str, Any] | None:
    if not (graph := problem.graph).has_heads:
        return None
    split = per_element(graph)
    inputs = {each.field: each for each in problem.inputs if each.role == "input"}

    def read(field: str, column: str) -> str:
        return f"params.{field}(batch, {place(inputs[field], column)})"

    loaded = {field: read(field, "col") for field, each in inputs.items() if each.dtype}
    sources = {name: f"products[{i}]" for i, name in enumerate(graph.products)}
    sources |= {field: f"params.{field}" for field in inputs}
    sums: list[str] = []
    for each in split.locals:
        node, column = each.node, "other" if each.is_swapped else "col"
        if node.op == HEAD_SUM:
            sources[each.name] = f"totals[{len(sums)}]"
            sums.append(f"terms[{len(sums)}]")
        elif node.op == COLUMNS:
            loaded[each.name] = "(first + {}) % {} < {}".format(column, *node.numbers)
        elif node.op == "product":
            sources[each.name] = f"others[{graph.products.index(node.text)}]"
        else:
            loaded[each.name] = read(f"in_{node.text}", column)
    sources |= {name: f"in.{name}" for name in loaded}

    def function(name: str, own: Epilogue) -> dict[str, Any]:
        return {"name": name, "arguments": [sources[each] for each in parameters(own)]}

    return {
        "size": graph.head,
        "distance": graph.swap_distance,
        "joins_columns": siblings.axis == "n",
        "appends": problem.is_appendable,
        "loaded": loaded,
        "sums": sums,
        "results": [f"out.{each.field}" for each in problem.outputs],
        "terms": split.terms and function("head_terms", split.terms),
        "main": function("epilogue", split.main),
    }
