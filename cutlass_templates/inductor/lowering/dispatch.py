"""How generated code reaches our kernels, or eager torch if a kernel cannot be had."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from cutlass_templates import compat, log, settings
from cutlass_templates.build import pool
from cutlass_templates.compat import ExternKernelChoice
from cutlass_templates.direct import operators  # noqa: F401  (defines those of ct.gemm)
from cutlass_templates.errors import (
    CantImplementError,
    CapturingError,
    OtherSizesError,
    TooFewSMsError,
)
from cutlass_templates.inductor import cache_artifacts
from cutlass_templates.inductor.autotune import baseline
from cutlass_templates.inductor.fallback import report_failure, warn_package_needs_python
from cutlass_templates.inductor.lowering import aoti, custom_ops, eager
from cutlass_templates.inductor.lowering.call_spec import (
    appends_of,
    kernels_of,
    loads_b_early,
    make_spec,
    task_of,
)
from cutlass_templates.inductor.task import Task
from cutlass_templates.runtime.append import Append, append_by_torch
from cutlass_templates.runtime.program import Program
from cutlass_templates.workload import recorder

__all__ = [
    "ACCUMULATING_OP",
    "APPENDING_OP",
    "FUSED_ONE_OP",
    "FUSED_OP",
    "PLAIN_CHOICE",
    "make_spec",
    "register_ops",
    "run_into",
    "task_of",
]

Runner = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


@cache
def programs_of(spec: str, device: torch.device) -> list[tuple[float, Program | None]]:
    """Pairs of the largest M and its built kernel, or None for the baseline."""
    found = kernels_of(spec, device)
    result = [(max_m, x.request._program.for_any_size if x else None) for max_m, x in found]
    if loads_b_early(spec):
        result = [(max_m, x and x.loading_b_early) for max_m, x in result]
    for build in [pool.submit(program.job) for _, program in result if program]:
        build.result()
    for kernel in (each for _, each in found if each):
        cache_artifacts.record(kernel)  # no pass has, if the graph is from Inductor's cache
    return result


def _runner(task: Task, program: Program | None, device: torch.device) -> Runner:
    if program is None:
        compiled = baseline.for_any_m(task.at(0), device)

        def as_typed(inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            with compat.DisableAutocast():  # an exported package may be called under it
                return compiled(*inputs)

        return as_typed

    def packing(inputs: Sequence[Any]) -> list[torch.Tensor]:
        results = task.empty_results(inputs)
        _into(program, task.operands.from_graph(inputs), task.outputs_in(results))
        return results

    task.operands.require_graph_format(device)
    if task.problem.format.packs_b and not task.packed:
        return lambda inputs: program(task.operands.from_graph(inputs))
    return packing if task.packed else program


@cache
def _runners(spec: str, device: torch.device) -> tuple[tuple[int, int], list[tuple[float, Runner]]]:
    """Where the inputs have M, and what runs up to each M."""
    task = task_of(spec)
    runners = [(m, _runner(task, x, device)) for m, x in programs_of(spec, device)]
    return task.operands.rows_at, runners


#: The specs whose kernels could not be built or launched in this process.
_abandoned: set[str] = set()
# A template that has just been registered may be the one that they lacked.
recorder.on_switch += [_abandoned.clear, programs_of.cache_clear, _runners.cache_clear]


def _abandon(spec: str, error: Exception) -> None:
    """The graph is compiled already, so it is too late for Inductor's own kernels."""
    if isinstance(error, TooFewSMsError | OtherSizesError | CapturingError):  # only this call
        log.warn_once(f"a compiled GEMM runs eagerly, since {error}", topic=type(error).__name__)
        return
    if settings.strict() or isinstance(error, torch.OutOfMemoryError):
        raise error
    report_failure(task_of(spec), error)
    _abandoned.add(spec)


