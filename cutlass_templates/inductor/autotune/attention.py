"""Checks and times a rewrite of attention, which has no kernel of ours."""

import torch

from cutlass_templates import settings
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.autotune import baseline, benchmark, contenders
from cutlass_templates.inductor.autotune.outcome import Outcome
from cutlass_templates.inductor.autotune.subgraph import Subgraph
from cutlass_templates.inductor.task import sum_order_for

#: The two sides may split their sums differently, and so differ by a few roundings to 16 bits.
_MAX_DISTANCE = 0.02


def _require_agreement(subgraph: Subgraph, inputs: list[torch.Tensor], most: float) -> None:
    (expected,) = subgraph.function("before", inputs[0].device)(*inputs)
    try:
        (found,) = subgraph.function("after", inputs[0].device)(*inputs)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise CantImplementError(f"its kernel refuses fewer heads of K and V ({reason})") from error
    if not (found - expected).float().norm() <= most * expected.float().norm():
        raise CantImplementError("its kernel gives another result for fewer heads of K and V")


def compare(subgraph: Subgraph, device: torch.device, is_training: bool) -> Outcome | None:
    """None where no timing may decide. Raises CantImplementError if the sides do not agree.

    In training they must have the same bits, since backward may compute the other one again.
    """
    with baseline.real_tensors(device):
        inputs = contenders.subgraph_inputs(subgraph, device)
        _require_agreement(subgraph, inputs, 0 if is_training else _MAX_DISTANCE)
        if settings.frozen() or settings.force() or sum_order_for(inputs[0].dtype) != "any":
            return None
        after = subgraph.function("after", device)
        sides = contenders.beside_baseline(after, subgraph, inputs, device)
        return benchmark.outcome_of(sides, sides.compile_baseline(), is_inductors=True)
