"""Checks and times the tuner's candidates on a GPU."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from cutlass_templates.bench.inputs import cut, timing_sets
from cutlass_templates.bench.neighbours import beside_captures, others_may_use_gpu
from cutlass_templates.bench.reference import SLACK, WIDE_SLACK, Reference
from cutlass_templates.bench.timer import Timing, gpu_lock, measure
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime import driver
from cutlass_templates.runtime.isolation import trials
from cutlass_templates.spec.collective import CollectiveConfig
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import ALONE, Siblings


def contender(caller: CUTLASSTemplateCaller) -> Callable[..., Any]:
    """The caller as a function of the problem's inputs, in the problem's order."""
    return lambda *inputs: caller.request._program(inputs)


class GpuBenchmarker:
    """It allocates nothing until it is asked, and frees all when it is dropped."""

    def __init__(
        self, problem: GemmProblem, device: torch.device, siblings: Siblings = ALONE
    ) -> None:
        self._problem = problem
        self._siblings = siblings
        self._device = device
        self._references: dict[float, Reference] = {}

    def _reference(self, caller: CUTLASSTemplateCaller) -> Reference:
        """The epilogue of a user's own template is in fp32, whatever the problem."""
        is_wide = self._problem.graph.is_wide and isinstance(caller.config, CollectiveConfig)
        slack = WIDE_SLACK if is_wide else SLACK
        if slack not in self._references:
            if driver.is_capturing(self._device.index):
                raise InvalidInputError("nothing can be tuned while a CUDA graph is being captured")
            self._references[slack] = Reference(self._problem, self._device, slack=slack)
        return self._references[slack]

    @cached_property
    def _sets(self) -> list[Sequence[Any]]:
        return timing_sets(self._problem, self._device, self._siblings)

    def check(self, caller: CUTLASSTemplateCaller) -> str | None:
        with gpu_lock(), beside_captures(self._device.index):
            return self._mismatch(caller)

    def _mismatch(self, caller: CUTLASSTemplateCaller) -> str | None:
        problem, siblings, reference = self._problem, self._siblings, self._reference(caller)
        outs = reference.poisoned_outputs()
        views = cut(problem.outputs, outs, siblings)
        # Siblings' outputs must not interleave. Copied as bytes, a poisoned bool stays poisoned.
        own = [view.view(torch.uint8).contiguous().view(view.dtype) for view in views]
        with trials.insisting():
            caller.request._program(cut(problem.inputs, reference.inputs, siblings), own)
        for view, result in zip(views, own, strict=True):
            view.view(torch.uint8).copy_(result.view(torch.uint8))
        return reference.mismatch(outs)

    def time(
        self, callers: Sequence[CUTLASSTemplateCaller], rounds: int
    ) -> Mapping[CUTLASSTemplateCaller, Timing]:
        contenders = {each: contender(each) for each in callers}
        with gpu_lock(), beside_captures(self._device.index):
            may_capture = not others_may_use_gpu()
            return measure(contenders, self._sets, rounds=rounds, may_capture=may_capture)
