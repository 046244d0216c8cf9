"""Tunes a head's kernels, and checks and times the whole operator beside Inductor's code."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from cutlass_templates import settings
from cutlass_templates.bench.timer import set_count, tensor_bytes
from cutlass_templates.build import pool
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.errors import DeviceError, require
from cutlass_templates.inductor.autotune import baseline, benchmark
from cutlass_templates.inductor.autotune.contenders import Contenders
from cutlass_templates.inductor.autotune.outcome import Outcome, Route
from cutlass_templates.inductor.autotune.selection import narrower_effort
from cutlass_templates.inductor.fallback import require_usable, runs_hoppers_kernels
from cutlass_templates.inductor.loss import gradients, ops
from cutlass_templates.inductor.loss.head import Head, Specs
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.runtime import driver
from cutlass_templates.runtime.tensors import torch_dtype
from cutlass_templates.spec.dtypes import DTYPES
from cutlass_templates.tune import api, loop, winners
from cutlass_templates.workload import recorder
from cutlass_templates.workload.row import Row

Tensors = Sequence[torch.Tensor]
#: One for each of a head's `tasks`.
Kernels = Sequence[CUTLASSTemplateCaller]
#: Both sides round their gradients to bf16, and a logit now and then rounds the other way.
_MAX_DISTANCE = 0.02
#: In the second check, one label's logit is this much lower, so that the GEMM must run again.
_FAR = 150.0
#: Triton's search would take minutes at these sizes, where cuBLAS runs at the power limit.
_UNTUNED: dict[str, Any] = baseline.UNTUNED


def note(head: Head) -> None:
    """Adds its kernels to any recording, also the one that more tokens would need."""
    for task in replace(head, defers=head.can_defer).tasks:
        recorder.note(Row.of(task.problem, sum_order=task.order))


def tuned(head: Head, device: torch.device) -> Kernels:
    """The gradients' GEMMs are large and plain, so a short search will do."""
    require_usable(device)
    require(runs_hoppers_kernels(head.task.problem, device), "its kernel is for Hopper")
    efforts = [None, *[narrower_effort()] * len(head.gradient_tasks)]
    searches = [
        (task.template(device), "none" if recorder.targets() else effort)
        for task, effort in zip(head.tasks, efforts, strict=True)
    ]
    with baseline.real_tensors(device):
        with pool.gathering():
            for each in searches:
                loop.prebuild(*each)
        return [api.tuned(template, device, effort) for template, effort in searches]


def spec_of(head: Head, kernels: Kernels) -> str:
    pairs = zip(head.tasks, kernels, strict=True)
    return Specs(*(dispatch.make_spec(task, [Route(math.inf, x)]) for task, x in pairs)).text


def _inputs(head: Head, tokens: int, device: torch.device, seed: int = 0) -> list[torch.Tensor]:
    """x, the weight, a bias and the labels."""
    generator = torch.Generator(device).manual_seed(seed)
    draw = partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
    weight = draw(head.vocabulary, head.width).mul_(head.width**-0.5 / abs(head.gain))
    labels = torch.randint(head.vocabulary, (tokens,), generator=generator, device=device)
    return [draw(tokens, head.width), weight, draw(head.vocabulary), labels]


def _ours(head: Head, spec: str, *inputs: torch.Tensor) -> list[torch.Tensor]:
    """The loss, and the gradients of its sum."""
    x, weight, bias, labels = inputs
    arguments = (x, weight, bias if head.has_bias else None, labels, head.text, spec)
    loss, *saved = ops.head_loss(*arguments)
    saved = saved[bool(head.logits_dtype) :]
    upstream, found = torch.ones_like(loss), []
    if head.method == "summed":
        found = ops.finished(head, spec, saved, upstream, [torch.bfloat16] * 3)
    elif any(head.trains):
        found = gradients.split(head, ops.head_gradients(*arguments, upstream, saved))
    return [loss, *(each.bfloat16() for each in found if each is not None)]


