"""`Subgraph`: a piece of the user's graph before and after a rewrite, as one line of text.

The text names a stored comparison, and travels in a recording, so `warm` can time it with no model.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, TypeVar

import torch

from cutlass_templates import compat
from cutlass_templates.compat import pytree
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.inductor.autotune.subgraph_text import (
    CPU,
    GPU,
    Assignment,
    GraphInput,
    Name,
    Parser,
)
from cutlass_templates.inductor.graph import nodes
from cutlass_templates.inductor.task import Task

_T = TypeVar("_T")
Side = Literal["before", "after"]


def result_count(task: Task) -> int:
    """The outputs that a task packs are one result."""
    return task.siblings.count * (len(task.problem.outputs) - max(0, len(task.packed) - 1))


def structured_inputs(task: Task, inputs: Sequence[_T]) -> dict[int, _T]:
    """By position, those for which random values will not do: offsets, and packed weights."""
    return {
        position: inputs[position]
        for position, each in enumerate(task.problem.inputs)
        if each.role == "offsets" or (task.problem.format.packs_b and position == 1)
    }


@dataclass(frozen=True)
class Subgraph:
    text: str
    #: Whether it comes from a workload file.
    is_recorded: bool = False

    @cached_property
    def _parsed(self) -> Parser:
        try:
            return Parser(self.text)
        except (SyntaxError, ValueError, TypeError, LookupError, AttributeError) as error:
            reason = getattr(error, "msg", error)
        except (RecursionError, MemoryError):
            reason = "it nests too deep"
        raise InvalidInputError(f"its subgraph is damaged ({reason}); record it again")

    @property
    def inputs(self) -> dict[Name, GraphInput]:
        return self._parsed.inputs

    @property
    def calls(self) -> list[tuple[Task, list[Name]]]:
        """Each call of ours, with its inputs."""
        found = self._parsed.statements.values()
        return [(each.target, each.args[0]) for each in found if isinstance(each.target, Task)]

    def _without_views(self, name: Name) -> Name:
        statements = self._parsed.statements
        while name in statements and getattr(statements[name].target, "is_view", False):
            name = statements[name].args[0]
        return name

    @property
    def weight_depths(self) -> dict[Name, int]:
        """The K of each input that our calls take as a B, directly or through views."""
        result = {}
        for task, names in self.calls:
            for name, argument in zip(names, itertools.cycle(task.problem.inputs)):
                if argument.role in ("operand", "addend") and argument.dims[1].endswith("n"):
                    result[self._without_views(name)] = int(
                        task.problem._declared_sizes[argument.dims[0].partition("//")[0]]
                    )
        return result

    @property
    def computes_b(self) -> bool:
        """Whether a B of our calls is made within it."""
        return not self.weight_depths.keys() <= self.inputs.keys()

    @property
    def table_heights(self) -> dict[Name, int]:
        """For each input whose values pick the rows of another, how many that one has."""
        result = {}
        for each in self._parsed.statements.values():
            if each.target in nodes.LOOKUPS and each.args[0] in self.inputs:
                indices = self._without_views(pytree.tree_leaves(each.args)[-1])
                result[indices] = self.inputs[each.args[0]].shape[0]
        return result

    def _needed(self, side: Side) -> dict[Name, Assignment]:
        wanted, statements = set(self._parsed.outputs[side]), self._parsed.statements
        for name, each in reversed(statements.items()):
            if name in wanted:
                leaves = pytree.tree_leaves([each.args, each.kwargs])
                wanted.update(x for x in leaves if isinstance(x, Name))
        return {name: each for name, each in statements.items() if name in wanted}

    @property
    def needs_inductor(self) -> bool:
        """Whether anything but our calls and views is left after the rewrite."""
        targets = (each.target for each in self._needed("after").values())
        return any(isinstance(x, compat.OpOverload) and not x.is_view for x in targets)

    def function(
        self,
        side: Side,
        device: torch.device,
        run: Callable[[Task, Sequence[torch.Tensor]], Any] | None = None,
    ) -> Callable[..., list[torch.Tensor]]:
        """That side as a function of all the `inputs`. `run` makes each call of ours."""
        statements = self._needed(side)

        def evaluate(*inputs: torch.Tensor) -> list[torch.Tensor]:
            values: dict[Name, Any] = {GPU: device, CPU: torch.device("cpu")}
            values |= zip(self.inputs, inputs, strict=True)

            def look_up(value: Any) -> Any:
                return values[value] if isinstance(value, Name) else value

            for name, (target, args, kwargs) in statements.items():
                args, kwargs = pytree.tree_map(look_up, (args, kwargs))
                function = partial(run, target) if run and isinstance(target, Task) else target
                values[name] = function(*args, **kwargs)
            results: list[torch.Tensor] = pytree.tree_leaves(
                [*map(look_up, self._parsed.outputs[side])]
            )
            return results

        return evaluate
