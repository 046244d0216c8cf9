"""Domains: which places of the m x n result a value differs between."""

import math
import re
from dataclasses import dataclass

#: Twice this still fits the kernel's 32-bit row numbers.
MAX_RUN = 2**30
_INDEX = re.compile(r"(?P<m>m(?://(?P<run>[1-9]\d{0,9}))?)?(?:(?(m),)(?P<n>n))?")


@dataclass(frozen=True)
class Domain:
    #: How many neighbouring rows share a value: 1 if each has its own, and 0 if all share one.
    run: int = 0
    by_column: bool = False

    @classmethod
    def parse(cls, index: str) -> "Domain | None":
        """From an input's index with no spaces: "", "n", "m", "m,n", "m//8" or "m//8,n"."""
        if not (found := _INDEX.fullmatch(index)):
            return None
        run = int(found["run"] or bool(found["m"]))
        return cls(run, bool(found["n"])) if run <= MAX_RUN else None

    @property
    def dims(self) -> tuple[str, str]:
        """Those of an `Argument` that holds its values."""
        return {0: "", 1: "m"}.get(self.run, f"m//{self.run}"), "n" * self.by_column

    def __or__(self, other: "Domain") -> "Domain":
        """That of a value that is computed from one of each."""
        return Domain(math.gcd(self.run, other.run), self.by_column or other.by_column)

    def __str__(self) -> str:
        return ",".join(filter(None, self.dims))


WHOLE, ROW, COLUMN, ELEMENT = Domain(), Domain(1), Domain(0, True), Domain(1, True)
#: By the axis that a reduction runs along: the domain of its result.
REDUCED = {"n": ROW, "m": COLUMN}
