"""The rules on where a value is rounded to 16 bits.

Inductor rounds what it stores, and computes the pointwise work between two stores in fp32. We round
where it would. Our kernel's outputs and inputs add roundings of their own, as eager would make
them. That is harmless unless the value is computed a second time, in backward or in another pass
over it, and then meets a maximum or a log-sum that was taken from the first.
"""

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial

import torch
from torch.fx import Graph, Node

from cutlass_templates import compat
from cutlass_templates.compat import config
from cutlass_templates.inductor.graph import nodes

NARROW = (torch.bfloat16, torch.float16)
#: In a node's meta, it makes Inductor round that node's 16-bit inputs and result.
BARRIER = "low_precision_pointwise_barrier"
#: There too, it makes Inductor store the value where it is computed.
STORE_AT_ONCE = "inductor_realize_to_strides"
#: Marks a residual sum, or a product of one row, that the baseline has only in fp32.
NEVER_ROUNDED = "cutlass_templates_is_never_rounded"
#: Marks the cast that stands for a residual sum which one of our calls has stored in fp32.
ELIDED = "cutlass_templates_is_elided"
_skips = ContextVar("skips_roundings", default=True)
_MAGNIFIED = "cutlass_templates_is_magnified"
_BITCAST = nodes.aten.view.dtype
_MAGNIFIERS = (
    *("exp", "exp2", "expm1", "amax", "amin", "max", "min", "argmax", "argmin"),
    *("prepare_softmax_online", "logcumsumexp"),
)
_LIBRARY_CALLS = re.compile(r"attention|convolution|sort|topk|mm(_v2)?$")


def _loads_from_memory(reader: Node) -> bool:
    """Whether it surely does. Inductor may inline a pointwise input into any other reader."""
    if reader.op == "output" or isinstance(reader.target, compat.HigherOrderOperator):
        return True
    name = nodes.op_name(reader)
    is_custom = isinstance(reader.target, compat.OpOverload) and not name
    return is_custom or bool(_LIBRARY_CALLS.search(name))


def is_stored(node: Node) -> bool:
    """Whether the baseline writes the node's values to memory."""
    return any(_loads_from_memory(x) or (nodes.is_view(x) and is_stored(x)) for x in node.users)


@contextlib.contextmanager
def none_skipped() -> Iterator[None]:
    """Meanwhile the passes ignore NEVER_ROUNDED and ELIDED, and so propose 16-bit forms."""
    token = _skips.set(False)
    try:
        yield
    finally:
        _skips.reset(token)


def may_skip(node: Node) -> bool:
    return NEVER_ROUNDED in node.meta and _skips.get()


def unrounded(node: Node) -> Node | None:
    """The fp32 tensor that the node is an elided cast of, perhaps in another shape."""
    cast = nodes.without_reshapes(node)
    return cast.all_input_nodes[0] if ELIDED in cast.meta and _skips.get() else None


def keep_stores(delayed: Node, call: Node) -> None:
    """For a node whose work is put off until `call`.

    Inductor stores a pointwise value when a library call first reads it. The readers after that one
    load it, and those before compute it again, from inputs that may be rounded otherwise.
    """
    if not _loads_from_memory(delayed):
        return
    for operand in delayed.all_input_nodes:
        if (base := nodes.without_views(operand)).op != "call_function":
            continue
        views = nodes.reached([base], nodes.is_view)
        readers = {x for view in views for x in view.users if not _loads_from_memory(x)} - {*views}
        first = base if base is operand else delayed  # with no view between, it is stored at once
        if any(first < x < call for x in readers):
            base.meta[STORE_AT_ONCE] = True


def store_once(operand: Node) -> None:
    """For A or B of one of our calls, such as a weight that autocast casts and backward reads too.

    Inductor stores what its own GEMMs read. Our call would get a copy, beside the other readers'.
    """
    base, is_shared = operand, len(operand.users) > 1
    while nodes.is_reshape(base) or base.target is nodes.aten.permute.default:
        base = base.all_input_nodes[0]
        is_shared = is_shared or len(base.users) > 1
    if is_shared and (nodes.is_elementwise(base) or nodes.op_name(base) == "cat"):
        operand.meta[STORE_AT_ONCE] = True


def _magnifies(reader: Node) -> bool:
    """`1 + exp(x)`, as in SiLU and softplus, is no more sensitive than x itself."""
    if (name := nodes.op_name(reader)) != "exp":
        return name in _MAGNIFIERS
    return not all(
        nodes.op_name(x) == "log1p" or (nodes.op_name(x) == "add" and 1 in x.args)
        for x in reader.users
    )


def _passes_on(reader: Node) -> bool:
    """The maximum of absolute values is only a scale, as in dynamic quantisation."""
    is_end = nodes.is_reduction(reader) or nodes.op_name(reader) == "abs"
    return not is_end and not _loads_from_memory(reader)


def is_magnified(node: Node) -> bool:
    """Whether the value reaches an exponential or a maximum inside one of Inductor's kernels.

    A logit near 20 moves by up to 0.06 when it is rounded to bf16, and its probability by 6%.
    """
    waiting = [node]
    while waiting:  # each node keeps its answer, so all the questions on a graph take linear time
        readers = waiting[-1].users
        onward = list(filter(_passes_on, readers))
        if unknown := [x for x in onward if _MAGNIFIED not in x.meta]:
            waiting += unknown
        else:
            is_near = any(map(_magnifies, readers))
            waiting.pop().meta[_MAGNIFIED] = is_near or any(x.meta[_MAGNIFIED] for x in onward)
    return bool(node.meta[_MAGNIFIED])


def keep_in_templates(graph: Graph) -> None:
    """Makes Triton's GEMMs round their products too, as cuBLAS and our kernels do.

    Inductor hands a template's fp32 sums straight to the epilogue that it fuses. A product that we
    compute in forward and Triton computes again in backward would then differ.
    """
    if "TRITON" not in config.max_autotune_gemm_backends.upper():
        return
    for gemm in nodes.gemms_in(graph):
        if (result := nodes.value(gemm)).dtype not in NARROW or not result.is_cuda:
            continue
        for view in nodes.reached([gemm], lambda x: nodes.is_view(x) and x.target is not _BITCAST):
            for reader in list(filter(nodes.is_elementwise, view.users)):
                if reader.target is nodes.CONVERT and reader.args[1] == torch.float32:
                    reader.meta[BARRIER] = True
                    continue
                add = partial(nodes.add_node, graph, reader, nodes.CONVERT)
                with graph.inserting_before(reader):
                    (wide := add(view, torch.float32)).meta[BARRIER] = True
                    reader.replace_input_with(view, add(wide, result.dtype))
