"""Recognises an RMSNorm or a LayerNorm from its result, however it is spelled."""

import operator
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Node

from cutlass_templates.inductor.graph import nodes, shapes
from cutlass_templates.inductor.graph.nodes import CONVERT
from cutlass_templates.inductor.graph.schemas import arguments

#: In a GEMM's meta while a pass shows it without its norm: what it must do in that norm's place.
LEFT_TO = "cutlass_templates_norm"
#: The input, the row's factor and a gain.
_MAX_FACTORS = 3


@dataclass(frozen=True)
class RowNorm:
    """`x * rsqrt(mean(x ** 2, -1) + eps) * (gain + offset) + shift`.

    In an RMSNorm, x is the input. In a LayerNorm, it is the input less its row's mean.
    """

    input: Node
    is_centred: bool
    #: Under `dynamic=True` a Python float is a tensor.
    eps: float | Node
    gain: Node | None = None
    offset: float = 0.0
    shift: Node | None = None
    #: Those from the input to the result, in the graph's order. The gain's own are not among them.
    nodes: tuple[Node, ...] = field(default=(), compare=False)

    @property
    def name(self) -> str:
        return "LayerNorm" if self.is_centred else "RMSNorm"


@dataclass(frozen=True)
class Deferred:
    """The gain is in A or in B. What is left is to scale each row of the product.

    With `mean = sums * scale`, that is
    `(product - mean * weight_sums) * rsqrt(squares * scale - mean ** 2 + eps) + shift`.
    """

    squares: Node
    scale: float
    eps: float
    sums: Node | None = None
    #: These two have a value for each of the GEMM's columns.
    weight_sums: Node | None = field(default=None, compare=False)
    shift: Node | None = field(default=None, compare=False)


def left_to(gemm: Node) -> Deferred | RowNorm | None:
    found: Deferred | RowNorm | None = gemm.meta.get(LEFT_TO)
    return found


def is_cast(node: Node) -> bool:
    ends = (node, *node.all_input_nodes)
    return node.target is CONVERT and all(nodes.value(each).dtype in nodes.FLOATS for each in ends)


def _uncast(node: Any) -> Any:
    while isinstance(node, Node) and is_cast(node):
        node = node.args[0]
    return node


def _unwidened(node: Any) -> Any:
    while isinstance(node, Node) and is_cast(node) and nodes.is_widening(node):
        node = node.args[0]
    return node


def _arguments(node: Any, name: str) -> tuple[Any, ...]:
    """Those of the operation of that name behind any casts. Empty for any other."""
    node = _uncast(node)
    is_it = isinstance(node, Node) and nodes.op_name(node) == name and not node.kwargs
    return tuple(node.args) if is_it else ()


def _number(value: Any) -> float | None:
    if isinstance(value, Node):
        return nodes.constant(value)
    return float(value) if isinstance(value, int | float) else None


def _with_number(node: Any, name: str) -> tuple[Any, float] | None:
    """The arguments of an operation on a tensor and a number, in that order."""
    args = _arguments(node, name)
    for order in (args, args[::-1]) if name in ("add", "mul") else (args,):
        if len(order) == 2 and (number := _number(order[1])) is not None:
            return order[0], number
    return None


def _reduced_last(node: Any, name: str) -> Any:
    match _arguments(node, name):
        case (Node() as terms, [dim], True) if dim in (-1, nodes.value(terms).dim() - 1):
            return terms
    return None


def _averaged(node: Any, width: int) -> Any:
    """The terms of a mean along the last dimension."""
    for name, count in (("div", width), ("mul", 1 / width)):
        if (scaled := _with_number(node, name)) and scaled[1] == count:
            return _reduced_last(scaled[0], "sum")
    return _reduced_last(node, "mean")


def _under_root(node: Any, is_divisor: bool) -> Any:
    """What `node` is the root of, if it divides, or else the inverse root."""
    if inverse := _arguments(node, "reciprocal"):
        return _under_root(inverse[0], not is_divisor)
    if (power := _with_number(node, "pow")) and power[1] == (0.5 if is_divisor else -0.5):
        return power[0]
    if (scaled := _with_number(node, "mul")) and scaled[1] == 1:  # as torch spells 1 / x
        return _under_root(scaled[0], is_divisor)
    return next(iter(_arguments(node, "sqrt" if is_divisor else "rsqrt")), None)


