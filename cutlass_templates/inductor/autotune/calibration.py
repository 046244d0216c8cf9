"""Our time in Inductor's autotune table, on the scale of the rows that the baseline has there.

Inductor's timer counts the host's share of a short call, and times one row after another as the
clock drifts. So we take the time of one of its rows, and scale it by the ratio that our own
benchmarker finds between that row and our kernel.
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
    row: Any
    inputs: Tensors
    out: torch.Tensor


def cublas_among(rows: Sequence[Any]) -> list[Any]:
    return [row for row in rows if isinstance(row, ExternKernelCaller)]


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


def _rematch(best: _Timed, ours: Callable[..., Any], inputs: Tensors) -> Outcome:
    row, copies = best.row, _cold_copies([*inputs, *best.inputs])

    def stock(index: int, *_: torch.Tensor) -> Any:
        own = copies[index][len(inputs) :]
        if isinstance(row, SubgraphChoiceCaller):
            return compat.call_subgraph_choice(row, own)
        return row.bmreq.make_run_fn(*own, out=best.out)()  # it is bound to the current stream

    sets = [(index, *each[: len(inputs)]) for index, each in enumerate(copies)]
    try:
        times = measure({"ours": lambda _, *own: ours(*own), "stock": stock}, sets)
    finally:
        if isinstance(row, TritonTemplateCaller):
            row.bmreq.cleanup_run_fn()
    return Outcome(float(times["ours"]), float(times["stock"]))


class BaselineChoices:
    """Notes what Inductor finds for the baseline's rows, which it times before ours."""

    def __init__(self, against_cublas: Outcome | None) -> None:
        self._against_cublas = against_cublas
        self._cublas_ms: list[float] = []
        self._best: _Timed | None = None

    def watch(self, rows: Sequence[Any]) -> None:
        for row in rows:
            if isinstance(row, ExternKernelCaller | TritonTemplateCaller | SubgraphChoiceCaller):
                row.benchmark = partial(self._note, row, row.benchmark)

    def _note(
        self, row: Any, benchmark: Callable[..., float], *inputs: torch.Tensor, out: torch.Tensor
    ) -> float:
        ms = benchmark(*inputs, out=out)
        if cublas_among([row]):
            self._cublas_ms.append(ms)
        if self._best is None or ms < self._best.ms:
            self._best = _Timed(ms, row, inputs, out)
        return ms

    def our_ms(self, name: str, ours: Callable[..., Any], inputs: Tensors) -> float | None:
        """From a race with the best row, or else with cuBLAS. None if there can be neither."""
        best, self._best = self._best, None  # it holds Inductor's tensors
        if best and not cublas_among([best.row]) and not settings.frozen():
            with falling_back(name, []), returning_memory():
                outcome = _rematch(best, ours, inputs)
                log.logger().info("%s meets %s: %s", name, best.row.name, outcome)
                return best.ms * outcome.ours_us / outcome.stock_us
        if (stored := self._against_cublas) and self._cublas_ms:
            return min(self._cublas_ms) * stored.ours_us / stored.stock_us
        return None
