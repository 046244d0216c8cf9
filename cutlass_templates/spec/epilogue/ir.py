"""The typed graph that every epilogue lowers to, be it text, a Python function or an FX region.

A value is a float or a bool. Floats are computed in fp32, or in fp64 if the operands are.
Each value has a domain. Pointwise operations join those of their arguments, and a reduction
turns one value for each element into one for each row or column.
"""

import math
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.spec.epilogue.domains import ELEMENT, REDUCED, WHOLE, Domain
from cutlass_templates.spec.epilogue.ops import OPS, REDUCTIONS, SELECTIONS

#: An input's index, as `Domain.parse` reads it.
Kind = str

MAX_NODES = 128
PLAIN = ("acc",)
GATED = ("gate", "up")


@dataclass(frozen=True)
class Node:
    #: A key of OPS or of REDUCTIONS, or a leaf: "product", "input" or "const".
    op: str
    #: The positions of earlier nodes.
    args: tuple[int, ...] = ()
    #: A leaf's name, or the axis that a reduction runs along. A constant is kept as its text, so
    #: that NaN equals itself and -0.0 is not 0.0.
    text: str = ""

    @property
    def is_bool(self) -> bool:
        return self.op in OPS and OPS[self.op].result == "b"


@dataclass(frozen=True)
class Input:
    name: str
    kind: Kind

    @property
    def domain(self) -> Domain:
        if (domain := Domain.parse(self.kind)) is None:
            raise InvalidInputError(
                f"`{self.name}` must be indexed by [n], [m], [m,n], or by runs of rows "
                "as in [m // 256] and [m // 256, n]"
            )
        return domain

    def __str__(self) -> str:
        return f"{self.name}[{self.kind}]" if self.kind else self.name


class Reduction(NamedTuple):
    #: Its place among the outputs.
    output: int
    name: str
    axis: str