def _moment(node: Any, index: int) -> Any:
    """What it is the variance (0) or the mean (1) of, along the last dimension."""
    node = _uncast(node)
    if getattr(node, "target", None) is not operator.getitem or node.args[1] != index:
        return None
    if (both := node.args[0]).target is not nodes.aten.var_mean.correction:
        return None
    given, terms = arguments(both), both.args[0]
    is_last = given["dim"] in ([-1], [nodes.value(terms).dim() - 1])
    return terms if is_last and given["keepdim"] and given["correction"] == 0 else None


def _operand(node: Any, width: int) -> tuple[Any, bool]:
    """The tensor that it is, and whether each row's mean is taken off that."""
    if len(terms := _arguments(node, "sub")) == 2:
        averaged = _moment(terms[1], 1) or _averaged(terms[1], width)
        if averaged and _unwidened(averaged) is _unwidened(terms[0]):
            return _unwidened(averaged), True
    return _unwidened(node), False


def _mean_square(node: Any, width: int) -> tuple[Any, bool]:
    """The `_operand` whose squares it averages."""
    if terms := _moment(node, 0):
        return _unwidened(terms), True
    square = _averaged(node, width)
    if (power := _with_number(square, "pow")) and power[1] == 2:
        return _operand(power[0], width)
    factors = {_operand(each, width) for each in _arguments(square, "mul")}
    return factors.pop() if len(factors) == 1 else (None, False)


def _statistic(node: Any, is_divisor: bool, width: int) -> RowNorm | None:
    """The norm that has this factor for each row."""
    if not (radicand := _under_root(node, is_divisor)):
        return None
    terms = _arguments(radicand, "add") or (radicand, 0.0)
    for mean, eps in (terms, terms[::-1]):
        x, is_centred = _mean_square(mean, width)
        if not isinstance(x, Node):
            continue
        if (number := _number(eps)) is not None:
            return RowNorm(x, is_centred, number) if 0 <= number < 1 else None
        is_scalar = getattr(nodes.value(eps), "shape", None) == ()
        return RowNorm(x, is_centred, eps) if is_scalar else None
    return None


def _factorings(node: Any, most: int) -> list[list[tuple[Any, bool]]]:
    """Each way to read it as a product of so many factors at most, and whether each divides."""
    found = [[(node, False)]]
    if most > 1 and len(args := _arguments(node, "div")) == 2:
        found += [[*left, (args[1], True)] for left in _factorings(args[0], most - 1)]
    if most > 1 and len(args := _arguments(node, "mul")) == 2:
        for left in _factorings(args[0], most - 1):
            found += [[*left, *right] for right in _factorings(args[1], most - len(left))]
    return found


def _vector(node: Any, width: int) -> Node | None:
    if not isinstance(vector := _unwidened(node), Node) or (tensor := nodes.value(vector)) is None:
        return None
    return (
        vector
        if shapes.same_shape(tensor.shape, [width]) and tensor.dtype in nodes.FLOATS
        else None
    )


def _between(first: Node, last: Node) -> tuple[Node, ...]:
    """The nodes after `first` that lead from it to `last`."""
    behind = [last]
    for node in behind:
        behind += [x for x in node.all_input_nodes if first < x and x not in behind]
    return tuple(sorted(nodes.reached([first], set(behind).__contains__))[1:])


def _scaled(result: Any, width: int) -> RowNorm | None:
    """A norm with no shift."""
    for factors in _factorings(result, _MAX_FACTORS):
        for position, factor in enumerate(factors):
            rest = factors[:position] + factors[position + 1 :]
            if any(divides for _, divides in rest) or not (norm := _statistic(*factor, width)):
                continue
            gains = [x for x, _ in rest if _operand(x, width) != (norm.input, norm.is_centred)]
            if len(gains) != len(rest) - 1:
                continue
            if not gains:
                return norm
            vector, offset = _with_number(_unwidened(gains[0]), "add") or (gains[0], 0.0)
            if offset >= 0 and (gain := _vector(vector, width)):
                return replace(norm, gain=gain, offset=offset)
    return None


def find(result: Node) -> RowNorm | None:
    if not isinstance(width := nodes.value(result).shape[-1], int):
        return None
    norm, terms = _scaled(result, width), _arguments(result, "add")
    for scaled, added in (terms, terms[::-1]) if terms else ():
        if (shift := _vector(added, width)) and (found := _scaled(scaled, width)):
            norm = replace(found, shift=shift) if found.is_centred else None
    if not norm or not shapes.same_shape(*(nodes.value(x).shape for x in (norm.input, result))):
        return None
    return replace(norm, nodes=_between(norm.input, result))
