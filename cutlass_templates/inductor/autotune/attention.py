"""Checks and times a rewrite of attention, which has no kernel of ours."""

from collections.abc import Callable

import torch

from cutlass_templates import settings
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.autotune import baseline, benchmark, contenders
from cutlass_templates.inductor.autotune.outcome import Outcome
from cutlass_templates.inductor.autotune.subgraph import Subgraph
from cutlass_templates.inductor.fallback import falling_back
from cutlass_templates.inductor.graph import masks
from cutlass_templates.inductor.report import Decision
from cutlass_templates.inductor.task import sum_order_for

#: The two sides may split their sums differently, and so differ by a few roundings to 16 bits.
_MAX_DISTANCE = 0.02


def _require_agreement(
    subgraph: Subgraph, inputs: list[torch.Tensor], most: float, change: str
) -> None:
    expected = subgraph.function("before", inputs[0].device)(*inputs)
    try:
        found = subgraph.function("after", inputs[0].device)(*inputs)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise CantImplementError(f"its kernel refuses {change} ({reason})") from error
    for ours, theirs in zip(found, expected, strict=True):
        if not (ours - theirs).float().norm() <= most * theirs.float().norm():
            raise CantImplementError(f"its kernel gives another result for {change}")


def require_replaceable(dropout: object, dtype: torch.dtype) -> None:
    """For a rewrite of a mask, after which another kernel runs."""
    if dropout:
        raise CantImplementError("it has dropout")
    if sum_order_for(dtype) != "any":
        raise CantImplementError("the order of sums is fixed, and its mask may change that")


def compare(
    subgraph: Subgraph, device: torch.device, change: str, needs_same_bits: bool = False
) -> Outcome | None:
    """None where no timing may decide. Raises CantImplementError if the sides do not agree."""
    with baseline.real_tensors(device):
        inputs = contenders.subgraph_inputs(subgraph, device)
        _require_agreement(subgraph, inputs, 0 if needs_same_bits else _MAX_DISTANCE, change)
        if settings.frozen() or settings.force() or sum_order_for(inputs[0].dtype) != "any":
            return None
        after = subgraph.function("after", device)
        sides = contenders.beside_baseline(after, subgraph, inputs, device)
        return benchmark.outcome_of(sides, sides.compile_baseline(), is_inductors=True)


def _write(mask: masks.Mask, bias: torch.Tensor) -> None:
    sizes = [size if step else 1 for size, step in zip(bias.shape, bias.stride(), strict=True)]
    stored = bias.as_strided(sizes, bias.stride())
    if mask is masks.Mask.FULL:
        stored.zero_()
    else:
        stored.copy_(stored.new_full(sizes[-2:], masks.HIDDEN).triu(1))


def compare_unmasked(subgraph: Subgraph, mask: masks.Mask, device: torch.device) -> Outcome | None:
    """As `compare`, for a subgraph whose first input is that mask. Both sides are library calls."""
    with baseline.real_tensors(device):
        inputs = contenders.subgraph_inputs(subgraph, device)
        _write(mask, inputs[0])
        _require_agreement(subgraph, inputs, _MAX_DISTANCE, "a call with no mask")
        if settings.frozen() or settings.force():
            return None
        after = subgraph.function("after", device)
        sides = contenders.beside_baseline(after, subgraph, inputs, device)
        for each in sides.sets[1:]:
            _write(mask, each[0])
        return benchmark.outcome_of(sides, subgraph.function("before", device), is_inductors=False)


def decide(title: str, dropped: str, comparison: Callable[[], Outcome | None]) -> Decision:
    """Whether attention runs without what is `dropped`."""
    notes: list[str] = []
    with falling_back(title, notes):
        if (outcome := comparison()) is None:
            return Decision(gemm=title, dropped=dropped)
        if outcome.is_won:
            return Decision(
                gemm=title, dropped=dropped, ours_us=outcome.ours_us, stock_us=outcome.stock_us
            )
        notes.append(f"it is no faster without {dropped}: {outcome}")
    return Decision(gemm=title, notes=tuple(notes))
