"""The two sides of a comparison, as functions, and inputs to time them on."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from cutlass_templates.bench.inputs import cut, make_inputs, timing_sets
from cutlass_templates.bench.timer import set_count, tensor_bytes
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.compat import config
from cutlass_templates.inductor.autotune import baseline
from cutlass_templates.inductor.autotune.outcome import Route
from cutlass_templates.inductor.autotune.subgraph import (
    Subgraph,
    result_count,
    structured_inputs,
)
from cutlass_templates.inductor.autotune.subgraph_text import GraphInput
from cutlass_templates.inductor.lowering import call_spec, dispatch
from cutlass_templates.inductor.task import Task
from cutlass_templates.runtime import driver
from cutlass_templates.tune import api
from cutlass_templates.tune.gpu_benchmarker import contender
from cutlass_templates.workload.row import BASELINE_OPTIONS

#: Inductor's patterns have already run on a post-grad graph, and must not change a piece of it.
_AS_IT_STANDS: dict[str, Any] = {"pattern_matcher": False}
#: The baselines of the graph in hand that `start_kernels` has compiled, until each is timed.
_compiled_ahead: dict[tuple[object, ...], baseline.Baseline] = {}
drop_compiled_ahead = _compiled_ahead.clear


@dataclass(frozen=True)
class Contenders:
    ours: Callable[..., Any]
    #: Compiles the baseline, under any further options.
    compile_baseline: Callable[..., baseline.Baseline]
    sets: list[Sequence[Any]]


def with_one_weight(inputs: Sequence[Any]) -> list[Any]:
    """The inputs of a gated pair, with its weights moved into the two halves of one."""
    a, gate, up, *rest = inputs
    is_k_major = gate.stride(-2) == 1
    whole = torch.cat([gate.mT, up.mT], -2).mT if is_k_major else torch.cat([gate, up], -1)
    return [a, *whole.chunk(2, -1), *rest]


def as_in_a_graph(task: Task, inputs: Sequence[Any]) -> Sequence[Any]:
    return with_one_weight(inputs) if task.is_stacked else task.operands.to_graph(inputs)


def _task_inputs(task: Task, device: torch.device) -> Sequence[Any]:
    whole = make_inputs(task.problem, device)
    return as_in_a_graph(task, cut(task.problem.inputs, whole, task.siblings))


def of_task(task: Task, ours: CUTLASSTemplateCaller, device: torch.device) -> Contenders:
    """For a task with no graph, such as a row that a user wrote. Its baseline is rebuilt."""
    sets = [as_in_a_graph(task, x) for x in timing_sets(task.problem, device, task.siblings)]
    kernel = contender(ours)
    return Contenders(
        lambda *inputs: kernel(*task.operands.from_graph(inputs)),
        partial(baseline.as_compiled, task, sets[0]),
        sets,
    )


def _random(wanted: GraphInput, depth: int, generator: torch.Generator) -> torch.Tensor:
    """The bits that flip decide the power drawn, so floats are normal, and int8 has its range.

    A weight is scaled by its product's `depth`, so that activations take their usual branches.
    """
    device = generator.device
    span = 1 + sum((n - 1) * step for n, step in zip(wanted.shape, wanted.strides, strict=True))
    dtype = wanted.dtype if wanted.dtype in (torch.bfloat16, torch.float32) else torch.float16
    draft = torch.empty(span if all(wanted.shape) else 0, dtype=dtype, device=device)
    if wanted.dtype.is_floating_point:
        draft.normal_(std=depth**-0.5 if wanted.dtype.itemsize > 1 else 1, generator=generator)
    elif depth > 1 and wanted.dtype in (torch.uint8, torch.int32):  # packed codes
        codes = torch.empty(len(draft) * wanted.dtype.itemsize, dtype=torch.uint8, device=device)
        draft = codes.random_(generator=generator).view(wanted.dtype)
    else:
        draft.random_(*((-127, 128) if wanted.dtype == torch.int8 else (0, 2)), generator=generator)
    stored = draft.to(wanted.device_beside(device), wanted.dtype)
    return stored.as_strided(wanted.shape, wanted.strides)


def subgraph_inputs(subgraph: Subgraph, device: torch.device, seed: int = 0) -> list[torch.Tensor]:
    generator = torch.Generator(device).manual_seed(seed)
    depths = subgraph.weight_depths
    values = {k: _random(x, depths.get(k, 1), generator) for k, x in subgraph.inputs.items()}
    for name, height in subgraph.table_heights.items():
        if name in values:
            values[name].random_(height, generator=generator)
    for task, names in subgraph.calls:
        if structured := structured_inputs(task, names):
            valid = _task_inputs(task, device)
            for position, name in structured.items():
                values[name].copy_(valid[position].view(values[name].shape))
    return list(values.values())


def _options(subgraph: Subgraph) -> dict[str, Any]:
    """A GEMV's baseline is itself a reduction, so that one is tuned in full."""
    has_gemv = any(task.problem.m == 1 or task.problem.n == 1 for task, _ in subgraph.calls)
    return _AS_IT_STANDS | ({} if has_gemv else baseline.without_serial_searches())


