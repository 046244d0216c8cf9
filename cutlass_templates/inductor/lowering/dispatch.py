"""How generated code reaches our kernels.

A call carries a spec: a string that describes its task and its kernels in full. So code from
Inductor's cache, or from an exported package, works in a new process, which loads each binary or
builds it again.
"""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

import torch

from cutlass_templates import compat, log, settings
from cutlass_templates.build import pool
from cutlass_templates.codegen.families.registry import FAMILIES, family_of
from cutlass_templates.compat import (
    ExternKernelChoice,
    config,
    extern_kernels,
    pytree,
    register_lowering,
)
from cutlass_templates.errors import CantImplementError, InvalidInputError, TooFewSMsError
from cutlass_templates.inductor.autotune import baseline
from cutlass_templates.inductor.autotune.outcome import Route
from cutlass_templates.inductor.fallback import report_failure
from cutlass_templates.inductor.lowering import eager
from cutlass_templates.inductor.task import Task
from cutlass_templates.runtime import cusparselt, driver
from cutlass_templates.runtime.isolation import trials
from cutlass_templates.runtime.program import Program

#: Exported packages hold specs, so every later release must read this format.
FORMAT = 1
_UNNAMED_FAMILY = "cute"

Runner = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


def _family_field(config: object) -> dict[str, str]:
    name = family_of(config).name
    return {} if name == _UNNAMED_FAMILY else {"family": name}


def make_spec(task: Task, routes: Sequence[Route]) -> str:
    """Kernels' names are hashes of their source, so Inductor's stored timings cannot go stale."""
    listed = [
        {
            "max_m": None if route.max_m == math.inf else route.max_m,
            "kernel": route.kernel
            and {
                "name": route.kernel.name,
                **_family_field(route.kernel.config),
                "config": asdict(route.kernel.config),
                "runtime_args": dict(route.kernel.runtime_args),
            },
        }
        for route in routes
    ]
    text = json.dumps({"format": FORMAT, **task.to_json(), "routes": listed}, separators=(",", ":"))
    return text.replace('"', "'")  # cpp_wrapper puts it between double quotes as it is


@contextlib.contextmanager
def _reading(spec: str) -> Iterator[dict[str, Any]]:
    """A spec may come from a file, so whatever its fields cause is reported as damage."""
    try:
        data = json.loads(spec.replace("'", '"'))
        if data["format"] > FORMAT:
            raise CantImplementError(
                "this model was compiled by a later cutlass-templates; upgrade it"
            )
        yield data
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InvalidInputError(
            f"a call in this compiled model is damaged ({error!r}); compile it again"
        ) from error


@cache
def task_of(spec: str) -> Task:
    with _reading(spec) as data:
        return Task.from_json(data)


@cache
def programs_of(spec: str, device: torch.device) -> list[tuple[float, Program | None]]:
    """Pairs of the largest M and its built kernel, or None for the baseline."""
    task, gpu = task_of(spec), driver.describe(device.index)
    result = []
    with _reading(spec) as data:
        for route in data["routes"]:
            program = None
            if kernel := route["kernel"]:
                family = FAMILIES[kernel.get("family", _UNNAMED_FAMILY)]
                caller = family.template(task.problem, gpu, task.siblings).generate(
                    family.config_type(**kernel["config"]), **kernel["runtime_args"]
                )
                program = caller.request._program.for_any_size
                trials.vouch(program.job)
            result.append((route["max_m"] or math.inf, program))
        if max(max_m for max_m, _ in result) != math.inf:
            raise ValueError("it has no route for a large M")
    for build in [pool.submit(program.job) for _, program in result if program]:
        build.result()
    return result


