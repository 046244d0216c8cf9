"""The variables of cute/heads.cuh.jinja: the source of each printed function's arguments."""

from typing import Any

from cutlass_templates.codegen.printers.statements import parameters
from cutlass_templates.spec.epilogue.heads import Local, per_element
from cutlass_templates.spec.epilogue.ir import COLUMNS, HEAD_SUM, Epilogue


def _product(graph: Epilogue, name: str, is_swapped: bool) -> str:
    return f"Heads::product<{str(is_swapped).lower()}>(sums, {graph.products.index(name)}, chunk)"


def _read(graph: Epilogue, local: Local) -> str:
    node = local.node
    if node.op == HEAD_SUM:
        return f"this->{local.name}.read(chunk)"
    if node.op == COLUMNS:
        knobs = ", ".join(map(str, (str(local.is_swapped).lower(), *node.numbers)))
        return f"Heads::columns<{knobs}>(at, chunk)"
    if node.op == "product":
        return _product(graph, node.text, is_swapped=True)
    return f"Heads::swapped(this->in_{node.text}, at, chunk)"


def describe_heads(graph: Epilogue) -> dict[str, Any] | None:
    if not graph.has_heads:
        return None
    split = per_element(graph)
    fields = (f"in_{each.name}" for each in graph.inputs)
    sources = {
        **{name: _product(graph, name, is_swapped=False) for name in graph.products},
        **{x: f"this->{x}.read(at.params().{x}, at, chunk)" for x in fields},
        **{each.name: _read(graph, each) for each in split.locals},
    }

    def function(name: str, own: Epilogue) -> dict[str, Any]:
        fragments = {each: sources[each] for each in parameters(own)}
        return {"name": name, "fragments": fragments, "outputs": len(own.outputs)}

    return {
        "size": graph.head,
        "distance": graph.swap_distance,
        "sums": [each.name for each in split.locals if each.node.op == HEAD_SUM],
        "terms": split.terms and function("head_terms", split.terms),
        "main": function("epilogue", split.main),
    }