def _key(subgraph: Subgraph, device: torch.device) -> tuple[object, ...]:
    return subgraph, device, *(getattr(config, name) for name in BASELINE_OPTIONS)


def _compiled_before(
    subgraph: Subgraph, inputs: Sequence[Any], device: torch.device, **options: Any
) -> baseline.Baseline:
    if not options and (compiled := _compiled_ahead.pop(_key(subgraph, device), None)):
        return compiled
    before = subgraph.function("before", device)
    return baseline.nested_compile(before, inputs, **_options(subgraph) | options)


def _after(
    subgraph: Subgraph, specs: Mapping[Task, str], device: torch.device
) -> Callable[..., Any]:
    def run(task: Task, inputs: Sequence[torch.Tensor]) -> Any:
        operator = dispatch.FUSED_ONE_OP if result_count(task) == 1 else dispatch.FUSED_OP
        return operator(specs[task], inputs)

    return subgraph.function("after", device, run)


def of_subgraph(
    subgraph: Subgraph, first: CUTLASSTemplateCaller, device: torch.device
) -> Contenders:
    """`first` is the kernel of its first call."""
    tasks = [task for task, _ in subgraph.calls]
    kernels = [first, *(api.tuned(each.template(device), device) for each in tasks[1:])]
    specs = {
        task: dispatch.make_spec(task, [Route(math.inf, kernel)])
        for task, kernel in zip(tasks, kernels, strict=True)
    }

    # A later call is judged as it runs in its layer, where it loads its weights behind the first.
    specs |= {task: call_spec.with_early_b(specs[task]) for task in tasks if task != tasks[0]}

    inputs, after = subgraph_inputs(subgraph, device), _after(subgraph, specs, device)
    if subgraph.needs_inductor:
        after = baseline.nested_compile(after, inputs, **_options(subgraph))
    return beside_baseline(after, subgraph, inputs, device)


def beside_baseline(
    after: Callable[..., Any], subgraph: Subgraph, inputs: Sequence[Any], device: torch.device
) -> Contenders:
    """`after` runs the subgraph as it is rewritten."""
    set_bytes = tensor_bytes([*inputs, *after(*inputs)])
    count = set_count(set_bytes, driver.describe(device.index).l2_bytes)
    sets: list[Sequence[Any]] = [inputs]
    sets += [subgraph_inputs(subgraph, device, seed) for seed in range(1, count)]
    return Contenders(after, partial(_compiled_before, subgraph, inputs, device), sets)


def start_search(subgraph: Subgraph, device: torch.device) -> None:
    """Hands Triton's candidates for a later comparison to Inductor's workers."""
    inputs = subgraph_inputs(subgraph, device)
    baseline.lower_only(partial(_compiled_before, subgraph, inputs, device))


def start_kernels(subgraph: Subgraph, device: torch.device, has_search: bool) -> None:
    """Hands them the pointwise kernels and reductions. A search would have to end first."""
    inputs = subgraph_inputs(subgraph, device)
    if not has_search:
        compile_with = partial(_compiled_before, subgraph, inputs, device)
        _compiled_ahead[_key(subgraph, device)] = baseline.without_waiting(compile_with)
    if subgraph.needs_inductor:
        specs = {task: dispatch.make_spec(task, ()) for task, _ in subgraph.calls}
        after = _after(subgraph, specs, device)
        baseline.generate_only(
            partial(baseline.nested_compile, after, inputs, **_options(subgraph))
        )