def cutlass_fused(spec: str, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    if spec not in _abandoned:
        try:
            (position, dim), runners = _runners(spec, inputs[0].device)
            m = inputs[position].shape[dim]
            return next(run for max_m, run in runners if m <= max_m)(inputs)
        except Exception as error:
            _abandon(spec, error)
    task = task_of(spec)
    results = task.empty_results(inputs)
    eager.compute(task, inputs, task.outputs_in(results) if task.packed else results)
    return results


def cutlass_fused_one(spec: str, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    return cutlass_fused(spec, inputs)[0]


def _launched(
    spec: str, a: torch.Tensor, launch: Callable[[Program], Sequence[torch.Tensor]]
) -> Sequence[torch.Tensor] | None:
    """The results of our kernel for this A, or None if it has none that runs."""
    if spec not in _abandoned:
        try:
            program = next(x for max_m, x in programs_of(spec, a.device) if a.shape[-2] <= max_m)
            return launch(program) if program else None
        except Exception as error:
            _abandon(spec, error)
    return None


def _into(program: Program, inputs: Sequence[Any], outs: Sequence[torch.Tensor]) -> Any:
    program.plan(inputs, outs)(inputs, outs, are_fresh=True)
    return outs


def _appended(
    spec: str, inputs: Sequence[torch.Tensor], appends: Sequence[Append | None]
) -> Sequence[torch.Tensor]:
    results = _launched(spec, inputs[0], lambda x: x.plan(inputs, None).appending(inputs, appends))
    if results is None:
        append_by_torch(appends, results := cutlass_fused(spec, inputs))
    return results


def cutlass_appending(
    spec: str,
    inputs: Sequence[torch.Tensor],
    caches: Sequence[torch.Tensor],
    positions: Sequence[torch.Tensor],
) -> torch.Tensor:
    """Gives the result of the one sibling that has no cache."""
    dims = appends_of(spec)
    appends: list[Append | None] = [
        Append.along(dim, cache, at)
        for cache, at, dim in zip(caches, positions, filter(None, dims), strict=True)
    ]
    appends.insert(kept := dims.index(0), None)
    return _appended(spec, inputs, appends)[kept]


def cutlass_accumulating(
    spec: str, inputs: Sequence[torch.Tensor], totals: Sequence[torch.Tensor]
) -> None:
    """Stores each sibling's result in its total, which its epilogue also reads."""
    from_graph = task_of(spec).operands.from_graph
    if not _launched(spec, inputs[0], lambda x: _into(x, from_graph(inputs), totals)):
        for total, result in zip(totals, cutlass_fused(spec, inputs), strict=True):
            total.copy_(result)


def cutlass_gemm(*args: torch.Tensor, spec: str, out: torch.Tensor) -> None:
    """Takes the arguments of mm and bmm, or of addmm, whose bias comes first."""
    run_into(spec, (*args[-2:], *args[:-2]), (out,))


def run_into(
    spec: str, inputs: Sequence[Any], outs: Sequence[torch.Tensor], is_conditional: bool = False
) -> None:
    """For a spec of one kernel, and `outs` that overlap nothing. See `Program.conditional`."""
    if not _launched(
        spec, inputs[0], lambda x: _into(x.conditional if is_conditional else x, inputs, outs)
    ):
        eager.compute(task_of(spec), inputs, outs)


def _embedded(spec: str, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    if aoti.is_exporting(device := inputs[0].get_device()):
        try:
            return aoti.lower(spec, programs_of(spec, device), inputs, *args, **kwargs)
        except CantImplementError as error:
            warn_package_needs_python(task_of(spec).title, error)
    return None


def _embedded_one(spec: str, *args: Any, **kwargs: Any) -> Any:
    """The result that is not appended to a cache."""
    results = _embedded(spec, *args, **kwargs)
    return results and results[appends_of(spec).index(0) if len(results) > 1 else 0]


#: A plain GEMM, as one of Inductor's autotune choices.
PLAIN_CHOICE = ExternKernelChoice(cutlass_gemm)
FUSED_OP = custom_ops.define(
    "fused",
    "Tensor[]",
    cutlass_fused,
    lambda spec, x: task_of(spec).empty_results(x),
    embed=_embedded,
)
#: cpp_wrapper takes a list of one tensor for the tensor itself, and crashes.
FUSED_ONE_OP = custom_ops.define(
    "fused_one",
    "Tensor",
    cutlass_fused_one,
    lambda spec, x: task_of(spec).empty_results(x)[0],
    embed=_embedded_one,
)
APPENDING_OP = custom_ops.define(
    "appending",
    "Tensor",
    cutlass_appending,
    lambda spec, inputs, *_, **__: task_of(spec).empty_results(inputs)[appends_of(spec).index(0)],
    ", Tensor(a!)[] caches, Tensor[] positions",
    _embedded_one,
)
ACCUMULATING_OP = custom_ops.define(
    "accumulating", "()", cutlass_accumulating, lambda *_, **__: None, ", Tensor(a!)[] totals"
)


def register_ops() -> None:
    """Defines the operators that an exported package calls, if it does not hold all its kernels.

    Call it before such a package is loaded. A process that has compiled with us need not.
    """
    cache_artifacts.merge_loaded()  # importing this module has defined the operators
