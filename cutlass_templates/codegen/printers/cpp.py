"""Prints an epilogue graph as one scalar C++ function."""

import math

from cutlass_templates.spec.epilogue.analysis import gelu_cores, one_plus
from cutlass_templates.spec.epilogue.ir import constant_text, to_fp32
from cutlass_templates.spec.problem import GemmProblem

_LOG2_E = math.log2(math.e)

#: For each primitive, and erfc: its C++ form, and about how many instructions that takes.
_FORMS: dict[str, tuple[str, int]] = {
    "add": ("{} + {}", 1),
    "sub": ("{} - {}", 1),
    "mul": ("{} * {}", 1),
    "div": ("ct::div({}, {})", 6),
    "div_rn": ("{} / {}", 12),
    "pow": ("powf({}, {})", 70),
    "min": ("ct::min({}, {})", 1),
    "max": ("ct::max({}, {})", 1),
    "neg": ("-{}", 0),
    "abs": ("fabsf({})", 0),
    "sign": ("ct::sign({})", 3),
    "floor": ("floorf({})", 1),
    "ceil": ("ceilf({})", 1),
    "round": ("rintf({})", 1),
    "trunc": ("truncf({})", 1),
    "sqrt": ("ct::sqrt({})", 8),
    "rsqrt": ("ct::rsqrt({})", 4),
    "exp": ("ct::exp({})", 8),
    "exp2": ("exp2f({})", 4),
    "expm1": ("expm1f({})", 25),
    "log": ("logf({})", 25),
    "log2": ("log2f({})", 25),
    "log1p": ("log1pf({})", 30),
    "sin": ("sinf({})", 100),
    "cos": ("cosf({})", 100),
    "tanh": ("tanhf({})", 16),
    "sigmoid": ("ct::sigmoid({})", 15),
    "erf": ("erff({})", 22),
    "erfc": ("erfcf({})", 50),
    "bf16": ("ct::round_to_bf16({})", 1),
    "fp16": ("ct::round_to_fp16({})", 2),
    "fp32": ("{} ? 1.0f : 0.0f", 1),
    "lt": ("{} < {}", 1),
    "le": ("{} <= {}", 1),
    "gt": ("{} > {}", 1),
    "ge": ("{} >= {}", 1),
    "eq": ("{} == {}", 1),
    "ne": ("{} != {}", 1),
    "logical_and": ("{} && {}", 1),
    "logical_or": ("{} || {}", 1),
    "logical_xor": ("{} != {}", 1),
    "logical_not": ("!{}", 0),
    "where": ("{} ? {} : {}", 1),
}


def _literal(value: float) -> str:
    if math.isnan(value):
        return "NAN"
    value = to_fp32(value)
    text = "INFINITY" if math.isinf(value) else f"{constant_text(abs(value))}f"
    return f"(-{text})" if math.copysign(1, value) < 0 else text


