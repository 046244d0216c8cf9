"""Reads a tensor that a graph builds from `arange` and constants as a formula in its indices.

A formula is a number, or an affine expression of integers: indices and symbolic sizes. It holds at
every point of a region, and for all sizes that the graph's guards allow. So a comparison has a
formula only if it comes out the same in the whole region. None stands for anything else.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from cutlass_templates.compat import disable_current_modes
from cutlass_templates.inductor.graph import effects, nodes, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.graph.schemas import arguments

#: A Python number, a sympy expression, or None.
Formula = Any
Index = tuple[Formula, ...]
#: An index, with its least and its greatest value. These may hold the indices of later ranges.
Range = tuple[sympy.Symbol, Formula, Formula]

_MAX_DEPTH = 64
#: Constants below this, times sizes and indices, cannot wrap around in int64.
_MAX_CONSTANT = 2**31
_ARITHMETIC = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")}
#: The signs of `left - right` at which each is true.
_COMPARISONS = {"lt": {-1}, "le": {-1, 0}, "eq": {0}, "ne": {-1, 1}, "ge": {0, 1}, "gt": {1}}
#: One boolean operand of this value decides the result.
_DECISIVE = {"bitwise_and": False, "logical_and": False, "bitwise_or": True, "logical_or": True}


def _is_number(formula: Formula) -> bool:
    return isinstance(formula, int | float)


def _are_integers(*formulas: Formula) -> bool:
    return all(isinstance(each, int | sympy.Expr) for each in formulas)


def scalar(given: Any) -> Formula:
    """For a size, or an argument that is no tensor."""
    found = given.meta.get("val") if isinstance(given, Node) else given
    if isinstance(found, torch.SymInt):
        return int(expression) if (expression := found.node.expr).is_Integer else expression
    return found if _is_number(found) else None


def _sizes(node: Node) -> Index:
    return tuple(map(scalar, nodes.value(node).shape))


def box(sizes: Sequence[Any]) -> list[Range]:
    return [(sympy.Dummy(integer=True), 0, scalar(size) - 1) for size in sizes]


def _tensor(number: Formula, like: torch.Tensor) -> torch.Tensor:
    wide = torch.float64 if isinstance(number, float) else torch.int64
    return torch.full([1] * like.dim(), number, dtype=wide, device="cpu").to(like.dtype)


class Region:
    """The points that lie within each of its `bounds`.

    A formula that it gives is right at those of them where the tensor has that index.
    """

    def __init__(self, bounds: Sequence[Sequence[Range]], shape_env: Any, depth: int = 0) -> None:
        self._bounds, self._shape_env, self._depth = bounds, shape_env, depth
        self._known: dict[tuple[Node, Index], Formula] = {}

    def read(self, node: Node, index: Index) -> Formula:
        """The node's value at an index, to which it is broadcast."""
        if (tensor := nodes.value(node)) is None:
            return scalar(node)
        own = zip(index[len(index) - tensor.dim() :], _sizes(node), strict=True)
        key = (node, tuple(0 if size == 1 else at for at, size in own))
        if key not in self._known and self._depth < _MAX_DEPTH and not tensor.is_complex():
            self._depth += 1
            with disable_current_modes():
                self._known[key] = self._stored(self._rule(node)(*key), tensor)
            self._depth -= 1
        return self._known.get(key)

    def _is_nonnegative(self, formula: Formula) -> bool:
        return any(self._is_nonnegative_in(ranges, formula) for ranges in self._bounds)

    def _is_nonnegative_in(self, ranges: Sequence[Range], formula: Formula) -> bool:
        least = sympy.sympify(formula)
        for index, first, last in ranges:
            at_zero = least.xreplace({index: sympy.S.Zero})
            if not (slope := least.xreplace({index: sympy.S.One}) - at_zero).is_Integer:
                return False
            least = at_zero + slope * (first if slope > 0 else last)
        return bool((least if least.is_Integer else self._shape_env.bound_sympy(least).lower) >= 0)

    def _is_within(self, formula: Formula, first: Formula, last: Formula) -> bool:
        return self._is_nonnegative(formula - first) and self._is_nonnegative(last - formula)

    def _stored(self, formula: Formula, like: torch.Tensor) -> Formula:
        """What is left of it in the tensor's type."""
        if formula is None:
            return None
        if _is_number(formula) or formula.is_Integer:
            return _tensor(formula if _is_number(formula) else int(formula), like).item()
        if any(abs(each) >= _MAX_CONSTANT for each in formula.atoms(sympy.Integer)):
            return None
        fits = like.dtype == torch.int32 and self._is_within(formula, -(2**31), 2**31 - 1)
        return formula if fits or like.dtype == torch.int64 else None

    def _rule(self, node: Node) -> Callable[[Node, Index], Formula]:
        if nodes.is_reshape(node) or nodes.op_name(node) in ("unsqueeze", "squeeze"):
            return self._reshape
        rules: dict[Any, Callable[[Node, Index], Formula]] = {
            torch.ops.prims.iota.default: self._iota,
            aten.full.default: lambda *_: scalar(node.args[1]),
            aten.scalar_tensor.default: lambda *_: scalar(node.args[0]),
            **dict.fromkeys((aten.alias.default, aten.clone.default), self._copy),
            **dict.fromkeys((aten.expand.default, nodes.CONVERT), self._copy),
            aten.permute.default: self._permute,
            aten.slice.Tensor: self._slice,
            aten.constant_pad_nd.default: self._pad,
            aten.cat.default: self._cat,
            aten.cumsum.default: self._cumsum,
            aten.index.Tensor: self._index,
        }
        is_pointwise = nodes.op_name(node) and nodes.is_elementwise(node)
        is_pure = is_pointwise and not effects.has_effect(node)
        return rules.get(node.target, self._pointwise if is_pure else lambda *_: None)

    def _uniform(self, node: Node) -> Formula:
        """The number that fills all of the tensor, also outside the region."""
        ranges = box(nodes.value(node).shape)
        whole = Region([ranges], self._shape_env, self._depth)
        found = whole.read(node, tuple(index for index, _, _ in ranges))
        return found if _is_number(found) else None

    def _iota(self, node: Node, index: Index) -> Formula:
        start, step = scalar(node.kwargs["start"]), scalar(node.kwargs["step"])
        return start + step * index[0] if _are_integers(start) and isinstance(step, int) else None

    def _copy(self, node: Node, index: Index) -> Formula:
        return self.read(node.all_input_nodes[0], index)

    def _reshape(self, node: Node, index: Index) -> Formula:
        source = node.all_input_nodes[0]
        before, after = (
            [n for n in nodes.value(x).shape if scalar(n) != 1] for x in (source, node)
        )
        if not shapes.same_shape(before, after):
            return self._uniform(source)
        kept = (at for at, size in zip(index, _sizes(node), strict=True) if size != 1)
        return self.read(source, tuple(0 if size == 1 else next(kept) for size in _sizes(source)))

    def _permute(self, node: Node, index: Index) -> Formula:
        order = [dim % len(index) for dim in arguments(node)["dims"]]
        return self._copy(node, tuple(index[order.index(dim)] for dim in range(len(index))))

    def _slice(self, node: Node, index: Index) -> Formula:
        given = arguments(node)
        dim, start, step = given["dim"] % len(index), scalar(given["start"] or 0), given["step"]
        if start is None or not isinstance(step, int):
            return None
        if self._is_nonnegative(-1 - start):
            start += _sizes(node.all_input_nodes[0])[dim]
        elif not self._is_nonnegative(start):
            return None
        moved = (*index[:dim], start + step * index[dim], *index[dim + 1 :])
        return self._copy(node, moved) if self._is_nonnegative(start) else None

    def _pad(self, node: Node, index: Index) -> Formula:
        """Padding at the ends, of which nothing is read."""
        places = zip(index, _sizes(node.all_input_nodes[0]), _sizes(node), strict=True)
        is_inside = all(old == new or self._is_within(at, 0, old - 1) for at, old, new in places)
        is_shifted = any(scalar(each) != 0 for each in arguments(node)["pad"][::2])
        return self._copy(node, index) if is_inside and not is_shifted else None

    def _cat(self, node: Node, index: Index) -> Formula:
        """The last piece's formula, if the others continue it, as what `diff` prepends does."""
        given = arguments(node)
        dim, start, pieces = given["dim"] % len(index), 0, []
        for piece in given["tensors"]:
            if nodes.value(piece).dim() != len(index):
                return None
            at, size = index[dim] - start, _sizes(piece)[dim]
            pieces.append((self.read(piece, (*index[:dim], at, *index[dim + 1 :])), at, size))
            start += size
        last = pieces[-1][0]

        def continues(found: Formula, at: Formula, size: Formula) -> bool:
            is_one_index = size == 1 and _are_integers(found, last) and not _is_number(at)
            return found == last or (is_one_index and sympy.cancel((found - last) / at).is_Integer)

        return last if all(continues(*each) for each in pieces) else None

    def _cumsum(self, node: Node, index: Index) -> Formula:
        step = self._uniform(node.all_input_nodes[0])
        if not isinstance(step, int) or not index:
            return None
        return int(step) * (index[arguments(node)["dim"]] + 1)

    def _index(self, node: Node, index: Index) -> Formula:
        source, lists = node.all_input_nodes[0], arguments(node)["indices"]
        is_integer = all(x is not None and nodes.value(x).dtype == torch.int64 for x in lists)
        if not is_integer or len(lists) != nodes.value(source).dim():
            return None
        places = tuple(self.read(each, index) for each in lists)
        is_plain = _are_integers(*places) and all(map(self._is_nonnegative, places))
        return self.read(source, places) if is_plain else None

    def _pointwise(self, node: Node, index: Index) -> Formula:
        found = {each: self.read(each, index) for each in node.all_input_nodes}
        if found and all(map(_is_number, found.values())):
            return self._evaluated(node, found)
        name = nodes.op_name(node)
        operands = [found[x] if isinstance(x, Node) else scalar(x) for x in node.args]
        if name == "where" and _is_number(operands[0]):
            return operands[1] if operands[0] else operands[2]
        if name in _DECISIVE and any(each is _DECISIVE[name] for each in operands):
            return _DECISIVE[name] if nodes.value(node).dtype == torch.bool else None
        types = {x.dtype for x in map(nodes.value, found) if x is not None}
        if node.kwargs or not _are_integers(*operands) or not types <= {torch.int32, torch.int64}:
            return None
        if any(_is_number(each) and abs(each) >= _MAX_CONSTANT for each in operands):
            return None
        operands = [int(each) if _is_number(each) else each for each in operands]
        if name in _COMPARISONS:
            return self._compared(operands[0] - operands[1], _COMPARISONS[name])
        is_affine = len(operands) <= 2 and (name != "mul" or any(map(_is_number, operands)))
        return _ARITHMETIC[name](*operands) if name in _ARITHMETIC and is_affine else None

    def _compared(self, difference: Formula, true_signs: set[int]) -> bool | None:
        is_ruled_out = {
            -1: self._is_nonnegative(difference),
            0: self._is_nonnegative(difference - 1) or self._is_nonnegative(-1 - difference),
            1: self._is_nonnegative(-difference),
        }
        results = {sign in true_signs for sign, is_out in is_ruled_out.items() if not is_out}
        return results.pop() if len(results) == 1 else None

    @staticmethod
    def _evaluated(node: Node, numbers: dict[Node, Formula]) -> Formula:
        """By the operator itself, so with eager's promotions and roundings."""

        def operand(each: Node) -> Any:
            like = nodes.value(each)
            return numbers[each] if like is None else _tensor(numbers[each], like)

        target: Any = node.target
        args, kwargs = map_arg((node.args, node.kwargs), operand)
        try:
            return target(*args, **kwargs).item()
        except RuntimeError:  # the CPU lacks the operator for this type, or it divides by zero
            return None
