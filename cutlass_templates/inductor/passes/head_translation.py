"""Translates the formulas of a head's columns into one value of the epilogue IR."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from cutlass_templates.codegen import torch_ops
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.graph import nodes
from cutlass_templates.inductor.graph.heads import Formula, Outside
from cutlass_templates.spec.epilogue.heads import swapped_column
from cutlass_templates.spec.epilogue.ir import Builder, Operand, Value

#: Two halves that rotate, and the columns on either side that do not.
_MAX_RUNS = 4


@dataclass
class HeadInput:
    outside: Outside
    #: Which of its values each column reads, for the columns that read any.
    indices: dict[int, int] = field(default_factory=dict)


class HeadTranslation:
    """Each column is translated alone. The builder shares equal nodes, so like columns get one."""

    def __init__(self, builder: Builder, view: Operand, head: int) -> None:
        self.inputs: dict[str, HeadInput] = {}
        self._builder, self._view, self._head = builder, view, head
        self._known: dict[tuple[Formula, int | None], Operand] = {}

    def result(self, formulas: Sequence[Formula]) -> Value:
        builder = self._builder
        values = [builder.value(self._at(each, i)) for i, each in enumerate(formulas)]
        pairs = list(zip(values[::2], values[1::2], strict=True))
        runs = [(pair, 2 * len([*same])) for pair, same in itertools.groupby(pairs)]
        if len(runs) > _MAX_RUNS:
            raise CantImplementError("the columns of a head differ too much from one another")
        joined = [
            (even if even == odd else builder.op("where", builder.columns(2, 1), even, odd), count)
            for (even, odd), count in runs
        ]
        return by_runs(builder, joined)

    def _at(self, formula: Any, column: int) -> Any:
        if not isinstance(formula, Formula):
            return formula
        is_sum = isinstance(formula.source, Node) and nodes.is_reduction(formula.source)
        if (key := (formula, None if is_sum else column)) not in self._known:
            self._known[key] = self._sum(formula) if is_sum else self._translate(formula, column)
        return self._known[key]

    def _translate(self, formula: Formula, column: int) -> Operand:
        if len(formula.columns) == 1 and column not in formula.columns and not formula.reads_table:
            (other,) = formula.columns
            if swapped_column(column, distance := abs(other - column), self._head) != other:
                raise CantImplementError("its columns do not change places in pairs")
            return self._builder.swap(self._at(formula, other), distance, self._head)
        if formula.source is None:
            return self._view
        if isinstance(formula.source, Outside):
            return self._input(formula.source, formula.index, column)
        args = [self._at(each, column) for each in formula.args]
        if formula.source.target is nodes.CONVERT:  # within a kernel, Inductor makes no such cast
            return self._builder.value(args[0])
        name = nodes.op_name(formula.source)
        return torch_ops.apply(self._builder, name, args, formula.source.kwargs)

    def _sum(self, formula: Formula) -> Operand:
        columns = [column for term in formula.args for column in term.columns]
        is_each_once = all(term.columns for term in formula.args) and len(columns) == self._head
        if not is_each_once or len(set(columns)) < self._head:
            raise CantImplementError("it sums something other than a head's own columns")
        terms = {self._at(*each) for each in zip(formula.args, columns, strict=True)}
        if len(terms) > 1:
            raise CantImplementError("the terms of a head's sum differ from one another")
        total = self._builder.head_sum(terms.pop(), self._head)
        assert isinstance(formula.source, Node)
        is_mean = nodes.op_name(formula.source) == "mean"
        return self._builder.op("mul", total, 1 / self._head) if is_mean else total

    def _input(self, outside: Outside, index: int, column: int) -> Operand:
        """A column that reads two of a tensor's values needs two inputs."""
        fitting = (
            name
            for name, each in self.inputs.items()
            if each.outside is outside and each.indices.get(column, index) == index
        )
        name = next(fitting, f"h{len(self.inputs)}")
        self.inputs.setdefault(name, HeadInput(outside)).indices[column] = index
        kind = "n" if outside.by_head else "m," * outside.by_row + f"n%{self._head}"
        return self._builder.input(name, kind if outside.width > 1 else "")


def by_runs(builder: Builder, runs: Sequence[tuple[Value, int]]) -> Value:
    """Each value for so many columns, and then the same again."""
    ends = list(itertools.accumulate(count for _, count in runs))
    result = runs[-1][0]
    for i in reversed(range(len(runs) - 1)):
        if runs[i][0] != runs[i + 1][0]:
            result = builder.op("where", builder.columns(ends[-1], ends[i]), runs[i][0], result)
    return result
