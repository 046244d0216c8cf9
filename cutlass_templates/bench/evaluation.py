"""An epilogue in torch: its values, and the range in which rounding may leave them."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import torch

from cutlass_templates.spec.epilogue.analysis import CHEAP_CORE_ERROR
from cutlass_templates.spec.epilogue.ir import COLUMNS, HEAD_SUM, SWAP, Epilogue, Node, to_fp32
from cutlass_templates.spec.epilogue.ops import OPS, REDUCTIONS

_T = TypeVar("_T")
FP32_ROUNDING = 2.0**-24
#: Among the leaves, the number of each column. No input can have this name.
_COLUMN = "[n]"


def _walk(epilogue: Epilogue, visit: Callable[[int, Node, list[_T]], _T]) -> list[_T]:
    """Gives the outputs' values. Each other value is dropped after its last reader."""
    values: dict[int, _T] = {}
    readers = list(epilogue.uses)
    for index, node in enumerate(epilogue.nodes):
        values[index] = visit(index, node, [values[arg] for arg in node.args])
        for arg in node.args:
            readers[arg] -= 1
            if not readers[arg]:
                del values[arg]
    return [values[index] for index in epilogue.outputs]


def _leaf(epilogue: Epilogue, node: Node, leaves: Mapping[str, Any], dtype: torch.dtype) -> Any:
    if node.op == COLUMNS:
        period, limit = node.numbers
        return leaves[_COLUMN] % period < limit
    leaf = node.text if node.op == "const" else leaves[node.text]
    if isinstance(leaf, torch.Tensor):
        return leaf.to(dtype)
    number = float(leaf) if epilogue.is_wide else to_fp32(float(leaf))
    return torch.full((), number, dtype=dtype, device=leaves[epilogue.products[0]].device)