class Printer:
    """Prints the statements of an epilogue, each when it is first needed.

    Activations reach us spelled out, and a GEMM runs at the power limit, where each instruction
    shows. So where the outputs are narrow, their cores are recognised by shape and take cheap
    forms, with their constants folded in.
    A subclass prints another language, by overriding the public methods.
    """

    def __init__(self, problem: GemmProblem) -> None:
        self._graph, self._nodes = problem.graph, problem.graph.nodes
        self._constant = problem.graph.constant
        self._fields = {x.name: x.field for x in problem.inputs if x.role == "input"}
        self._is_narrow = problem.has_narrow_outputs
        self._gelu_cores = gelu_cores(problem.graph)
        self._terms: dict[int, tuple[float, str]] = {}
        self._names: dict[str, str] = {}
        self.lines: list[str] = []
        self.instructions = 0
        self.results = [self._value(index) for index in problem.graph.outputs]

    def literal(self, value: float) -> str:
        return _literal(value)

    def form(self, op: str) -> str:
        return _FORMS[op][0]

    def call(self, function: str, *args: str) -> str:
        return f"ct::{function}({', '.join(args)})"

    def statement(self, name: str, text: str, is_bool: bool) -> str:
        return f"const {'bool' if is_bool else 'float'} {name} = {text};"

    def _emit(self, text: str, instructions: int, is_bool: bool = False) -> str:
        if text not in self._names:
            self._names[text] = f"v{len(self._names)}"
            self.lines.append(self.statement(self._names[text], text, is_bool))
            self.instructions += instructions
        return self._names[text]

    def _times(self, name: str, factor: float) -> str:
        return name if factor == 1 else self._emit(f"{name} * {self.literal(factor)}", 1)

    def _value(self, index: int) -> str:
        factor, name = self._term(index)
        return self._times(name, factor)

    def _term(self, index: int) -> tuple[float, str]:
        """A node as factor * name. The factor is 1/2, 1 or 2, so moving it changes no bit."""
        if index not in self._terms:
            self._terms[index] = self._new_term(index)
        return self._terms[index]

    def _new_term(self, index: int) -> tuple[float, str]:
        node = self._nodes[index]
        if node.op == "const":
            return 1, self.literal(float(node.text))
        if not node.args:
            return 1, self._fields[node.text] if node.op == "input" else node.text
        if node.op == "mul":
            return self._product(*node.args)
        if found := (self._is_narrow and self._cheap(index)) or self._uncancelled(index):
            return found
        return 1, self._apply(node.op, *map(self._value, node.args), is_bool=node.is_bool)

    def _apply(self, op: str, *args: str, is_bool: bool = False) -> str:
        return self._emit(self.form(op).format(*args), _FORMS[op][1], is_bool)

    def _cheap(self, index: int) -> tuple[float, str] | None:
        """The logistic function keeps its relative error anywhere. GELU's cores do not."""
        node = self._nodes[index]
        if node.op == "sigmoid":
            return 1, self._logistic(node.args[0], -1)
        if node.op == "div" and (power := one_plus(self._graph, node.args[1], "exp")):
            logistic = self._logistic(self._nodes[power].args[0], 1)
            return 1, self._emit(f"{self._value(node.args[0])} * {logistic}", 1)
        if node.op == "tanh" and index in self._gelu_cores:  # in the derivative
            return 1, self._fast_tanh(node.args[0])
        if (core := one_plus(self._graph, index, "tanh")) and core in self._gelu_cores:
            half, tanh = self.literal(0.5), self._fast_tanh(self._nodes[core].args[0])
            return 2, self._emit(f"{half} * {tanh} + {half}", 1)
        if (core := one_plus(self._graph, index, "erf")) and core in self._gelu_cores:
            base, terms = self._polynomial(x := self._nodes[core].args[0])
            if terms.keys() != {1} or not 1 / 16 < terms[1] < 16:
                base, terms = x, {1: 1.0}
            return 2, self._emit(
                self.call("half_one_plus_erf", self._value(base), self.literal(terms[1])), 8
            )
        return None

    def _uncancelled(self, index: int) -> tuple[float, str] | None:
        """`1 + tanh(x)` and `1 + erf(x)` as written lose all their digits for a negative x."""
        if core := one_plus(self._graph, index, "tanh"):
            return 2, self._apply("sigmoid", self._times(self._value(self._nodes[core].args[0]), 2))
        if (core := one_plus(self._graph, index, "erf")) and core not in self._gelu_cores:
            return 1, self._apply("erfc", self._times(self._value(self._nodes[core].args[0]), -1))
        return None

    def _product(self, left: int, right: int) -> tuple[float, str]:
        for constant, other in ((left, right), (right, left)):
            if self._constant(constant) == 0.5 and self._term(other)[0] >= 1:
                return 0.5 * self._term(other)[0], self._term(other)[1]
        (a, x), (b, y) = self._term(left), self._term(right)
        if a == b != 1:
            b, y = 1, self._value(right)
        return a * b, self._emit(f"{x} * {y}", 1)

    def _logistic(self, index: int, scale: float) -> str:
        """1 / (1 + exp(scale * node))."""
        return self._emit(self.call("logistic2", self._scaled(index, scale * _LOG2_E)), 4)

    def _fast_tanh(self, index: int) -> str:
        return self._emit(self.call("fast_tanh", self._scaled(index, 1)), 1)

    def _scaled(self, index: int, scale: float) -> str:
        base, terms = self._polynomial(index)
        if terms.keys() == {1, 3} and terms[1] * terms[3] > 0:
            x = self._value(base)
            cubic, linear = self.literal(scale * terms[3]), self.literal(scale * terms[1])
            return self._emit(f"{x} * ({x} * {x} * {cubic} + {linear})", 3)
        if terms.keys() == {1}:
            return self._times(self._value(base), scale * terms[1])
        return self._times(self._value(index), scale)

    def _polynomial(self, index: int, depth: int = 6) -> tuple[int, dict[int, float]]:
        """A node as a polynomial in the earliest node that gives it no constant term."""
        for base in range(index):
            terms = self._expand(index, base, depth) if self._constant(base) is None else None
            if terms and 0 not in terms and all(1e-6 < abs(c) < 1e6 for c in terms.values()):
                return base, terms
        return index, {1: 1.0}

    def _expand(self, index: int, base: int, depth: int) -> dict[int, float] | None:
        node = self._nodes[index]
        if index == base:
            return {1: 1.0}
        if (constant := self._constant(index)) is not None:
            return {0: constant}
        if node.op not in ("add", "mul", "neg") or not depth:
            return None
        parts = [part for x in node.args if (part := self._expand(x, base, depth - 1))]
        if len(parts) < len(node.args):
            return None
        if node.op == "neg":
            return {power: -c for power, c in parts[0].items()}
        left, right = (part.items() for part in parts)
        pairs = (
            [*left, *right]
            if node.op == "add"
            else [(p + q, c * d) for p, c in left for q, d in right]
        )
        return {power: sum(c for p, c in pairs if p == power) for power, _ in pairs}


def instruction_count(problem: GemmProblem) -> int:
    """About how many instructions the epilogue takes for one value."""
    return Printer(problem).instructions


def print_epilogue(problem: GemmProblem) -> str:
    """`void epilogue(products..., inputs..., outputs&...)`, all floats. It needs ct/math.cuh."""
    printer = Printer(problem)
    inputs = [x.field for x in problem.inputs if x.role == "input"]
    parameters = [f"float {each}" for each in (*problem.graph.products, *inputs)]
    parameters += [f"float& {each.field}" for each in problem.outputs]
    stores = [
        f"{x.field} = {name};" for x, name in zip(problem.outputs, printer.results, strict=True)
    ]
    body = "".join(f"  {line}\n" for line in (*printer.lines, *stores))
    return f"CT_INLINE void epilogue({', '.join(parameters)}) {{\n{body}}}"
