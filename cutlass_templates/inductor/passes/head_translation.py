"""Translates the steps on a head into the epilogue IR, by what they do to each column.

A small tensor of formulas' numbers goes through the same operators as the head does. So a rotation
is found however it is spelled.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from cutlass_templates import compat
from cutlass_templates.codegen import torch_ops
from cutlass_templates.compat import pytree
from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.inductor.graph.heads import SMOOTH, SUMS, Earlier, Step
from cutlass_templates.inductor.graph.nodes import CONVERT, aten, aten_name
from cutlass_templates.spec.epilogue.heads import swapped_column
from cutlass_templates.spec.epilogue.ir import HEAD_SUM, SWAP, Builder, Epilogue, Operand, Value

#: Two halves that rotate, and the columns on either side that do not.
_MAX_RUNS = 4


class HeadInput(NamedTuple):
    #: Of the step that it comes from.
    position: int
    #: Which of that tensor's values each column reads, for the columns that read any.
    indices: dict[int, int]


class Translated(NamedTuple):
    #: Its `acc` is the head view.
    graph: Epilogue
    inputs: dict[str, HeadInput]


@dataclass(frozen=True, eq=False)
class _Formula:
    """One value of a step."""

    position: int
    args: tuple[Any, ...] = ()
    #: Which of an input's values it is.
    index: int = 0
    #: The columns of the head view that it reads, other than through a sum.
    columns: frozenset[int] = frozenset()
    reads_table: bool = False


def _formulas(steps: Sequence[Step]) -> list[_Formula]:
    """Those of the last step."""
    every: list[_Formula] = []
    probes: list[Any] = []

    def listed(probe: torch.Tensor) -> list[_Formula]:
        return [every[i] for i in probe.flatten().tolist()]

    def pointwise(position: int, args: tuple[Any, ...]) -> _Formula:
        own = [each for each in args if isinstance(each, _Formula)]
        columns = frozenset[int]().union(*(each.columns for each in own))
        return _Formula(position, args, 0, columns, any(each.reads_table for each in own))

    for at, (target, shape, args, kwargs) in enumerate(steps):
        args = pytree.tree_map_only(Earlier, lambda x: probes[x.position], args)
        count = torch.Size(shape).numel()
        if target is None:
            new = [_Formula(at, columns=frozenset([i])) for i in range(count)]
        elif isinstance(target, str):
            new = [_Formula(at, index=i, reads_table="m" in target) for i in range(count)]
        elif target in SUMS:
            new = [_Formula(at, tuple(listed(args[0])))]
        elif aten_name(target) in SMOOTH:
            lists = (listed(x.expand(shape)) if torch.is_tensor(x) else [x] * count for x in args)
            new = [pointwise(at, each) for each in zip(*lists, strict=True)]
        else:
            probes.append(target(*args, **dict(kwargs)))
            continue
        probes.append(torch.arange(len(every), len(every) + len(new), device="cpu").view(shape))
        every += new
    return listed(probes[-1])


class _Columns:
    """Each column is translated alone. The builder shares equal nodes, so like columns get one."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.builder, self.inputs = Builder(), dict[str, HeadInput]()
        self._steps, self._head = steps, steps[0].shape[-1]
        self._known: dict[tuple[_Formula, int | None], Operand] = {}

    def result(self, formulas: Sequence[_Formula]) -> Value:
        builder = self.builder
        values = [builder.value(self._at(each, i)) for i, each in enumerate(formulas)]
        pairs = zip(values[::2], values[1::2], strict=True)
        runs = [(pair, 2 * len([*same])) for pair, same in itertools.groupby(pairs)]
        if len(runs) > _MAX_RUNS:
            raise CantImplementError("the columns of a head differ too much from one another")
        joined = [
            (even if even == odd else builder.op("where", builder.columns(2, 1), even, odd), count)
            for (even, odd), count in runs
        ]
        return by_runs(builder, joined)

    def _at(self, formula: Any, column: int) -> Any:
        if not isinstance(formula, _Formula):
            return formula
        is_sum = self._steps[formula.position].target in SUMS
        if (key := (formula, None if is_sum else column)) not in self._known:
            self._known[key] = self._sum(formula) if is_sum else self._translate(formula, column)
        return self._known[key]

    def _translate(self, formula: _Formula, column: int) -> Operand:
        if len(formula.columns) == 1 and column not in formula.columns and not formula.reads_table:
            (other,) = formula.columns
            if swapped_column(column, distance := abs(other - column), self._head) != other:
                raise CantImplementError("its columns do not change places in pairs")
            return self.builder.swap(self._at(formula, other), distance, self._head)
        step = self._steps[formula.position]
        if step.target is None:
            return self.builder.product("acc")
        if isinstance(step.target, str):
            return self.builder.input(self._input(formula, column), step.target)
        args = [self._at(each, column) for each in formula.args]
        if step.target is CONVERT:  # within a kernel, Inductor makes no such cast
            return self.builder.value(args[0])
        return torch_ops.apply(self.builder, aten_name(step.target), args, dict(step.kwargs))

    def _sum(self, formula: _Formula) -> Operand:
        columns = [min(term.columns) for term in formula.args if len(term.columns) == 1]
        if not len(formula.args) == len(set(columns)) == self._head:
            raise CantImplementError("it sums something other than a head's own columns")
        terms = {self._at(*each) for each in zip(formula.args, columns, strict=True)}
        if len(terms) > 1:
            raise CantImplementError("the terms of a head's sum differ from one another")
        total = self.builder.head_sum(terms.pop(), self._head)
        is_mean = self._steps[formula.position].target is aten.mean.dim
        return self.builder.op("mul", total, 1 / self._head) if is_mean else total

    def _input(self, formula: _Formula, column: int) -> str:
        """A column that reads two of a tensor's values needs two inputs."""
        position, index = formula.position, formula.index
        fitting = (
            name
            for name, each in self.inputs.items()
            if each.position == position and each.indices.get(column, index) == index
        )
        name = next(fitting, f"h{len(self.inputs)}")
        self.inputs.setdefault(name, HeadInput(position, {})).indices[column] = index
        return name


@lru_cache(maxsize=256)
def translate(steps: tuple[Step, ...]) -> Translated | str | None:
    """The last step's value, or why no epilogue has it. None if no column depends on another."""
    with compat.disable_current_modes():
        formulas = _formulas(steps)
    if len(formulas) != steps[0].shape[-1]:
        return None
    columns = _Columns(steps)
    try:
        graph = columns.builder.finish([columns.result(formulas)])
    except (CantImplementError, InvalidInputError) as error:
        return str(error)
    is_across = any(node.op in (HEAD_SUM, SWAP) for node in graph.nodes)
    return Translated(graph, columns.inputs) if is_across else None


def by_runs(builder: Builder, runs: Sequence[tuple[Value, int]]) -> Value:
    """Each value for so many columns, and then the same again."""
    ends = list(itertools.accumulate(count for _, count in runs))
    result = runs[-1][0]
    for i in reversed(range(len(runs) - 1)):
        if runs[i][0] != runs[i + 1][0]:
            result = builder.op("where", builder.columns(ends[-1], ends[i]), runs[i][0], result)
    return result
