"""What `ct.compare` found, and how it is shown."""

from collections.abc import Mapping
from dataclasses import dataclass

from cutlass_templates.bench.timer import Timing
from cutlass_templates.inductor.report import Report, saved_us

EAGER, COMPILE, MAX_AUTOTUNE, OURS = "eager", "torch.compile", "max-autotune", "cutlass"


@dataclass(frozen=True, kw_only=True)
class Run:
    #: Of one step.
    time_us: Timing
    #: The most that one step allocates, beyond the model and its arguments.
    peak_bytes: int
    first_call_s: float
    #: The relative L2 error of the worst output. None where the draws differ from the reference's.
    error: float | None
    #: The same for the worst gradient, in a training step.
    gradient_error: float | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    device: str
    is_training: bool
    #: By name: "eager", "torch.compile", "max-autotune" and "cutlass".
    runs: Mapping[str, Run]
    #: Our run's time on the GPU, in "our kernels", "other GEMMs", "attention" and "the rest".
    breakdown_us: Mapping[str, float]
    #: What `ct.report()` says of this model.
    report: Report
    #: How the times and the errors were taken.
    notes: tuple[str, ...]

    @property
    def baseline(self) -> str:
        """The faster of plain torch.compile and max-autotune."""
        return min((COMPILE, MAX_AUTOTUNE), key=lambda name: self.runs[name].time_us)

    @property
    def speedup(self) -> float:
        return self.runs[self.baseline].time_us / self.runs[OURS].time_us

    def __repr__(self) -> str:
        errors = ["error", "gradient error"][: 1 + self.is_training]
        rows = [["", "time us", "speed", "peak MB", "first call s", *errors]]
        for name, run in self.runs.items():
            speed = self.runs[self.baseline].time_us / run.time_us
            found = ("-" if x is None else f"{x:.1e}" for x in (run.error, run.gradient_error))
            cells = [f"{run.time_us:.1f}", f"{speed:.2f}x", f"{run.peak_bytes / 1e6:.0f}"]
            rows.append([name, *cells, f"{run.first_call_s:.1f}", *found][: len(rows[0])])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in rows
        ]
        total_us = sum(self.breakdown_us.values())
        shares = (f"{kind} {us / (total_us or 1):.0%}" for kind, us in self.breakdown_us.items())
        gain_us = self.runs[self.baseline].time_us - self.runs[OURS].time_us
        claimed_us = saved_us(self.report)
        return "\n".join(
            [
                f"{'A training step' if self.is_training else 'A forward pass'} on {self.device}",
                *table,
                f"{OURS} runs at {self.speedup:.2f}x the baseline, which is {self.baseline}.",
                f"It saves {gain_us:.0f} us, and the report's timings add up to {claimed_us:.0f}.",
                f"Its time on the GPU: {', '.join(shares)}.",
                *self.notes,
            ]
        )
