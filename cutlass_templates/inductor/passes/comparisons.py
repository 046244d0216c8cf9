"""Whether a rewrite beats the baseline, and the smaller rewrites of its GEMMs."""

from dataclasses import dataclass

from cutlass_templates import log
from cutlass_templates.inductor.autotune import precedents, selection
from cutlass_templates.inductor.autotune.precedents import Race
from cutlass_templates.inductor.autotune.selection import Selection
from cutlass_templates.inductor.autotune.subgraph import Subgraph
from cutlass_templates.inductor.fallback import falling_back
from cutlass_templates.inductor.passes import extraction
from cutlass_templates.inductor.passes.rewrite import Rewrite

#: For each call of a rewrite, the sizes that get kernels for other values too.
_Symbolic = list[frozenset[str]]
#: The least that a kernel takes of its stream.
_LAUNCH_US = 1.0
#: Up to this time, our kernels' timings repeat to within a launch, and the baseline's picks do not.
_SHORT_US = 20.0


def subgraph_of(rewrite: Rewrite) -> Subgraph | None:
    """None for a rewrite that is taken with no timing."""
    return None if rewrite.calls[0].task.is_forced else extraction.extract(rewrite)


def race_of(rewrite: Rewrite, subgraph: Subgraph | None) -> Race:
    own = Race(tuple(x.task for x in rewrite.calls), rewrite.calls[0].device, subgraph)
    return precedents.standing_for(own, [x.symbolic for x in rewrite.calls])


@dataclass(frozen=True)
class Won:
    race: Race
    #: One for each call.
    selections: list[Selection]
    #: At the rewrite's own sizes.
    saving_us: float

    def is_within_a_launch_of(self, smaller: "Won | str") -> bool:
        """Whether a kernel for the work that `smaller` leaves out would put that one behind."""
        if isinstance(smaller, str) or not (subgraph := smaller.race.subgraph):
            return False
        own, other = self.selections[0].outcome, smaller.selections[0].outcome
        if not (own and own.is_won and other) or subgraph.needs_inductor:
            return False
        return own.ours_us <= min(_SHORT_US, other.ours_us + _LAUNCH_US)


def _select(rewrite: Rewrite, subgraph: Subgraph | None, symbolic: _Symbolic) -> Won | str:
    first, reasons = rewrite.calls[0], list[str]()
    with falling_back(first.task, reasons):
        race = race_of(rewrite, subgraph)
        task, device = race.tasks[0], race.device
        found = selection.decide(
            task, symbolic[0], device, race.subgraph, race.against, first.bounds
        )
        precedents.remember(race)
        if found.routes:
            rest = (
                selection.decide(each, own, device, against=None, bounds=call.bounds)
                for each, own, call in [*zip(race.tasks, symbolic, rewrite.calls, strict=True)][1:]
            )
            share = precedents.work(first.task) / precedents.work(task)
            return Won(
                race, [found, *rest], share * found.outcome.saving_us if found.outcome else 0
            )
        assert found.outcome
        why = "our gain is within the noise" if found.outcome.is_close else "the baseline is faster"
        reasons.append(f"{why} at {task}: {found.outcome}")
        log.logger().info("%s", reasons[0])
    return reasons[0]


def _saving_us(found: Won | str) -> float:
    return 0.0 if isinstance(found, str) else found.saving_us


class Comparisons:
    """Those of one graph. A loss or a failure is met once, not once a layer."""

    def __init__(self) -> None:
        self._known: dict[object, Won | str] = {}

    def _selections(self, rewrite: Rewrite, for_any_m: bool = False) -> Won | str:
        subgraph = subgraph_of(rewrite)
        symbolic = [x.symbolic if for_any_m else x.symbolic - {"m"} for x in rewrite.calls]
        calls = ((x.task, x.symbolic, x.bounds, x.device) for x in rewrite.calls)
        if (key := (subgraph, *symbolic, *calls)) not in self._known:
            self._known[key] = _select(rewrite, subgraph, symbolic)
        return self._known[key]

    def _smaller_saving_us(self, rewrite: Rewrite) -> float:
        return sum(
            max(_saving_us(self._selections(x)), self._smaller_saving_us(x))
            for x in rewrite.smaller
        )

    def _loss_to_smaller(self, rewrite: Rewrite) -> str | None:
        """By the timings at the size in hand, so that no other M is tuned for the loser."""
        own = self._selections(rewrite)
        if isinstance(own, str) and "m" not in rewrite.calls[0].symbolic:
            return own
        own_us, smaller_us = _saving_us(own), self._smaller_saving_us(rewrite)
        if own_us + rewrite.allowance_us >= smaller_us:
            return None
        if isinstance(own, str):
            return own
        only, *others = rewrite.smaller
        is_ahead = not others and own.is_within_a_launch_of(self._selections(only))
        if is_ahead and not (only.smaller and self._loss_to_smaller(only)):
            return None
        return (
            f"a smaller fusion saves {smaller_us:.1f} us, "
            f"and {rewrite.calls[0].task} only {own_us:.1f} us"
        )

    def decide(self, rewrite: Rewrite) -> Won | str:
        """The kernels of each call, or else the reason why the rewrite is not taken."""
        has_rivals = rewrite.smaller and not rewrite.calls[0].task.is_forced
        reason = self._loss_to_smaller(rewrite) if has_rivals else None
        return reason or self._selections(rewrite, for_any_m=True)
