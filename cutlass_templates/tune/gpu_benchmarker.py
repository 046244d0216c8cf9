"""Checks and times the tuner's candidates on a GPU."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from cutlass_templates.bench.fingerprint import fingerprint
from cutlass_templates.bench.inputs import cut, is_flag, make_inputs, timing_sets
from cutlass_templates.bench.neighbours import beside_captures, others_may_use_gpu
from cutlass_templates.bench.reference import SLACK, WIDE_SLACK, Reference
from cutlass_templates.bench.timer import WARMUP_MS, Timing, gpu_lock, measure
from cutlass_templates.build.library import LibraryJob
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime import driver
from cutlass_templates.runtime.append import Append
from cutlass_templates.runtime.isolation import trials
from cutlass_templates.runtime.program import Program
from cutlass_templates.spec.launch import APPEND
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import ALONE, Siblings

_Draw = Callable[[GemmProblem, torch.device], list[Any]]
#: Added to 1, each gives a number that TF32 or fp32 would round.
_BEYOND_NARROWER_TYPE = {"fp32": 2.0**-12, "fp64": 2.0**-30}
#: Where one timing follows another, the GPU has rested only while the graphs were captured.
_REWARM_MS = 20


def contender(caller: CUTLASSTemplateCaller) -> Callable[..., Any]:
    """The caller as a function of the problem's inputs, in the problem's order."""
    return lambda *inputs: caller.request._program(inputs)


def _precise_inputs(problem: GemmProblem, device: torch.device) -> list[Any]:
    """Values that the next narrower type cannot hold. One column of A keeps the sums exact."""
    a, *others = make_inputs(problem, device, exact=True)
    a[..., 1:] = 0
    scale = 2.0 ** (int(problem.k).bit_length() // 2)  # the products stay near 1
    return [a.mul_(scale * (1 + _BEYOND_NARROWER_TYPE[problem.dtype])), *others]


def _with_flags_off(problem: GemmProblem, device: torch.device) -> list[Any]:
    pairs = zip(problem.inputs, make_inputs(problem, device, exact=True), strict=True)
    return [value.zero_() if is_flag(argument) else value for argument, value in pairs]


class GpuBenchmarker:
    """It holds the inputs of one check or of the timings, and frees all when it is dropped."""

    def __init__(
        self, problem: GemmProblem, device: torch.device, siblings: Siblings = ALONE
    ) -> None:
        self._problem = problem
        self._siblings = siblings
        self._device = device
        self._references: dict[tuple[float, _Draw | None], Reference] = {}

    def _reference(self, caller: CUTLASSTemplateCaller, draw: _Draw | None = None) -> Reference:
        """The printed epilogue is in fp32, whatever the problem, except in a collective kernel."""
        is_wide = draw is _precise_inputs or isinstance(caller.request._job, LibraryJob)
        key = (WIDE_SLACK if is_wide and self._problem.graph.is_wide else SLACK, draw)
        self._release_all_but(self._references.get(key))
        vars(self).pop("_sets", None)
        if key not in self._references:
            if driver.is_capturing(self._device.index):
                raise InvalidInputError("nothing can be tuned while a CUDA graph is being captured")
            inputs = partial(draw, self._problem, self._device) if draw else None
            self._references[key] = Reference(self._problem, self._device, inputs, key[0])
        return self._references[key]

    def _release_all_but(self, kept: Reference | None) -> None:
        for each in self._references.values():
            if each is not kept:
                each.release()

    @cached_property
    def _sets(self) -> list[Sequence[Any]]:
        self._release_all_but(None)
        return timing_sets(self._problem, self._device, self._siblings)

    def check(self, caller: CUTLASSTemplateCaller) -> str | None:
        with gpu_lock(), beside_captures(self._device.index):
            return self._mismatch(caller)

    def _mismatch(self, caller: CUTLASSTemplateCaller) -> str | None:
        """The usual inputs are exact in bf16, so a user's kernel must also show its precision."""
        reason = self._mismatch_with(self._reference(caller), caller)
        if not reason and any(map(is_flag, self._problem.inputs)):
            reason = self._mismatch_with(self._reference(caller, _with_flags_off), caller)
        is_users = caller.request._require_sizes is not None
        if not reason and is_users and self._problem.dtype in _BEYOND_NARROWER_TYPE:
            reason = self._mismatch_with(self._reference(caller, _precise_inputs), caller)
            return reason and f"less precise than {self._problem.dtype}: {reason}"
        return reason

    def _mismatch_with(self, reference: Reference, caller: CUTLASSTemplateCaller) -> str | None:
        """Loading B early is another path through the kernel, which must give the same bits."""
        program = caller.request._program
        outs = self._outputs(reference, program)
        if (reason := reference.mismatch(outs)) or program.loading_b_early is program:
            return reason
        usual = fingerprint(outs)
        del outs
        if fingerprint(outs := self._outputs(reference, program.loading_b_early)) != usual:
            return "it gives another result when it loads B early"
        if APPEND in program.launch.args and self._problem.batch == 1:
            return self._append_mismatch(reference, program, outs)
        return None

    def _append_mismatch(
        self, reference: Reference, program: Program, outs: Sequence[torch.Tensor]
    ) -> str | None:
        """Each row is a sequence of its own, which goes to the second of two positions."""
        problem, head = self._problem, self._problem.graph.head
        inputs = cut(problem.inputs, reference.inputs, self._siblings)
        second = torch.ones((), dtype=torch.int64, device=self._device)
        results = cut(problem.outputs, outs, self._siblings)
        heads = [each.unflatten(-1, (-1, head)) for each in results]
        caches = [each.new_zeros(*each.shape[:2], 2, head) for each in heads]
        program.plan(inputs, None).appending(inputs, [Append(x, second) for x in caches])
        for cache, own in zip(caches, heads, strict=True):
            wanted = torch.stack([torch.zeros_like(own), own], 2)
            if not torch.equal(cache.view(torch.uint8), wanted.view(torch.uint8)):
                return "it appends other values to a KV cache than it returns"
        return None

    def _outputs(self, reference: Reference, program: Program) -> list[torch.Tensor]:
        problem, siblings = self._problem, self._siblings
        outs = reference.poisoned_outputs()
        views = cut(problem.outputs, outs, siblings)
        # Siblings' outputs must not interleave. Copied as bytes, a poisoned bool stays poisoned.
        own = [view.view(torch.uint8).contiguous().view(view.dtype) for view in views]
        with trials.insisting():
            program(cut(problem.inputs, reference.inputs, siblings), own)
        for view, result in zip(views, own, strict=True):
            view.view(torch.uint8).copy_(result.view(torch.uint8))
        return outs

    def time(
        self, callers: Sequence[CUTLASSTemplateCaller], rounds: int
    ) -> Mapping[CUTLASSTemplateCaller, Timing]:
        contenders = {each: contender(each) for each in callers}
        with gpu_lock(), beside_captures(self._device.index):
            warmup_ms = _REWARM_MS if "_sets" in vars(self) else WARMUP_MS  # a check drops them
            return measure(
                contenders,
                self._sets,
                rounds=rounds,
                warmup_ms=warmup_ms,
                may_capture=not others_may_use_gpu(),
            )
