"""Domains: which places of the m x n result a value differs between."""

import math
import re
from dataclasses import dataclass

#: Twice this still fits the kernel's 32-bit row numbers.
MAX_RUN = 2**30
_INDEX = re.compile(
    r"(?P<m>m(?://(?P<run>[1-9]\d{0,9}))?)?(?:(?(m),)(?P<n>n(?:%(?P<head>[1-9]\d{0,9}))?))?"
)


@dataclass(frozen=True)
class Domain:
    #: How many neighbouring rows share a value: 1 if each has its own, and 0 if all share one.
    run: int = 0
    by_column: bool = False
    #: The columns after which the values repeat, as a table's do in each head. 0 if they never do.
    head: int = 0

    @classmethod
    def parse(cls, index: str) -> "Domain | None":
        """From an input's index with no spaces: "", "n", "m", "m,n", "m//8,n" or "m,n%64"."""
        if not (found := _INDEX.fullmatch(index)):
            return None
        run = int(found["run"] or bool(found["m"]))
        head = int(found["head"] or 0)
        return cls(run, bool(found["n"]), head) if run <= (1 if head else MAX_RUN) else None

    @property
    def dims(self) -> tuple[str, str]:
        """Those of an `Argument` that holds its values."""
        columns = f"n%{self.head}" if self.head else "n" * self.by_column
        return {0: "", 1: "m"}.get(self.run, f"m//{self.run}"), columns

    def __or__(self, other: "Domain") -> "Domain":
        """That of a value that is computed from one of each."""
        return Domain(math.gcd(self.run, other.run), self.by_column or other.by_column)

    def __str__(self) -> str:
        return ",".join(filter(None, self.dims))


WHOLE, ROW, COLUMN, ELEMENT = Domain(), Domain(1), Domain(0, True), Domain(1, True)
#: By the axis that a reduction runs along: the domain of its result.
REDUCED = {"n": ROW, "m": COLUMN}