def _runner(task: Task, program: Program | None, device: torch.device) -> Runner:
    if program is None:
        stock = baseline.for_any_m(task.at(0), device)

        def as_typed(inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            with compat.DisableAutocast():  # an exported package may be called under it
                return stock(*inputs)

        return as_typed

    def packing(inputs: Sequence[Any]) -> list[torch.Tensor]:
        results = task.empty_results(inputs)
        outs = task.outputs_in(results)
        inputs = cusparselt.around(inputs) if task.problem.sparse else inputs
        program.plan(inputs, outs)(inputs, outs, are_fresh=True)
        return results

    if task.problem.sparse:
        cusparselt.require_our_order(task.problem, device)
        return packing if task.packed else lambda inputs: program(cusparselt.around(inputs))
    return packing if task.packed else program


@cache
def _runners(spec: str, device: torch.device) -> list[tuple[float, Runner]]:
    return [(m, _runner(task_of(spec), x, device)) for m, x in programs_of(spec, device)]


#: The specs whose kernels could not be built or launched in this process.
_abandoned: set[str] = set()


def _abandon(spec: str, error: Exception) -> None:
    """The graph is compiled already, so it is too late for Inductor's own kernels."""
    if isinstance(error, TooFewSMsError):  # the next call may be in a larger context
        log.warn_once(f"a compiled GEMM runs eagerly, since {error}", topic="green context")
        return
    if settings.strict() or isinstance(error, torch.OutOfMemoryError):
        raise error
    report_failure(task_of(spec), error)
    _abandoned.add(spec)


def cutlass_fused(spec: str, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    if spec not in _abandoned:
        a = inputs[0]
        m = a.shape[-2]
        try:
            return next(run for max_m, run in _runners(spec, a.device) if m <= max_m)(inputs)
        except Exception as error:
            _abandon(spec, error)
    task = task_of(spec)
    results = task.empty_results(inputs)
    eager.compute(task, inputs, task.outputs_in(results) if task.packed else results)
    return results


def cutlass_fused_one(spec: str, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    return cutlass_fused(spec, inputs)[0]


def cutlass_gemm(*args: torch.Tensor, spec: str, out: torch.Tensor) -> None:
    """Takes the arguments of mm and bmm, or of addmm, whose bias comes first."""
    inputs, outs = (*args[-2:], *args[:-2]), (out,)
    if spec not in _abandoned:
        try:
            ((_, program),) = programs_of(spec, out.device)
            assert program
            program.plan(inputs, outs)(inputs, outs, are_fresh=True)
            return
        except Exception as error:
            _abandon(spec, error)
    eager.compute(task_of(spec), inputs, outs)


#: The entry of a plain GEMM in Inductor's autotune table.
PLAIN_CHOICE = ExternKernelChoice(cutlass_gemm)
_library = torch.library.Library("cutlass_templates", "DEF")


def _define(name: str, returns: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An operator for a task's node in an FX graph, which is also what exported code calls."""
    schema = f"{name}(str spec, Tensor[] inputs) -> {returns}"
    _library.define(schema, tags=[torch.Tag.needs_exact_strides])
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cutlass_templates::{name}", fake)
    setattr(extern_kernels, run.__name__, run)
    op = getattr(torch.ops.cutlass_templates, name).default

    def lower(spec: str, inputs: Sequence[Any]) -> Any:
        outputs = compat.FallbackKernel.create(op, spec, inputs)
        if not config.cpp_wrapper:
            # torch's dispatcher would cost the host several times what the launch does.
            first = pytree.tree_leaves(outputs)[0]  # from torch 2.14 on, a lone one is the call
            call = first if isinstance(first, compat.FallbackKernel) else first.inputs[0]
            call.set_python_kernel_name(f"extern_kernels.{run.__name__}")
        return pytree.tree_map(compat.TensorBox.create, outputs)

    register_lowering(op, type_promotion_kind=None)(lower)
    return op


FUSED_OP = _define(
    "fused", "Tensor[]", cutlass_fused, lambda spec, x: task_of(spec).empty_results(x)
)
#: cpp_wrapper takes a list of one tensor for the tensor itself, and crashes.
FUSED_ONE_OP = _define(
    "fused_one", "Tensor", cutlass_fused_one, lambda spec, x: task_of(spec).empty_results(x)[0]
)


def register_ops() -> None:
    """Defines the operator that a package exported with `inductor_options()` calls.

    Call it before such a package is loaded. A process that has compiled with us need not.
    """
    # Importing this module has done the work.
