"""Checks a kernel that is to store its result over one of its epilogue's inputs."""

import torch

from cutlass_templates.bench.inputs import cut, make_inputs
from cutlass_templates.errors import require
from cutlass_templates.inductor.autotune import baseline
from cutlass_templates.inductor.lowering import call_spec, dispatch


def require_same_bits(spec: str, positions: tuple[int, ...], device: torch.device) -> None:
    """As those that the tuner has checked. `positions` are the inputs that are overwritten."""
    task = call_spec.task_of(spec)
    with baseline.real_tensors(device):
        inputs = cut(task.problem.inputs, make_inputs(task.problem, device), task.siblings)
        for position in positions:
            inputs[position] = inputs[position].clone(memory_format=torch.contiguous_format)
        expected, totals = dispatch.cutlass_fused(spec, inputs), [inputs[i] for i in positions]
        dispatch.cutlass_accumulating(spec, inputs, totals)
        pairs = zip(totals, expected, strict=True)
        is_same = all(torch.equal(x.view(torch.uint8), y.view(torch.uint8)) for x, y in pairs)
    require(is_same, "its kernel gives another result in place")