def _across_head(node: Node, x: torch.Tensor, width: int) -> torch.Tensor:
    head = node.numbers[-1]
    heads = torch.unflatten(x.expand(*x.shape[:-1], width), -1, (-1, head))
    if node.op == HEAD_SUM:
        return heads.sum(-1, keepdim=True).expand(heads.shape).flatten(-2)
    distance, own = node.numbers[0], torch.arange(head, device=x.device)
    other = torch.where(own // distance % 2 == 0, own + distance, own - distance)
    return heads[..., torch.where(other < head, other, own)].flatten(-2)


def _apply(node: Node, args: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    result: torch.Tensor = OPS[node.op].apply(*args)
    return result.to(dtype) if node.op == "fp32" else result


def spread(
    epilogue: Epilogue, leaves: Mapping[str, Any], first_row: int = 0, first_column: int = 0
) -> dict[str, Any]:
    """The leaves, with those by runs and by heads repeated for the products' rows and columns.

    The products are a part of the whole problem's, which starts at that row and column.
    """
    result, product = dict(leaves), leaves[epilogue.products[0]]
    if epilogue.has_heads:
        result[_COLUMN] = torch.arange(product.shape[-1], device=product.device) + first_column
    for each in epilogue.inputs:
        if (run := each.domain.run) > 1:
            rows = torch.arange(first_row, first_row + product.shape[-2], device=product.device)
            result[each.name] = torch.atleast_2d(leaves[each.name])[..., rows // run, :]
        elif head := each.domain.head:
            result[each.name] = leaves[each.name].tile(product.shape[-1] // head)
    return result


def evaluate(
    epilogue: Epilogue, leaves: Mapping[str, Any], dtype: torch.dtype, first_column: int = 0
) -> list[torch.Tensor]:
    """The epilogue in torch, computed in `dtype`. `leaves` holds the products and the inputs."""
    leaves = spread(epilogue, leaves, first_column=first_column)

    def visit(_: int, node: Node, args: list[torch.Tensor]) -> Any:
        if node.op in REDUCTIONS:
            return getattr(args[0], node.op)(-1 if node.text == "n" else -2)
        if node.op in (HEAD_SUM, SWAP):
            return _across_head(node, args[0], len(leaves[_COLUMN]))
        return _apply(node, args, dtype) if args else _leaf(epilogue, node, leaves, dtype)

    return _walk(epilogue, visit)


class Interval(NamedTuple):
    """The value in fp64, and the least and the greatest that a kernel may hold in its place.

    The ends are NaN where it must be NaN. They are -inf and inf where rounding decides
    whether it is a number at all, as for the logarithm of a difference that cancels.
    """

    exact: torch.Tensor
    low: torch.Tensor
    high: torch.Tensor

    @property
    def ends(self) -> tuple[torch.Tensor, ...]:
        return (self.low,) if self.low is self.high else (self.low, self.high)

    @property
    def is_unbounded(self) -> torch.Tensor:
        return (self.low == -math.inf) & (self.high == math.inf)


def _hull(node: Node, args: Sequence[Interval]) -> Interval:
    """Intervals are short, so an operation's extremes lie at their ends or at the exact value."""
    exact = _apply(node, [x.exact for x in args], torch.float64)
    low = high = exact
    is_number = ~exact.isnan()
    for corner in itertools.product(*(x.ends for x in args)):
        found = _apply(node, corner, torch.float64)
        low, high = torch.minimum(low, found), torch.maximum(high, found)
        is_number = is_number | ~found.isnan()
    inherited = [x.is_unbounded for x in args if len(x.ends) > 1 and x.low.is_floating_point()]
    if node.is_bool:
        unknown = reduce(torch.logical_or, inherited, torch.zeros_like(exact))
        return Interval(exact, low & ~unknown, high | unknown)
    unknown = low.isnan() & is_number
    if node.op != "where":  # there, the corners already show the branch that is taken
        unknown = reduce(torch.logical_or, inherited, unknown)
    if node.op in ("div", "div_rn"):
        unknown = unknown | (args[1].low < args[1].high) & (args[1].low * args[1].high <= 0)
    return Interval(exact, low.masked_fill(unknown, -math.inf), high.masked_fill(unknown, math.inf))


def _with_error(value: Interval, relative: float, absolute: float = 0.0) -> Interval:
    low = value.low * (1 - relative * value.low.sign()) - absolute
    return Interval(value.exact, low, value.high * (1 + relative * value.high.sign()) + absolute)


def _bound_across_head(node: Node, x: Interval, width: int) -> Interval:
    """A thread adds a quarter of a head's terms, and then the four threads of a row meet."""
    exact, low, high = (_across_head(node, each, width) for each in x)
    if node.op == SWAP:
        return Interval(exact, low, high)
    magnitude = _across_head(node, torch.maximum(x.low.abs(), x.high.abs()).nan_to_num(0, 0), width)
    margin = magnitude * ((node.numbers[0] / 4 + 2) * FP32_ROUNDING)
    unknown = (_across_head(node, x.is_unbounded, width) > 0) | (low.isnan() != high.isnan())
    unknown |= magnitude.float().isinf()
    low, high = low - margin, high + margin
    return Interval(exact, low.masked_fill(unknown, -math.inf), high.masked_fill(unknown, math.inf))


def bound(
    epilogue: Epilogue,
    leaves: Mapping[str, Any],
    slack: float,
    cheap_cores: Collection[int],
    is_fp32: bool,
    sum_error: float = 0.0,
) -> list[Interval]:
    """Interval arithmetic, from products that may be out by `slack` of their size and `sum_error`.

    `leaves` are as `spread` gives them. For a reduction, the interval is that of each term.
    """

    def visit(index: int, node: Node, args: list[Interval]) -> Interval:
        if node.op in REDUCTIONS:
            return args[0]
        if node.op in (HEAD_SUM, SWAP):
            return _bound_across_head(node, args[0], len(leaves[_COLUMN]))
        if not args:
            exact = _leaf(epilogue, node, leaves, torch.float64)
            point = Interval(exact, exact, exact)
            return _with_error(point, slack, sum_error) if node.op == "product" and slack else point
        result = _hull(node, args)
        if not (error := OPS[node.op].error):
            return result
        absolute = CHEAP_CORE_ERROR if index in cheap_cores else 0.0
        exact, low, high = _with_error(result, slack * error, absolute)
        if is_fp32:  # it overflows and underflows sooner
            low, high = torch.minimum(low, low.float()), torch.maximum(high, high.float())
        return Interval(exact, low, high)

    return _walk(epilogue, visit)
