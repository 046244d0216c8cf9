"""The compiled knobs of the kernel for one row of A."""

from dataclasses import asdict, dataclass

from cutlass_templates.errors import InvalidInputError


@dataclass(frozen=True, kw_only=True)
class GemvConfig:
    #: Those of one CTA, which share K among them.
    warps: int
    #: The columns of the result that one CTA computes.
    columns: int
    #: How many loads of each column a thread has in flight.
    unroll: int

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if type(value) is not int or value < 1:
                raise InvalidInputError(f"{name} must be a positive whole number, not {value!r}")

    def __str__(self) -> str:
        return f"GEMV 1x{self.columns} {self.warps} warps unroll {self.unroll}"
