"""Finds the stored bytes behind a computed weight, and what each of their 256 values becomes.

So an unpacking counts by what it computes, however it is spelled.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from cutlass_templates.compat import disable_current_modes
from cutlass_templates.inductor.graph import effects, nodes, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.spec.quantization import NUMBERS

BYTES = (torch.uint8, torch.int8, torch.float8_e4m3fn)
_MAX_NODES = 32
#: Not all of these are tagged as pointwise.
_SHIFTS = ("__lshift__", "__rshift__", "__and__", "__or__", "__xor__")
_KEEP_ORDER = (*nodes.RESHAPES, aten.unsqueeze.default, aten.clone.default)


@dataclass(frozen=True)
class Unpacked:
    stored: Node
    #: Whether its values come in the order of an n x k matrix, and not a k x n one.
    is_by_column: bool
    #: For each byte, the values that it becomes, which are neighbours.
    table: torch.Tensor


def keeps_order(node: Node) -> bool:
    return node.target in _KEEP_ORDER


def is_transpose(node: Node, n: int, is_by_column: bool) -> bool:
    """Of a matrix that has a row or a column for each of B's."""
    is_swap = node.target is aten.permute.default and node.args[1] in ([1, 0], (1, 0))
    return is_swap and shapes.equal(nodes.value(node).shape[not is_by_column], n)


def _all_bytes(dtype: torch.dtype) -> torch.Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype)[:, None]


class _Search:
    def __init__(self, n: int) -> None:
        self._n = n
        self._found: dict[tuple[Node, bool], Unpacked | None] = {}

    def of(self, node: Node, is_by_column: bool) -> Unpacked | None:
        if (key := (node, is_by_column)) not in self._found:
            self._found[key] = None
            if len(self._found) <= _MAX_NODES and nodes.value(node) is not None:
                self._found[key] = self._visit(node, is_by_column)
        return self._found[key]

    def _visit(self, node: Node, is_by_column: bool) -> Unpacked | None:
        result, sources = nodes.value(node), node.all_input_nodes
        if keeps_order(node):
            return self.of(sources[0], is_by_column)
        if is_transpose(node, self._n, is_by_column):
            return self.of(sources[0], not is_by_column)
        if nodes.without_views(node).op in ("placeholder", "get_attr"):
            is_bytes = result.dtype in BYTES
            return Unpacked(node, is_by_column, _all_bytes(result.dtype)) if is_bytes else None
        is_cat = node.target is aten.cat.default
        is_step = is_cat or nodes.is_elementwise(node) or nodes.op_name(node) in _SHIFTS
        if not is_step or effects.has_effect(node):
            return None
        varying = [each for each in sources if nodes.constant(each) is None]
        shape = (*result.shape[:-1], 1) if is_cat else result.shape
        parts = {each: found for each in varying if (found := self.of(each, is_by_column))}
        forms = {(x.stored, x.is_by_column, x.table.shape[1]) for x in parts.values()}
        if len(parts) < len(varying) or len(forms) != 1:
            return None
        if not all(shapes.same_shape(nodes.value(each).shape, shape) for each in parts):
            return None
        first = next(iter(parts.values()))
        if is_cat and not (is_by_column and first.table.shape[1] == 1 and varying == sources):
            return None

        def value(source: Node) -> torch.Tensor:
            if source in parts:
                return parts[source].table
            own = nodes.value(source)
            number = torch.tensor(nodes.constant(source), device="cpu").to(own.dtype)
            return number[(None,) * min(1, own.dim())]

        args: Any = map_arg(node.args, value)
        target: Any = node.target
        table = torch.cat(args[0], 1) if is_cat else target(*args, **map_arg(node.kwargs, value))
        return replace(first, table=table)


def find(node: Node, n: int, is_by_column: bool) -> Unpacked | None:
    """For a node that holds a value for each of B's, in that order."""
    try:
        with disable_current_modes():
            found = _Search(n).of(node, is_by_column)
    except (RuntimeError, NotImplementedError):  # the CPU lacks an operator for this type
        return None
    if found is None:
        return None
    count = math.prod(shapes.hints(nodes.value(found.stored).shape)) * found.table.shape[1]
    return found if shapes.equal(nodes.value(node).numel(), count) else None


@cache
def _known(dtype: torch.dtype) -> dict[tuple[str, str], torch.Tensor]:
    """By number type and order, the table of bytes of this type."""
    whole = {torch.int8: "int8", torch.float8_e4m3fn: "e4m3"}.get(dtype)
    tables = {(whole, ""): _all_bytes(dtype).double()} if whole else {}
    for name, number in NUMBERS.items():
        if values := number.nibbles:
            pairs = [(values[byte % 16], values[byte // 16]) for byte in range(256)]
            tables[name, ""] = torch.tensor(pairs, dtype=torch.float64, device="cpu")
            tables[name, "swapped"] = tables[name, ""].flip(1)
    return tables


def number_of(found: Unpacked) -> tuple[str, str] | None:
    """The number type and the order of the codes, as a `Quantization` names them."""
    with disable_current_modes():
        table = found.table.double()
        for names, known in _known(nodes.value(found.stored).dtype).items():
            if known.shape == table.shape and known.allclose(table, 0, 0, equal_nan=True):
                return names
    return None
