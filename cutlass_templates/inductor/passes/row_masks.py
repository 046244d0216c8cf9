"""Takes a mask that is broadcast over the keys out of attention, in Dynamo's graph.

torch's fused kernels refuse such a mask, as BERT builds one, so attention would be traced into two
fp32 products and a softmax. It keeps or hides whole rows, and a hidden row's result is 0. So it can
be applied to the result.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.fx.operator_schemas import normalize_function

from cutlass_templates import log
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor import report
from cutlass_templates.inductor.autotune import attention, subgraph_text
from cutlass_templates.inductor.autotune.subgraph import Subgraph
from cutlass_templates.inductor.fallback import falling_back, require_usable
from cutlass_templates.inductor.graph import rounding, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.report import Decision
from cutlass_templates.workload import recorder

_ATTENTION = aten.scaled_dot_product_attention.default
_DROPPED = "a mask of whole rows, which its fused kernels refuse"


def _value(node: Node) -> Any:
    return node.meta["example_value"]


def _arguments(node: Node) -> dict[str, Any]:
    found = normalize_function(_ATTENTION, node.args, node.kwargs, None, None, True)
    assert found, f"{node} does not fit its operator's schema"
    return found.kwargs


def _has_row_mask(node: Node) -> bool:
    """A method that works in place may have changed the mask's strides since the call."""
    if node.target is not F.scaled_dot_product_attention:
        return False
    if (mask := _arguments(node)["attn_mask"]) is None or not _value(mask).dim():
        return False
    is_changed = any(x.op == "call_method" and str(x.target).endswith("_") for x in mask.users)
    is_broadcast = shapes.equal(_value(mask).stride(-1), 0)
    return _value(mask).dtype == torch.bool and is_broadcast and not is_changed


def _check(node: Node) -> None:
    given, result = _arguments(node), _value(node)
    attention.require_replaceable(given["dropout_p"], result.dtype)
    types = {_value(given[x]).dtype for x in ("query", "key", "value")}
    if types != {result.dtype} or result.dtype not in rounding.NARROW:
        raise CantImplementError("its operands are not of one 16-bit type")
    modules = (getattr(x.target, "__module__", None) for x in node.graph.nodes)
    if torch.nn.attention.__name__ in modules:
        raise CantImplementError("the model chooses its kernel")
    values = [_value(x) for x in (node, *node.all_input_nodes)]
    if any(isinstance(x, torch.Tensor) and x.is_nested for x in values):
        raise CantImplementError("it has nested tensors")
    if not all(map(subgraph_text.is_known, values)):
        raise CantImplementError("a size depends on the data")
    if not shapes.is_contiguous(result):
        raise CantImplementError("a fused kernel takes its mask already")


def _subgraph(node: Node) -> Subgraph:
    writer = subgraph_text.Writer(_value(node).device)
    inputs = {x: writer.input(_value(x)) for x in node.all_input_nodes}
    given: Any = map_arg(_arguments(node), inputs.__getitem__)
    operands = [given[x] for x in ("query", "key", "value")]
    options = {x: given[x] for x in ("is_causal", "scale", "enable_gqa")}
    before = writer.op(_ATTENTION, [*operands, given["attn_mask"]], options)
    rows = writer.op(aten.slice.Tensor, (given["attn_mask"], -1, 0, 1), {})
    hidden = writer.op(aten.logical_not.default, (rows,), {})
    unmasked = writer.op(_ATTENTION, operands, options)
    after = writer.op(aten.masked_fill.Scalar, (unmasked, hidden, 0), {})
    return Subgraph(writer.finish([before], [after]))


def _apply(node: Node) -> None:
    """The result keeps its strides, on which later views depend."""
    graph, given, readers = node.graph, _arguments(node), list(node.users)
    mask = given.pop("attn_mask")
    with graph.inserting_before(node.next):
        rows = graph.call_function(torch.narrow, (mask, -1, 0, 1))
        kept = graph.call_method(
            "masked_fill", (node, graph.call_method("logical_not", (rows,)), 0)
        )
        result = graph.call_method("contiguous", (kept,))
    kept.meta, result.meta = dict(node.meta), dict(node.meta)
    for reader in readers:
        reader.replace_input_with(node, result)
    node.args, node.kwargs = (), given


def move_to_results(module: GraphModule) -> None:
    """Wherever attention is then as right, and faster. A recording takes that for granted."""
    known: dict[Subgraph, Decision] = {}
    found = list(filter(_has_row_mask, module.graph.nodes))
    for node in found:
        query, notes = _value(_arguments(node)["query"]), list[str]()
        title = f"{shapes.shape_text(query.shape)} attention"
        with falling_back(title, notes):
            _check(node)
            if recorder.targets():
                _apply(node)
                continue
            require_usable(query.device)
            if (subgraph := _subgraph(node)) not in known:
                compare = partial(attention.compare, subgraph, query.device, "a call with no mask")
                known[subgraph] = attention.decide(title, _DROPPED, compare)
        decision = Decision(gemm=title, notes=tuple(notes)) if notes else known[subgraph]
        log.logger().info("%s: %s", title, report.revise(None, [node], decision).summary)
        if decision.dropped:
            _apply(node)
    if found:
        module.recompile()
