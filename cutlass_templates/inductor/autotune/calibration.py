"""Our time among Inductor's autotune choices, on the scale of its own.

Inductor's timer counts the host's share of a short call, and times one choice after another as the
clock drifts. So we take the time of its best choice, and scale it by the ratio that our own
benchmarker finds between that choice and our kernel.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from cutlass_templates import compat, log, settings
from cutlass_templates.bench.neighbours import returning_memory
from cutlass_templates.bench.timer import measure, set_count
from cutlass_templates.compat import ExternKernelCaller, SubgraphChoiceCaller, TritonTemplateCaller
from cutlass_templates.inductor.autotune.outcome import Outcome
from cutlass_templates.inductor.fallback import falling_back
from cutlass_templates.runtime import driver

Tensors = Sequence[torch.Tensor]


class _Timed(NamedTuple):
    ms: float
    choice: Any
    inputs: Tensors
    out: torch.Tensor


def cublas_among(choices: Sequence[Any]) -> list[Any]:
    return [choice for choice in choices if isinstance(choice, ExternKernelCaller)]


def _cold_copies(tensors: Tensors) -> list[Tensors]:
    """Whole storages are copied, since a Triton kernel adds the offset of a view itself."""
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors}
    l2_bytes = driver.describe(tensors[0].device.index).l2_bytes
    result = [tensors]
    for _ in range(1, set_count(sum(x.nbytes() for x in storages.values()), l2_bytes)):
        twins = {address: storage.clone() for address, storage in storages.items()}
        result.append(
            [
                x.new_empty(0).set_(
                    twins[x.untyped_storage().data_ptr()], x.storage_offset(), x.shape, x.stride()
                )
                for x in tensors
            ]
        )
    return result


def _time_beside(best: _Timed, ours: Callable[..., Any], inputs: Tensors) -> Outcome:
    choice, copies = best.choice, _cold_copies([*inputs, *best.inputs])

    def theirs(index: int, *_: torch.Tensor) -> Any:
        own = copies[index][len(inputs) :]
        if isinstance(choice, SubgraphChoiceCaller):
            return compat.call_subgraph_choice(choice, own)
        return choice.bmreq.make_run_fn(*own, out=best.out)()  # it is bound to the current stream

    sets = [(index, *each[: len(inputs)]) for index, each in enumerate(copies)]
    try:
        times = measure({"ours": lambda _, *own: ours(*own), "theirs": theirs}, sets)
    finally:
        if isinstance(choice, TritonTemplateCaller):
            choice.bmreq.cleanup_run_fn()
    return Outcome.of(times["ours"], times["theirs"])


class BaselineChoices:
    """Notes what Inductor finds for the baseline's choices, which it times before ours."""

    def __init__(self, against_cublas: Outcome | None) -> None:
        #: Against the best choice once it is known, and until then against cuBLAS.
        self.outcome = self._against_cublas = against_cublas
        self._cublas_ms: list[float] = []
        self._best: _Timed | None = None

    def watch(self, choices: Sequence[Any]) -> None:
        for choice in choices:
            if isinstance(choice, ExternKernelCaller | TritonTemplateCaller | SubgraphChoiceCaller):
                choice.benchmark = partial(self._note, choice, choice.benchmark)

    def _note(
        self, choice: Any, benchmark: Callable[..., float], *inputs: torch.Tensor, out: torch.Tensor
    ) -> float:
        ms = benchmark(*inputs, out=out)
        if cublas_among([choice]):
            self._cublas_ms.append(ms)
        if self._best is None or ms < self._best.ms:
            self._best = _Timed(ms, choice, inputs, out)
        return ms

    def our_ms(self, name: str, ours: Callable[..., Any], inputs: Tensors) -> float | None:
        """From a comparison with the best choice, or else with cuBLAS. None with neither."""
        best, self._best = self._best, None  # it holds Inductor's tensors
        if best and not cublas_among([best.choice]) and not settings.frozen():
            with falling_back(name, []), returning_memory():
                self.outcome = outcome = _time_beside(best, ours, inputs)
                log.logger().info("%s meets %s: %s", name, best.choice.name, outcome)
                return best.ms * outcome.ours_us / outcome.stock_us
        if (stored := self._against_cublas) and self._cublas_ms:
            return min(self._cublas_ms) * stored.ours_us / stored.stock_us
        return None