def _forward(head: Head, *inputs: torch.Tensor) -> list[torch.Tensor]:
    x, weight, bias, labels = inputs
    y = F.linear(x, weight, bias if head.has_bias else None)
    logits = head.logits(y.float())
    losses = F.cross_entropy(logits, labels, reduction="none")
    log_sums = losses[:, None] + logits.gather(1, labels[:, None])
    returned = [logits.to(torch_dtype(DTYPES[x])) for x in [head.logits_dtype] if x]
    is_y = head.gain == 1 and head.cap is None and head.logits_dtype == "bf16"
    return [losses.sum() if head.is_summed else losses, y, log_sums, *([] if is_y else returned)]


def _backward(head: Head, *inputs: torch.Tensor) -> list[torch.Tensor]:
    x, weight, labels, y, log_sums, *of_logits = inputs
    logits = head.logits(y.float())
    is_label = torch.arange(head.vocabulary, device=x.device) == labels[:, None]
    of_z = sum(of_logits, (logits - log_sums).exp() - is_label.float())
    of_y = (of_z * head.slope(logits) * head.gain).bfloat16()
    forms = (lambda: of_y @ weight, lambda: of_y.T @ x, lambda: of_y.sum(0))
    return [form() for form, is_trained in zip(forms, head.trains, strict=True) if is_trained]


def _baseline(head: Head, inputs: Tensors) -> baseline.Baseline:
    """The two graphs that AOTAutograd makes. Returned logits get a gradient of zeros there.

    Compiling them from the user's own nodes would need autograd inside a compilation.
    """
    compiled: Callable[..., baseline.Baseline] = partial(baseline.nested_compile, **_UNTUNED)
    forward, backward = compiled(partial(_forward, head), inputs), None

    def step(*inputs: torch.Tensor) -> list[torch.Tensor]:
        nonlocal backward
        (x, weight, _, labels), (loss, y, log_sums, *_) = inputs, forward(*inputs)
        if not any(head.trains):
            return [loss]
        saved = [x, weight, labels, y, log_sums]
        saved += [torch.zeros_like(y)] if head.logits_dtype else []
        backward = backward or compiled(partial(_backward, head), saved)
        return [loss, *backward(*saved)]

    return step


def _require_agreement(
    head: Head, ours: baseline.Baseline, theirs: baseline.Baseline, inputs: Tensors
) -> None:
    far, weight, labels = inputs[0].clone(), inputs[1], inputs[3]
    far[0] -= weight[labels[0]] * (_FAR * head.gain)
    for x in (inputs[0], far):
        for found, expected in zip(ours(x, *inputs[1:]), theirs(x, *inputs[1:]), strict=True):
            distance, size = (
                each.norm(dtype=torch.float32) for each in (found - expected, expected)
            )
            if not distance <= _MAX_DISTANCE * size:
                raise DeviceError("a fused head and loss disagrees with Inductor's code")


def _measure(head: Head, spec: str, tokens: int, device: torch.device) -> Outcome:
    inputs = _inputs(head, tokens, device)
    ours, theirs = partial(_ours, head, spec), _baseline(head, inputs)
    _require_agreement(head, ours, theirs, inputs)
    count = set_count(tensor_bytes(inputs), driver.describe(device.index).l2_bytes)
    sets: list[Tensors] = [inputs, *(_inputs(head, tokens, device, i) for i in range(1, count))]
    return benchmark.outcome_of(Contenders(ours, lambda: theirs, sets), theirs, is_inductors=False)


def compare(head: Head, kernels: Kernels, tokens: int, device: torch.device) -> Outcome | None:
    """The stored outcome, or else a new one. A frozen cache that has none gives None."""
    head = replace(head, ignore_index=-100)  # no label that is timed is ignored
    key = {
        "head": head.text,
        "tokens": tokens,
        "kernel": kernels[0].name,
        "gradients": " ".join(each.name for each in kernels[1:]),
        "torch": str(torch.__version__),
    }
    path = benchmark.path_of(winners.folder(head.task.template(device)), key)
    if (outcome := benchmark.stored(path, key)) or settings.frozen():
        return outcome
    with baseline.real_tensors(device):
        measure = partial(_measure, head, spec_of(head, kernels), tokens, device)
        return benchmark.measured_once(path, key, measure)
