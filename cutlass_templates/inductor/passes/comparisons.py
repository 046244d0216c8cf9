"""Whether a rewrite beats the baseline, and the smaller rewrites of its GEMMs."""

from dataclasses import dataclass

from cutlass_templates import log, settings
from cutlass_templates.inductor.autotune import precedents, selection
from cutlass_templates.inductor.autotune.precedents import Race
from cutlass_templates.inductor.autotune.selection import Selection
from cutlass_templates.inductor.autotune.subgraph import Subgraph
from cutlass_templates.inductor.fallback import falling_back
from cutlass_templates.inductor.passes import extraction
from cutlass_templates.inductor.passes.rewrite import Rewrite
from cutlass_templates.inductor.task import Task
from cutlass_templates.tune import loop

#: For each call of a rewrite, the sizes that get kernels for other values too.
_Symbolic = list[frozenset[str]]
#: The least that a kernel takes of its stream.
_LAUNCH_US = 1.0
#: Up to this time, our kernels' timings repeat to within a launch, and the baseline's picks do not.
_SHORT_US = 20.0


def _all_smaller(rewrite: Rewrite) -> list[Rewrite]:
    return [x for each in rewrite.smaller for x in (each, *_all_smaller(each))]


def tunes_rivals() -> bool:
    return settings.effort() in ("default", "max")


def rivals(rewrite: Rewrite) -> list[Rewrite]:
    """The smaller rewrites that it must beat, and theirs.

    A frozen cache is asked if it has them, at any effort, as it may lack the loser's other sizes.
    """
    found = [] if rewrite.calls[0].task.is_forced else _all_smaller(rewrite)
    if not settings.frozen():
        return found if tunes_rivals() else []
    templates = (x.task.template(x.device) for each in found for x in each.calls)
    return found if all(map(loop.stored, templates)) else []


def _subgraph_of(rewrite: Rewrite) -> Subgraph | None:
    """None for a rewrite that is taken with no timing."""
    return None if rewrite.calls[0].task.is_forced else extraction.extract(rewrite)


def _race_in(rewrite: Rewrite, subgraph: Subgraph | None) -> Race:
    own = Race(tuple(x.task for x in rewrite.calls), rewrite.calls[0].device, subgraph)
    return precedents.standing_for(own, [x.symbolic for x in rewrite.calls])


def race_of(rewrite: Rewrite) -> Race:
    return _race_in(rewrite, _subgraph_of(rewrite))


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


def _select(
    rewrite: Rewrite, subgraph: Subgraph | None, symbolic: _Symbolic, effort: str | None
) -> Won | str:
    first, reasons = rewrite.calls[0], list[str]()
    with falling_back(first.task, reasons):
        race = _race_in(rewrite, subgraph)
        task, device = race.tasks[0], race.device
        found = selection.decide(
            task, symbolic[0], device, race.subgraph, race.against, first.bounds, effort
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
        #: The tasks that will probably be tuned in full. Such a rival gets no narrower search.
        self.likely: set[Task] = set()
        self._known: dict[object, Won | str] = {}

    def _selections(
        self, rewrite: Rewrite, *, is_rival: bool = False, for_any_m: bool = False
    ) -> Won | str:
        """A rival gets a narrower search. If it wins, it is proposed later in its own right."""
        subgraph = _subgraph_of(rewrite)
        is_narrow = is_rival and rewrite.calls[0].task not in self.likely
        effort = selection.narrower_effort() if is_narrow else None
        symbolic = [x.symbolic if for_any_m else x.symbolic - {"m"} for x in rewrite.calls]
        calls = ((x.task, x.symbolic, x.bounds, x.device) for x in rewrite.calls)
        if (key := (subgraph, effort or settings.effort(), *symbolic, *calls)) not in self._known:
            self._known[key] = _select(rewrite, subgraph, symbolic, effort)
        return self._known[key]

    def _smaller_saving_us(self, rewrite: Rewrite) -> float:
        return sum(
            max(_saving_us(self._selections(x, is_rival=True)), self._smaller_saving_us(x))
            for x in rewrite.smaller
        )

    def _loss_to_smaller(self, rewrite: Rewrite, is_rival: bool = False) -> str | None:
        """By the timings at the size in hand, so that no other M is tuned for the loser."""
        own = self._selections(rewrite, is_rival=is_rival)
        if isinstance(own, str) and "m" not in rewrite.calls[0].symbolic:
            return own
        own_us, smaller_us = _saving_us(own), self._smaller_saving_us(rewrite)
        if own_us + rewrite.allowance_us >= smaller_us:
            return None
        if isinstance(own, str):
            return own
        only, *others = rewrite.smaller
        is_ahead = not others and own.is_within_a_launch_of(self._selections(only, is_rival=True))
        if is_ahead and not (only.smaller and self._loss_to_smaller(only, is_rival=True)):
            return None
        return (
            f"a smaller fusion saves {smaller_us:.1f} us, "
            f"and {rewrite.calls[0].task} only {own_us:.1f} us"
        )

    def decide(self, rewrite: Rewrite) -> Won | str:
        """The kernels of each call, or else the reason why the rewrite is not taken."""
        reason = self._loss_to_smaller(rewrite) if rivals(rewrite) else None
        return reason or self._selections(rewrite, for_any_m=True)
