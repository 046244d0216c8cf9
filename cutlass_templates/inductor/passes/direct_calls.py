"""Under AOTInductor, a `ct.gemm` is tuned now, so that the package can hold its kernels."""

import math
import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from cutlass_templates import compat
from cutlass_templates.direct import description, operators
from cutlass_templates.direct.problem_inference import graph_of
from cutlass_templates.errors import CantImplementError, require
from cutlass_templates.inductor.autotune import selection
from cutlass_templates.inductor.fallback import runs_hoppers_kernels, warn_package_needs_python
from cutlass_templates.inductor.graph import nodes, shapes
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.inductor.task import Task
from cutlass_templates.runtime.tensors import allows_tf32
from cutlass_templates.spec.epilogue.expression import unparse
from cutlass_templates.spec.problem import SIZE_NAMES


def _with_constants(call: description.Description) -> description.Description:
    """A compiled call takes only tensors."""
    numbers = {name: x for name, x in call.inputs.items() if isinstance(x, float)}
    require(all(map(math.isfinite, numbers.values())), "one of its numbers is not finite")
    graph = graph_of(call.epilogue)
    statements, at = unparse(graph).split("; "), int(bool(graph.norm))  # a norm must come first
    statements[at:at] = (f"{name} = {value!r}" for name, value in numbers.items())
    inputs = {name: x for name, x in call.inputs.items() if name not in numbers}
    return call._replace(epilogue="; ".join(statements), inputs=inputs)


def _embed(node: Node) -> None:
    arguments: Any = node.args
    text, sources, numbers = arguments
    fakes = [nodes.value(each) for each in sources]
    call = _with_constants(description.decode(text, fakes, numbers))
    (problem, inputs), device = operators.problem_of(call), call.a.device
    if problem.dtype == "fp32" and problem.layout == "rc" and allows_tf32():
        rounded = replace(problem, dtype="tf32")
        problem = rounded if runs_hoppers_kernels(rounded, device) else problem
    task = Task(problem)
    with call.a.fake_mode:  # type: ignore[attr-defined]
        pairs = zip(task.empty_results(inputs), node.meta["val"], strict=True)
    require(all(shapes.same_shape(x.shape, y.shape) for x, y in pairs), "its a is broadcast")

    sizes = task.operands.sizes(inputs)
    symbolic = frozenset(name for name in SIZE_NAMES if isinstance(sizes[name], torch.SymInt))
    found = selection.decide(task, symbolic, device, against=None, bounds=shapes.bounds(sizes["m"]))
    node_of = dict(zip(map(id, fakes), sources, strict=True))
    node.target = dispatch.FUSED_OP
    node.args = (dispatch.make_spec(task, found.routes), [node_of[id(each)] for each in inputs])
    node.meta["eager_input_vals"] = ((node.args[0], inputs), {})
    if len(node.meta["val"]) == 1:
        node.target, node.meta["val"] = dispatch.FUSED_ONE_OP, node.meta["val"][0]
        for user in [each for each in node.users if each.target is operator.getitem]:
            user.replace_all_uses_with(node)
            node.graph.erase_node(user)


def embed(graph: Graph) -> None:
    if compat.V.aot_compilation:
        for node in graph.find_nodes(op="call_function", target=operators.MATRIX_GEMM):
            try:
                _embed(node)
            except CantImplementError as error:
                warn_package_needs_python("a ct.gemm", error)
