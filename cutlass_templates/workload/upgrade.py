"""What a recording of format 1 asks for today. Its epilogues did not round their products."""

from dataclasses import replace

from cutlass_templates.spec.dtypes import FP8
from cutlass_templates.spec.epilogue.expression import unparse
from cutlass_templates.spec.epilogue.ir import Builder, Epilogue, Value
from cutlass_templates.workload.row import Row

_NARROW = ("bf16", "fp16")


def _after(graph: Epilogue, index: int, op: str) -> int:
    """The node's only reader if that is `op` of it and an input, and otherwise the node."""
    for later, node in enumerate(graph.nodes):
        if node.op == op and node.args[0] == index and graph.uses[index] == 1:
            return later if graph.nodes[node.args[1]].op == "input" else index
    return index


def _rounded(row: Row, dtype: str, has_bias: bool) -> Row:
    problem = row.problem()
    graph, builder = problem.graph, Builder()
    stored = [
        (i, x.dtype.name) for i, x in zip(graph.outputs, problem.outputs, strict=True) if x.dtype
    ]
    points = {index for index, kind in stored if kind == dtype}
    for index in (i for i, node in enumerate(graph.nodes) if node.op == "product"):
        for op in ["mul", "mul"] * (problem.dtype in FP8) + ["add"] * has_bias:
            index = _after(graph, index, op)
        points.add(index)
    kinds = {each.name: each.kind for each in graph.inputs}
    exact = [name for name, kind in problem.to_json()["input_dtypes"].items() if kind == dtype]
    values: list[Value] = []
    for index, node in enumerate(graph.nodes):
        args = [values[arg] for arg in node.args]
        if node.op == "input":
            value = builder.input(node.text, kinds[node.text])
        elif not args:
            is_product = node.op == "product"
            value = builder.product(node.text) if is_product else builder.value(float(node.text))
        else:
            value = args[0] if node.op == dtype else builder.op(node.op, *args)
        is_needed = (index in points or node.op == dtype) and not builder.fits(value, dtype, exact)
        values.append(builder.op(dtype, value) if is_needed else value)
    outputs = [builder.without_rounding(values[index], kind) for index, kind in stored]
    return replace(row, epilogue=unparse(builder.finish(outputs)), lacks_roundings=False)


def as_compiled_today(row: Row) -> list[Row]:
    """The old text does not say whether an addition was addmm's own, so there may be two."""
    if not row.lacks_roundings:
        return [row]
    problem = row.problem()
    stored = [x.dtype.name for x in problem.outputs if x.dtype and x.dtype.name in _NARROW]
    dtype = (*stored, "bf16")[0] if problem.dtype in FP8 else problem.dtype
    if dtype not in _NARROW:
        return [row]
    return list(dict.fromkeys(_rounded(row, dtype, has_bias) for has_bias in (True, False)))
