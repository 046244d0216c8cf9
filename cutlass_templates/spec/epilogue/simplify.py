"""The IR pass that rewrites an epilogue into the operations that an fp32 kernel runs.

Activations arrive spelled out, and a GEMM runs at the power limit, where each instruction shows.
So where the outputs have 16 bits or fewer, the cores of sigmoid and GELU are recognised by their
shape and replaced with cheap forms, with their constants folded in.
"""

import math
from dataclasses import replace
from functools import lru_cache

from cutlass_templates.spec.epilogue.analysis import gelu_cores, one_plus
from cutlass_templates.spec.epilogue.ir import Epilogue, Node, constant_text
from cutlass_templates.spec.epilogue.ops import REDUCTIONS

_LOG2_E = math.log2(math.e)

#: A factor, and the position of the new node that it multiplies. The factor is 1/2, 1 or 2, so
#: moving it to a later product changes no bit.
_Term = tuple[float, int]
#: Coefficients by power.
_Polynomial = dict[int, float]


def _expand(graph: Epilogue, index: int, base: int, depth: int = 6) -> _Polynomial | None:
    """A node as a polynomial in the node `base`, if it is one."""
    node = graph.nodes[index]
    if index == base:
        return {1: 1.0}
    if (constant := graph.constant(index)) is not None:
        return {0: constant}
    if node.op not in ("add", "mul", "neg") or not depth:
        return None
    parts = [part for x in node.args if (part := _expand(graph, x, base, depth - 1))]
    if len(parts) < len(node.args):
        return None
    if node.op == "neg":
        return {power: -c for power, c in parts[0].items()}
    left, right = (part.items() for part in parts)
    pairs = (
        [*left, *right] if node.op == "add" else [(p + q, c * d) for p, c in left for q, d in right]
    )
    return {power: sum(c for p, c in pairs if p == power) for power, _ in pairs}


def _polynomial(graph: Epilogue, index: int) -> tuple[int, _Polynomial]:
    """A node as a polynomial in the earliest node that gives it no constant term."""
    for base in range(index):
        terms = _expand(graph, index, base) if graph.constant(base) is None else None
        if terms and 0 not in terms and all(1e-6 < abs(c) < 1e6 for c in terms.values()):
            return base, terms
    return index, {1: 1.0}


class _Simplifier:
    """Its methods take positions in the old graph, and give positions in the new one."""

    def __init__(self, graph: Epilogue, allows_cheap_forms: bool) -> None:
        self._graph, self._nodes = graph, graph.nodes
        self._allows_cheap_forms = allows_cheap_forms
        self._gelu_cores = gelu_cores(graph)
        self._terms: dict[int, _Term] = {}
        self.positions: dict[Node, int] = {}

    def value(self, index: int) -> int:
        factor, new = self._term(index)
        return self._times(new, factor)

    def _emit(self, op: str, *args: int, text: str = "") -> int:
        return self.positions.setdefault(Node(op, args, text), len(self.positions))

    def _number(self, value: float) -> int:
        return self._emit("const", text=constant_text(value))

    def _times(self, new: int, factor: float) -> int:
        return new if factor == 1 else self._emit("mul", new, self._number(factor))

    def _term(self, index: int) -> _Term:
        if index not in self._terms:
            self._terms[index] = self._new_term(index)
        return self._terms[index]

    def _new_term(self, index: int) -> _Term:
        node = self._nodes[index]
        if node.op in REDUCTIONS:
            return self._term(node.args[0])
        if node.op == "mul":
            return self._product(*node.args)
        if found := (self._allows_cheap_forms and self._cheap(index)) or self._uncancelled(index):
            return found
        return 1, self._emit(node.op, *map(self.value, node.args), text=node.text)

    def _cheap(self, index: int) -> _Term | None:
        """The logistic function keeps its relative error anywhere. GELU's cores do not."""
        node = self._nodes[index]
        if node.op == "sigmoid":
            return 1, self._logistic(node.args[0], -1)
        if node.op == "div" and (power := one_plus(self._graph, node.args[1], "exp")):
            logistic = self._logistic(self._nodes[power].args[0], 1)
            return 1, self._emit("mul", self.value(node.args[0]), logistic)
        if node.op == "tanh" and index in self._gelu_cores:  # in the derivative
            return 1, self._fast_tanh(node.args[0])
        if (core := one_plus(self._graph, index, "tanh")) and core in self._gelu_cores:
            tanh = self._fast_tanh(self._nodes[core].args[0])
            return 2, self._emit("scaled_one_plus", tanh, self._number(0.5))
        if (core := one_plus(self._graph, index, "erf")) and core in self._gelu_cores:
            base, terms = _polynomial(self._graph, x := self._nodes[core].args[0])
            if terms.keys() != {1} or not 1 / 16 < terms[1] < 16:
                base, terms = x, {1: 1.0}
            return 2, self._emit("half_one_plus_erf", self.value(base), self._number(terms[1]))
        return None

    def _uncancelled(self, index: int) -> _Term | None:
        """`1 + tanh(x)` and `1 + erf(x)` as written lose all their digits for a negative x."""
        if core := one_plus(self._graph, index, "tanh"):
            return 2, self._emit("sigmoid", self._times(self.value(self._nodes[core].args[0]), 2))
        if (core := one_plus(self._graph, index, "erf")) and core not in self._gelu_cores:
            return 1, self._emit("erfc", self._times(self.value(self._nodes[core].args[0]), -1))
        return None

    def _product(self, left: int, right: int) -> _Term:
        for constant, other in ((left, right), (right, left)):
            if self._graph.constant(constant) == 0.5 and self._term(other)[0] >= 1:
                return 0.5 * self._term(other)[0], self._term(other)[1]
        (a, x), (b, y) = self._term(left), self._term(right)
        if a == b != 1:
            b, y = 1, self.value(right)
        return a * b, self._emit("mul", x, y)

    def _logistic(self, index: int, scale: float) -> int:
        """1 / (1 + exp(scale * node))."""
        return self._emit("logistic2", self._scaled(index, scale * _LOG2_E))

    def _fast_tanh(self, index: int) -> int:
        return self._emit("fast_tanh", self._scaled(index, 1))

    def _scaled(self, index: int, scale: float) -> int:
        base, terms = _polynomial(self._graph, index)
        if terms.keys() == {1, 3} and terms[1] * terms[3] > 0:
            cubic, linear = self._number(scale * terms[3]), self._number(scale * terms[1])
            return self._emit("odd_cubic", self.value(base), cubic, linear)
        if terms.keys() == {1}:
            return self._times(self.value(base), scale * terms[1])
        return self._times(self.value(index), scale)


@lru_cache(maxsize=256)
def simplify(graph: Epilogue, allows_cheap_forms: bool) -> Epilogue:
    """A graph of `KERNEL_OPS` with the same inputs. In place of a reduction, it gives the terms."""
    simplifier = _Simplifier(graph, allows_cheap_forms)
    outputs = tuple(map(simplifier.value, graph.outputs))
    return replace(graph, nodes=tuple(simplifier.positions), outputs=outputs)
