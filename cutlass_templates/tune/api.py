"""The ways into the tuner: `ct.autotune`, and the kernel for a call."""

import sys

import torch

from cutlass_templates import log
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.codegen.cute_gemm import CuteGemmTemplate, cute_template
from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.errors import DeviceError, InvalidInputError
from cutlass_templates.runtime import driver
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import ALONE, Siblings
from cutlass_templates.tune import loop
from cutlass_templates.tune.judge import GpuJudge
from cutlass_templates.tune.result import AutotuneResult


def autotune(
    problem: GemmProblem | CUTLASSTemplate, *, effort: str | None = None, verbose: bool = True
) -> AutotuneResult:
    """Finds the fastest kernel that is right, on the current GPU, or reads it from the cache.

    Args:
        problem: A problem for `CuteGemmTemplate`, or a template of any class.
        effort: "none", "fast", "default" or "max". The default is the setting.
        verbose: Print the table of candidates to stderr.
    """
    template = problem if isinstance(problem, CUTLASSTemplate) else CuteGemmTemplate(problem)
    if not template.problem.is_concrete or not all(template.problem.sizes().values()):
        raise InvalidInputError(f"to tune {template.problem}, its sizes must be numbers above 0")
    index = driver.current_index()
    if (present := driver.describe(index)).arch != template.device.arch:
        raise DeviceError(f"the template is for {template.device.name}, not this {present.name}")
    result = loop.tune(
        template._on(present), GpuJudge(template.problem, torch.device("cuda", index)), effort
    )
    if verbose:
        print(result, file=sys.stderr)
    return result


def template_for(
    problem: GemmProblem, device: torch.device, siblings: Siblings = ALONE
) -> CuteGemmTemplate:
    return cute_template(problem, driver.describe(device.index), siblings)


def tuned(
    template: CUTLASSTemplate,
    device: torch.device,
    effort: str | None = None,
    top: int | None = None,
) -> CUTLASSTemplateCaller:
    """The winner, with its binary built, for callers that tune as a side effect."""
    result = loop.tune(
        template, GpuJudge(template.problem, device, template._siblings), effort, top
    )
    if result.cached:
        result.winner.precompile()
    else:
        log.logger().info("tuned %s", result)
    return result.winner
