"""What comes of timing our kernel against the baseline."""

from dataclasses import dataclass

from cutlass_templates.bench.timer import Timing, require_time
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller


@dataclass(frozen=True)
class Outcome:
    ours_us: float
    #: The baseline's time. Stored records have it under this name.
    stock_us: float
    #: The larger of the two timings' interquartile ranges.
    spread_us: float = 0.0

    def __post_init__(self) -> None:
        require_time(self.ours_us)
        require_time(self.stock_us)

    @classmethod
    def of(cls, ours: Timing, baseline: Timing) -> "Outcome":
        return cls(float(ours), float(baseline), max(ours.spread_us, baseline.spread_us))

    @property
    def is_won(self) -> bool:
        return self.ours_us + self.spread_us < self.stock_us

    @property
    def is_close(self) -> bool:
        """Whether ours is ahead, but by too little to win."""
        return self.ours_us <= self.stock_us and not self.is_won

    @property
    def saving_us(self) -> float:
        return self.stock_us - self.ours_us if self.is_won else 0.0

    def __str__(self) -> str:
        spread = f", spread {self.spread_us:.1f} us" if self.spread_us else ""
        return f"ours {self.ours_us:.1f} us, baseline {self.stock_us:.1f} us{spread}"


@dataclass(frozen=True)
class Route:
    """What runs for one range of M."""

    max_m: float
    #: None when the baseline runs.
    kernel: CUTLASSTemplateCaller | None
    outcome: Outcome | None = None
