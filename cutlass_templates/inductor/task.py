"""`Task`: the work of one call in a compiled graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from cutlass_templates import settings
from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.compat import config
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime.formats import Operands, operands_of
from cutlass_templates.runtime.switches import sum_order
from cutlass_templates.runtime.tensors import torch_dtype
from cutlass_templates.spec.config import Order
from cutlass_templates.spec.dtypes import DTYPES
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import ALONE, Siblings
from cutlass_templates.spec.signature import result_shape
from cutlass_templates.tune import api


def sum_order_for(dtype: torch.dtype) -> Order:
    """By torch's switches, and by Inductor's own."""
    if getattr(config, "batch_invariant", False):
        return "unsplit"
    order = sum_order(dtype)
    return "repeatable" if order == "any" and config.deterministic else order


@dataclass(frozen=True)
class Task:
    """Its inputs and results are those of each sibling in turn. A sparse B is cuSPARSELt's."""

    problem: GemmProblem
    siblings: Siblings = ALONE
    #: The gate and up weights are the two halves of one, which the baseline multiplies in one GEMM.
    is_stacked: bool = False
    #: These outputs lie side by side in one tensor, which is the last result.
    packed: tuple[int, ...] = ()
    #: In place of the order that the switches ask for, as when a workload is warmed.
    given_order: Order | None = None

    def __post_init__(self) -> None:
        if any(i == each.output for each in self.problem.graph.reductions for i in self.packed):
            raise InvalidInputError("a reduction cannot be packed with other outputs")

    @property
    def order(self) -> Order:
        return self.given_order or sum_order_for(torch_dtype(DTYPES[self.problem.dtype]))

    @property
    def is_forced(self) -> bool:
        """Under a fixed order no timing may choose the baseline, whose bits differ from ours."""
        return settings.force() or self.order != "any"

    @cached_property
    def operands(self) -> Operands:
        return operands_of(self.problem)

    @cached_property
    def dtypes(self) -> list[torch.dtype]:
        return [torch_dtype(each.dtype) for each in self.problem.outputs if each.dtype]

    def at(self, m: int) -> "Task":
        return replace(self, problem=self.problem.with_sizes({"m": m}))

    def template(self, device: torch.device) -> CUTLASSTemplate:
        return api.template_for(self.problem, device, self.siblings, self.order)

    def empty_results(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        forms = [(i, 1) for i in range(len(self.dtypes)) if i not in self.packed]
        forms += [(i, len(self.packed)) for i in self.packed[:1]]
        return [
            self._empty(i, own[0], self.operands.graph_shape(own), count)
            for own in self.siblings.shares(inputs)
            for i, count in forms
        ]

    def _empty(self, output: int, a: torch.Tensor, product: Sequence[Any], count: int) -> Any:
        whole = (*product[:-1], count * product[-1])
        shape = result_shape(self.problem.outputs[output].dims, whole)
        if self.problem.out_layout == "c":
            return a.new_empty_strided(shape, (1, shape[0]), dtype=self.dtypes[output])
        return a.new_empty(shape, dtype=self.dtypes[output])

    def outputs_in(self, results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The problem's outputs, as views of the results of a task that packs some."""
        parts = dict(zip(self.packed, results[-1].chunk(len(self.packed), -1), strict=True))
        others = iter(results)
        return [parts[i] if i in parts else next(others) for i in range(len(self.dtypes))]

    def results_of(self, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The reverse of `outputs_in`, by a copy."""
        others = [each for i, each in enumerate(outputs) if i not in self.packed]
        return (
            [*others, torch.cat([outputs[i] for i in self.packed], -1)] if self.packed else others
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "problem": self.problem.to_json(),
            "siblings": [self.siblings.axis, *self.siblings.sizes],
            "stacked": self.is_stacked,
            "packed": list(self.packed),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Task":
        axis, *sizes = data["siblings"]
        siblings = Siblings(axis, tuple(sizes))
        problem, packed = GemmProblem(**data["problem"]), tuple(data["packed"])
        if axis not in ("m", "n") or any(type(x) is not int or x < 0 for x in (*sizes, *packed)):
            raise InvalidInputError("its siblings or its packed outputs are not whole numbers")
        if len(set(packed) & set(range(len(problem.outputs)))) < len(packed):
            raise InvalidInputError("it packs an output that it lacks, or one twice")
        return cls(problem, siblings, data["stacked"], packed)

    @property
    def title(self) -> str:
        """The sizes, type and layout, as in "16x(2048+1024)x1024 bf16 rc"."""
        sizes = {name: str(size) for name, size in self.problem.sizes().items()}
        if self.problem._added_k:
            sizes["k"] = self.problem._depth_text
        if self.siblings.sizes:
            sizes[self.siblings.axis] = f"({'+'.join(map(str, self.siblings.sizes))})"
        if sizes["batch"] == "1":
            del sizes["batch"]
        return f"{'x'.join(sizes.values())} {self.problem.form}"

    def __str__(self) -> str:
        is_plain = self.problem.graph.is_identity
        return self.title + ("" if is_plain else f" -> {self.problem.epilogue}")
