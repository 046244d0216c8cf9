"""Horizontal fusion: GEMMs that differ in one size, called siblings, and run in one launch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from cutlass_templates.errors import CantImplementError
from cutlass_templates.spec.problem import GemmProblem

_T = TypeVar("_T")

MAX_SIBLINGS = 4
#: The tuner cuts its siblings out of whole tensors, and each must start where TMA can read it.
SIZE_MULTIPLE = 16


@dataclass(frozen=True)
class Siblings:
    """Cuts a problem along `axis` into members, each with tensors of its own.

    Q, K and V share A and are joined along n. Their weight gradients share B, and are joined
    along m. With no sizes, the problem is its own only member.
    """

    axis: Literal["m", "n"] = "n"
    sizes: tuple[int, ...] = ()

    @property
    def count(self) -> int:
        return len(self.sizes) or 1

    @property
    def first_columns(self) -> list[int]:
        """Where each member starts among the whole problem's columns."""
        return [sum(self.sizes[:i]) * (self.axis == "n") for i in range(self.count)]

    def members(self, whole: GemmProblem) -> list[GemmProblem]:
        return [whole.with_sizes({self.axis: size}) for size in self.sizes] or [whole]

    def any_member(self, whole: GemmProblem) -> GemmProblem:
        return whole.with_free_sizes([self.axis]) if self.sizes else whole

    def require_whole_heads(self, whole: GemmProblem) -> None:
        if self.axis == "n" and any(size % (whole.graph.head or 1) for size in self.sizes):
            raise CantImplementError("each GEMM of a horizontal fusion must have whole heads")

    def shares(self, values: Sequence[_T]) -> list[Sequence[_T]]:
        """Each member's part of a list that holds theirs one after another."""
        each = len(values) // self.count
        return [values[i * each : (i + 1) * each] for i in range(self.count)]


ALONE = Siblings()