@dataclass(frozen=True)
class Epilogue:
    """Nodes stand after their arguments, and inputs in the order of their first use.

    No node reads a reduction, whose value is known only after the last tile.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    inputs: tuple[Input, ...]
    products: tuple[str, ...]
    #: Whether it computes in fp64. Then its constants keep all their digits, and
    #: its `fp32` rounds a float. Pickled requests hold this name.
    is_wide: bool = False

    @property
    def is_identity(self) -> bool:
        return len(self.nodes) == 1 and self.outputs == (0,) and self.products == PLAIN

    @property
    def reductions(self) -> tuple[Reduction, ...]:
        results = enumerate(self.nodes[index] for index in self.outputs)
        return tuple(Reduction(i, x.op, x.text) for i, x in results if x.op in REDUCTIONS)

    def stored_domain(self, output: int) -> Domain:
        """Any result but a reduction is broadcast to m x n."""
        node = self.nodes[self.outputs[output]]
        return REDUCED[node.text] if node.op in REDUCTIONS else ELEMENT

    def constant(self, index: int) -> float | None:
        return float(self.nodes[index].text) if self.nodes[index].op == "const" else None

    @cached_property
    def uses(self) -> tuple[int, ...]:
        """How often each node is read, by other nodes and as an output."""
        counts = [0] * len(self.nodes)
        for index in (*self.outputs, *(arg for node in self.nodes for arg in node.args)):
            counts[index] += 1
        return tuple(counts)


def to_fp32(value: float) -> float:
    try:
        return float(struct.unpack("f", struct.pack("f", value))[0])
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def constant_text(value: float) -> str:
    """The fewest digits that name this value once it is rounded to fp32."""
    return _shortest_text(float(value).hex())  # as a key, -0.0 would pass for 0.0


@lru_cache(maxsize=1024)
def _shortest_text(value_hex: str) -> str:
    exact = to_fp32(float.fromhex(value_hex))
    candidates = (float(f"{exact:.{digits}g}") for digits in range(1, 10))
    return repr(next((short for short in candidates if to_fp32(short) == exact), exact))


@dataclass(frozen=True)
class Value:
    """A node of a graph that is being built."""

    index: int


Operand = Value | float


class Builder:
    """Builds a graph. Equal nodes are shared, and types are converted as torch would."""

    def __init__(self, is_fp64: bool = False, rounds_division: bool = False) -> None:
        self.is_fp64 = is_fp64
        self._rounds_division = rounds_division
        self._nodes: list[Node] = []
        self._positions: dict[Node, int] = {}
        self._domains: list[Domain] = []
        self._kinds: dict[str, Kind] = {}

    def product(self, name: str) -> Value:
        return self._add(Node("product", text=name), ELEMENT)

    def input(self, name: str, kind: Kind) -> Value:
        kind = str(domain := Input(name, kind).domain)
        if (known := self._kinds.setdefault(name, kind)) != kind:
            raise InvalidInputError(
                f"the epilogue uses both {Input(name, known)} and {Input(name, kind)}"
            )
        return self._add(Node("input", text=name), domain)

    def reduce(self, name: str, operand: Operand, axis: str) -> Value:
        value = self.to_float(operand)
        self._require_pointwise(value.index)
        if self._domains[value.index] != ELEMENT:
            raise InvalidInputError(f"{name}() needs a value that varies with both m and n")
        return self._add(Node(name, (value.index,), axis), REDUCED[axis])

    def op(self, name: str, *args: Operand) -> Value:
        if name == "fp32" and len(args) == 1 and not self.is_bool(args[0]):
            value = self.value(args[0])
            return self._add(Node(name, (value.index,))) if self.is_fp64 else value
        if name == "div" and self._rounds_division:
            if isinstance(divisor := args[1], Value) or not 2.0**-126 < abs(divisor) < 2.0**126:
                return self.op("div_rn", *args)
            return self.op("mul", args[0], 1 / divisor)  # as eager divides by a number on a GPU
        if len(args) != len(wanted := OPS[name].arguments):
            raise InvalidInputError(f"{name}() takes {len(wanted)} argument(s), not {len(args)}")
        converted = (self._convert(arg, letter) for arg, letter in zip(args, wanted, strict=True))
        return self._add(Node(name, tuple(value.index for value in converted)))

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        text = repr(float(operand)) if self.is_fp64 else constant_text(operand)
        return self._add(Node("const", text=text))

    def to_float(self, operand: Operand) -> Value:
        return self._convert(operand, "f")

    def is_bool(self, operand: Operand) -> bool:
        return isinstance(operand, Value) and self._nodes[operand.index].is_bool

    def to_bool(self, operand: Operand) -> Value:
        return self._convert(operand, "b")

    def without_rounding(self, operand: Operand, dtype: str) -> Value:
        """The value less the roundings to `dtype` that storing it as that type repeats."""
        seen: dict[int, Value] = {}

        def strip(index: int) -> Value:
            if index not in seen:
                node = self._nodes[index]
                if node.op == dtype != "fp32":
                    seen[index] = strip(node.args[0])
                elif node.op in SELECTIONS:
                    seen[index] = self.op(node.op, *map(strip, node.args))
                else:
                    seen[index] = Value(index)
            return seen[index]

        return strip(self.value(operand).index)

    def fits(self, operand: Operand, dtype: str, inputs: Collection[str]) -> bool:
        """Whether a 16-bit type surely holds the value. These `inputs` are of that type."""
        waiting = [self.value(operand).index]
        for index in waiting:
            node = self._nodes[index]
            is_flag = node.is_bool or (node.op == "fp32" and not self.is_fp64)
            if node.op in SELECTIONS:
                waiting += [arg for arg in node.args if arg not in waiting]
            elif node.op == "const":
                if abs(float(node.text)) not in (0, 1, math.inf):
                    return False
            elif not (is_flag or node.op == dtype or node.text in inputs):
                return False
        return True

    def finish(self, outputs: Sequence[Operand]) -> Epilogue:
        """Drops what no output needs, and orders the rest so that equal graphs compare equal."""
        nodes: list[Node] = []
        moved: dict[int, int] = {}

        def visit(index: int) -> int:
            if index not in moved:
                node = self._nodes[index]
                nodes.append(Node(node.op, tuple(map(visit, node.args)), node.text))
                moved[index] = len(nodes) - 1
            return moved[index]

        results = tuple(visit(self.value(output).index) for output in outputs)
        used = {node.text for node in nodes if node.op == "product"}
        if used not in (set(PLAIN), set(GATED)):
            raise InvalidInputError(
                "an epilogue must use `acc`, or both `gate` and `up`; this one uses "
                + (" and ".join(f"`{name}`" for name in sorted(used)) or "none of them")
            )
        inputs = tuple(Input(n.text, self._kinds[n.text]) for n in nodes if n.op == "input")
        return Epilogue(
            tuple(nodes), results, inputs, PLAIN if len(used) == 1 else GATED, self.is_fp64
        )

    def _convert(self, operand: Operand, letter: str) -> Value:
        if self.is_bool(operand) == (letter == "b"):
            return self.value(operand)
        return self.op("ne", operand, 0.0) if letter == "b" else self.op("fp32", operand)

    def _require_pointwise(self, index: int) -> None:
        if (name := self._nodes[index].op) in REDUCTIONS:
            raise InvalidInputError(
                f"{name}() must be a result: it is not known until every tile is done, "
                "so nothing in the epilogue can read it"
            )

    def _add(self, node: Node, domain: Domain = WHOLE) -> Value:
        """`domain` is that of a leaf or a reduction."""
        if node not in self._positions:
            if len(self._nodes) >= MAX_NODES:
                raise InvalidInputError(f"the epilogue has more than {MAX_NODES} operations")
            for arg in () if node.op in REDUCTIONS else node.args:
                self._require_pointwise(arg)
                domain |= self._domains[arg]
            self._domains.append(domain)
            self._positions[node] = len(self._nodes)
            self._nodes.append(node)
        return Value(self._positions[node])
