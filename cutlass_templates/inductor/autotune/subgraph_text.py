"""Writes and parses the text of a `Subgraph`.

It is parsed and never evaluated, and can hold only operators that compute on tensors:

    v0 = tensor(torch.bfloat16, [8, 64], [64, 1], gpu); ...; v2 = aten.mm.default(v0, v1);
    v3 = aten.relu.default(v2); v4 = call({...}, [v0, v1]); before(v3); after(v4)
"""

import ast
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cutlass_templates import compat
from cutlass_templates.codegen.torch_ops import TORCH_OPS
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.graph import nodes, semi_structured, shapes
from cutlass_templates.inductor.task import Task

#: Beside pointwise operators, views and reductions, Inductor computes these inside other kernels.
_OTHER_FUSIBLE = (
    *("cat", "constant_pad_nd", "full", "iota", "rev"),
    *("select_scatter", "slice_scatter"),
    *("inductor_lookup_seed", "inductor_random"),
)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_NUMBERS = {"inf": math.inf, "nan": math.nan}


def is_neighbour_op(target: Any) -> bool:
    if not isinstance(target, compat.OpOverload):
        return target is operator.getitem
    name = target.overloadpacket.__name__
    if target.namespace not in ("aten", "prims") or compat.is_mutable(target):
        return False
    if target.is_view:
        return "as_strided" not in name  # it reaches outside its input
    is_named = name in TORCH_OPS or name in (*nodes.REDUCTIONS, *_OTHER_FUSIBLE)
    is_named = is_named or target in (*nodes.RESHAPES, nodes.aten.max.default)
    return is_named or torch.Tag.pointwise in target.tags


def is_sparse_gemm_op(target: Any) -> bool:
    return isinstance(target, compat.OpOverload) and target.name() in semi_structured.OPERATORS


def _is_allowed(target: Any) -> bool:
    library_calls = (
        *(*nodes.GEMMS, *nodes.GROUPED_QUERY_ATTENTIONS, nodes.aten.convolution.default),
        *(*nodes.BIASED_ATTENTIONS, *nodes.BIASED_ATTENTIONS.values()),
        *(nodes.aten.scaled_dot_product_attention.default, *nodes.LOOKUPS),
    )
    return is_neighbour_op(target) or is_sparse_gemm_op(target) or target in library_calls


def is_known(value: Any) -> bool:
    """Whether a node's value can be written down: none of its sizes depends on the data."""
    if isinstance(value, torch.Tensor):
        return all(map(is_known, (*value.shape, *value.stride())))
    return value.node.hint is not None if isinstance(value, _SYMBOLIC) else value is not None


@dataclass(frozen=True)
class Name:
    text: str

    def __repr__(self) -> str:
        return self.text


GPU, CPU = Name("gpu"), Name("cpu")


class GraphInput(NamedTuple):
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    device: Name

    def device_beside(self, gpu: torch.device) -> torch.device:
        return gpu if self.device == GPU else torch.device("cpu")


class Assignment(NamedTuple):
    #: An operator, or the `Task` of a call of ours, whose one argument is its inputs.
    target: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Writer:
    """Each method adds a statement, and gives the name of its value."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lines: list[str] = []

    def input(self, value: Any) -> Any:
        """A symbolic number is replaced by its value in the call that is being compiled."""
        if not isinstance(value, torch.Tensor):
            return value.node.hint if isinstance(value, _SYMBOLIC) else value
        layout = ([*shapes.hints(each)] for each in (value.shape, value.stride()))
        return self._add("tensor", (value.dtype, *layout, value.device), {})

    def op(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Name:
        if not _is_allowed(target):
            raise CantImplementError(f"{target} cannot be timed apart from its graph")
        return self._add("getitem" if target is operator.getitem else str(target), args, kwargs)

    def call(self, task: Task, inputs: Sequence[Name]) -> Name:
        return self._add("call", (task.to_json(), inputs), {})

    def finish(self, before: Sequence[Name], after: Sequence[Name]) -> str:
        sides = {"before": before, "after": after}
        ends = [f"{side}({', '.join(map(repr, names))})" for side, names in sides.items()]
        return "; ".join([*self._lines, *ends])

    def _add(self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Name:
        words = [*map(self._text, args), *(f"{k}={self._text(v)}" for k, v in kwargs.items())]
        self._lines.append(f"v{len(self._lines)} = {function}({', '.join(words)})")
        return Name(f"v{len(self._lines) - 1}")

    def _text(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, torch.device):
            return repr(GPU if value.type == self._device.type else CPU)
        return repr(self.input(value) if isinstance(value, _SYMBOLIC) else value)


class Parser:
    def __init__(self, text: str) -> None:
        self.inputs: dict[Name, GraphInput] = {}
        self.statements: dict[Name, Assignment] = {}
        self.outputs: dict[str, list[Name]] = {}
        for statement in ast.parse(text).body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call() as call):
                    self._assign(Name(name), call)
                case ast.Expr(value=ast.Call(func=ast.Name(id="before" | "after" as side)) as call):
                    self.outputs[side] = [*map(self._value, call.args)]
                case _:
                    raise ValueError(f"`{ast.unparse(statement)[:80]}` is no statement of one")
        if len(self.outputs) < 2:
            raise ValueError("it is cut short")

    def _assign(self, name: Name, call: ast.Call) -> None:
        function = ast.unparse(call.func)
        if function == "call":
            task = Task.from_json(ast.literal_eval(call.args[0]))
            self.statements[name] = Assignment(task, [self._value(call.args[1])], {})
            return
        args = [*map(self._value, call.args)]
        if function == "tensor":
            self.inputs[name] = GraphInput(*args)
            return
        target = operator.attrgetter(function)(operator if function == "getitem" else torch.ops)
        if not _is_allowed(target):
            raise ValueError(f"{function} is not allowed")
        kwargs = {str(each.arg): self._value(each.value) for each in call.keywords}
        self.statements[name] = Assignment(target, args, kwargs)

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.List(elts=items):
                return [*map(self._value, items)]
            case ast.UnaryOp(op=ast.USub(), operand=number):
                return -self._value(number)
            case ast.Name(id=text) if text in _NUMBERS:
                return _NUMBERS[text]
            case ast.Name(id=text) if Name(text) in (GPU, CPU, *self.inputs, *self.statements):
                return Name(text)
            case ast.Attribute(value=ast.Name(id="torch"), attr=text):
                if isinstance(found := vars(torch).get(text), _TORCH_CONSTANTS):
                    return found
        raise ValueError(f"`{ast.unparse(node)[:80]}` is not allowed")
