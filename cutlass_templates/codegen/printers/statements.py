"""The walk over an epilogue that the printers of all languages share."""

from collections.abc import Callable
from typing import NamedTuple

from cutlass_templates.spec.epilogue.heads import LOCAL
from cutlass_templates.spec.epilogue.ir import Epilogue
from cutlass_templates.spec.epilogue.ops import KERNEL_OPS, OpDef


class Statement(NamedTuple):
    name: str
    text: str
    is_bool: bool


def parameters(graph: Epilogue) -> list[str]:
    supplied = sorted(node.text for node in graph.nodes if node.op == LOCAL)
    return [*graph.products, *(f"in_{each.name}" for each in graph.inputs), *supplied]


def statements(
    graph: Epilogue, form: Callable[[OpDef], str], literal: Callable[[float], str]
) -> tuple[list[Statement], list[str]]:
    """One statement for each operation, and the name of each result."""
    found: list[Statement] = []
    names: list[str] = []
    for node in graph.nodes:
        if node.args:
            text = form(KERNEL_OPS[node.op]).format(*(names[arg] for arg in node.args))
            found.append(Statement(f"v{len(found)}", text, node.is_bool))
            names.append(found[-1].name)
        elif node.op == "const":
            names.append(literal(float(node.text)))
        else:
            names.append(f"in_{node.text}" if node.op == "input" else node.text)
    return found, [names[index] for index in graph.outputs]
