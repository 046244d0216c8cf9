"""The typed graph that every epilogue lowers to, be it text, a Python function or an FX region.

A value is a float or a bool. Floats are computed in fp32, or in fp64 if the operands are.
Each value has a domain. Pointwise operations join those of their arguments, and a reduction
turns one value for each element into one for each row or column. Within a head, a run of columns
that one tile holds, values may also be summed, and swapped between columns.
"""

import math
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.spec.epilogue.domains import COLUMN, ELEMENT, REDUCED, WHOLE, Domain
from cutlass_templates.spec.epilogue.ops import OPS, REDUCTIONS, SELECTIONS

#: An input's index, as `Domain.parse` reads it.
Kind = str

MAX_NODES = 128
PLAIN = ("acc",)
GATED = ("gate", "up")
#: The `op`s of `sum(x, n // head)`, `swap(x, distance, head)` and `n % period < limit`.
HEAD_SUM, SWAP, COLUMNS = "head_sum", "swap", "columns"
#: A head is whole chunks of the kernel's epilogue, in one tile.
HEAD_MULTIPLE, MAX_HEAD = 16, 256
#: A thread holds two neighbouring columns in each eight, and swaps only its own values.
SWAP_MULTIPLE = 8
MAX_PERIOD = 2**30
_LEAF_DOMAINS = {"product": ELEMENT, COLUMNS: COLUMN}


@dataclass(frozen=True)
class Node:
    #: A key of OPS or of REDUCTIONS, HEAD_SUM, SWAP, or a leaf: "product", "input", "const" or
    #: COLUMNS.
    op: str
    #: The positions of earlier nodes.
    args: tuple[int, ...] = ()
    #: A leaf's name, or the axis that a reduction runs along. A constant is kept as its text, so
    #: that NaN equals itself and -0.0 is not 0.0.
    text: str = ""

    @property
    def is_bool(self) -> bool:
        return self.op == COLUMNS or (self.op in OPS and OPS[self.op].result == "b")

    @property
    def numbers(self) -> tuple[int, ...]:
        """Those of a HEAD_SUM, a SWAP or a COLUMNS, in the order in which they are written."""
        return tuple(map(int, self.text.split(",")))


