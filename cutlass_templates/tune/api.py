"""The ways into the tuner: `ct.autotune`, and the kernel for a call."""

import itertools
import sys

import torch

from cutlass_templates import log, settings
from cutlass_templates.bench.neighbours import returning_memory
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.codegen.families.registry import candidate_families
from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.errors import DeviceError, InvalidInputError
from cutlass_templates.runtime import driver
from cutlass_templates.spec.config import Order
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import ALONE, Siblings
from cutlass_templates.tune import loop
from cutlass_templates.tune.gpu_benchmarker import GpuBenchmarker
from cutlass_templates.tune.result import AutotuneResult


def _tune(
    template: CUTLASSTemplate, device: torch.device, effort: str | None, top: int | None = None
) -> AutotuneResult:
    problem, siblings = template.problem, template._siblings
    with returning_memory():
        return loop.tune(
            template, GpuBenchmarker(problem, device, siblings), effort, top, device.index
        )


def autotune(
    problem: GemmProblem | CUTLASSTemplate, *, effort: str | None = None, verbose: bool = True
) -> AutotuneResult:
    """Finds the fastest kernel that is right, on the current GPU, or reads it from the cache.

    Args:
        problem: A problem, for all the families that can serve it, or a template of any class.
        effort: "none", "fast", "default" or "max". The default is the setting.
        verbose: Print the table of candidates to stderr.
    """
    if isinstance(problem, GemmProblem):
        template = template_on(problem, driver.resolve(None))
    elif isinstance(problem, CUTLASSTemplate):
        template = problem
    else:
        raise InvalidInputError(f"the problem must be a GemmProblem, not {problem!r}")
    if not template.problem.is_concrete or not all(template.problem.sizes().values()):
        raise InvalidInputError(f"to tune {template.problem}, its sizes must be numbers above 0")
    index = driver.current_index()
    if (present := driver.describe(index)).arch != template.device.arch:
        raise DeviceError(f"the template is for {template.device.name}, not this {present.name}")
    result = _tune(template._on(present), torch.device("cuda", index), effort)
    if verbose:
        print(result, file=sys.stderr)
    return result


def template_on(
    problem: GemmProblem, gpu: Device, siblings: Siblings = ALONE, order: Order | None = None
) -> CUTLASSTemplate:
    """With no nvcc, a winner comes first, then shipped candidates, then what can be built here."""
    found = candidate_families(problem, gpu, siblings, order)
    if settings.families() or settings.frozen() or not (shipped := found.built_elsewhere()):
        return found
    with_winner = (x for x in (*shipped, found) if loop.stored(x, "none"))
    with_binary = (x for x in shipped if loop.is_built(x, x.configs()[0]))
    return next(itertools.chain(with_winner, with_binary), found)


def template_for(
    problem: GemmProblem,
    device: torch.device,
    siblings: Siblings = ALONE,
    order: Order | None = None,
) -> CUTLASSTemplate:
    return template_on(problem, driver.describe(device.index), siblings, order)


def tuned(
    template: CUTLASSTemplate,
    device: torch.device,
    effort: str | None = None,
    top: int | None = None,
) -> CUTLASSTemplateCaller:
    """The winner, with its binary built, for callers that tune as a side effect."""
    result = _tune(template, device, effort, top)
    if result.cached:
        result.winner.precompile()
    else:
        log.logger().info("tuned %s", result)
    return result.winner


def passes_check(caller: CUTLASSTemplateCaller, device: torch.device) -> bool:
    benchmarker = GpuBenchmarker(caller.request.problem, device, caller.request._siblings)
    with returning_memory():
        return loop.passes_check(caller, benchmarker, device.index)