@dataclass(frozen=True)
class Input:
    name: str
    kind: Kind

    @property
    def domain(self) -> Domain:
        if (domain := Domain.parse(self.kind)) is None:
            raise InvalidInputError(
                f"`{self.name}` must be indexed by [n], [m], [m,n], by runs of rows as in "
                "[m // 256] and [m // 256, n], or within a head as in [n % 64] and [m, n % 64]"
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
class Norm:
    """Each row of A is multiplied by `rsqrt(mean(a * a) + eps) * (gain[k] + offset)`."""

    #: The name of a vector of A's type, or None for a gain of 1.
    gain: str | None
    offset: float
    eps: float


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
    norm: Norm | None = None

    @property
    def is_identity(self) -> bool:
        is_product = len(self.nodes) == 1 and self.outputs == (0,) and self.products == PLAIN
        return is_product and not self.norm

    @cached_property
    def head(self) -> int:
        """The columns of a head. 0 if it names none."""
        return max(_heads(self.nodes, self.inputs), default=0)

    @property
    def has_heads(self) -> bool:
        """Whether a value depends on another column, or on where its own lies."""
        return bool(self.head) or any(node.op == COLUMNS for node in self.nodes)

    @property
    def swap_distance(self) -> int:
        return next((node.numbers[0] for node in self.nodes if node.op == SWAP), 0)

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


def _heads(nodes: Sequence[Node], inputs: Sequence[Input]) -> set[int]:
    found = {node.numbers[-1] for node in nodes if node.op in (HEAD_SUM, SWAP)}
    return found | {each.domain.head for each in inputs if each.domain.head}


def _check_heads(graph: Epilogue) -> None:
    if len(heads := _heads(graph.nodes, graph.inputs)) > 1:
        raise InvalidInputError(f"it has heads of {min(heads)} columns and of {max(heads)}")
    if any(head % HEAD_MULTIPLE or not 0 < head <= MAX_HEAD for head in heads):
        raise InvalidInputError(
            f"a head must be a multiple of {HEAD_MULTIPLE} columns, up to {MAX_HEAD}"
        )
    if len({node.text for node in graph.nodes if node.op == SWAP}) > 1:
        raise InvalidInputError("each swap() must have the same distance")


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
        self.norm: Norm | None = None

    def product(self, name: str) -> Value:
        return self._add(Node("product", text=name), ELEMENT)

    def input(self, name: str, kind: Kind) -> Value:
        kind = str(domain := Input(name, kind).domain)
        if (known := self._kinds.setdefault(name, kind)) != kind:
            raise InvalidInputError(
                f"the epilogue uses both {Input(name, known)} and {Input(name, kind)}"
            )
        return self._add(Node("input", text=name), domain)

    def copy(self, graph: Epilogue, product: Operand | None = None) -> list[Value]:
        """Adds a graph that has no reduction, perhaps on another `product`. Gives its outputs."""
        kinds, values = {each.name: each.kind for each in graph.inputs}, list[Value]()
        for node in graph.nodes:
            if node.op == "input":
                values.append(self.input(node.text, kinds[node.text]))
            elif node.op == "product" and product is not None:
                values.append(self.value(product))
            else:
                own = Node(node.op, tuple(values[arg].index for arg in node.args), node.text)
                values.append(self._add(own, _LEAF_DOMAINS.get(node.op, WHOLE)))
        return [values[index] for index in graph.outputs]

    def reduce(self, name: str, operand: Operand, axis: str) -> Value:
        value = self.to_float(operand)
        self._require_pointwise(value.index)
        if self._domains[value.index] != ELEMENT:
            raise InvalidInputError(f"{name}() needs a value that varies with both m and n")
        return self._add(Node(name, (value.index,), axis), REDUCED[axis])

    def head_sum(self, operand: Operand, head: int) -> Value:
        """The sum over each head, at each of its columns."""
        value = self.to_float(operand)
        if self._domains[value.index] != ELEMENT:
            raise InvalidInputError("sum() needs a value that varies with both m and n")
        self._require_in_registers(value, "a head's sum", HEAD_SUM, SWAP)
        return self._add(Node(HEAD_SUM, (value.index,), str(head)))

    def swap(self, operand: Operand, distance: int, head: int) -> Value:
        """Within each head, the first `distance` columns change places with the next, and so on."""
        if not 0 < distance < head or (distance > 1 and distance % SWAP_MULTIPLE):
            raise InvalidInputError(
                f"swap() needs a distance of 1 or a multiple of {SWAP_MULTIPLE}, within its head"
            )
        value = self.to_float(operand)
        self._require_in_registers(value, "swap()")
        return self._add(Node(SWAP, (value.index,), f"{distance},{head}"))

    def columns(self, period: int, limit: int) -> Value:
        """Whether `n % period < limit`."""
        if not 0 < limit < period <= MAX_PERIOD:
            raise InvalidInputError("in n % period < limit, the limit must lie within the period")
        return self._add(Node(COLUMNS, text=f"{period},{limit}"), COLUMN)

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
        products = PLAIN if len(used) == 1 else GATED
        graph = Epilogue(tuple(nodes), results, inputs, products, self.is_fp64, self.norm)
        _check_heads(graph)
        return graph

    def _require_in_registers(self, value: Value, reader: str, *refused: str) -> None:
        """A matrix input passes through shared memory once, a few columns at a time."""
        behind = [value.index]
        for index in behind:
            node, domain = self._nodes[index], self._domains[index]
            if node.op == "input" and domain.run and domain.by_column:
                raise InvalidInputError(
                    f"{reader} cannot read `{node.text}`, which varies with both m and n"
                )
            if node.op in refused:
                raise InvalidInputError(f"{reader} cannot read a swap(), or another head's sum")
            behind += [arg for arg in node.args if arg not in behind]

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
