"""The peak of GPU memory in one step."""

import gc
from collections.abc import Callable
from typing import Any

import torch

from cutlass_templates.comparison.subject import Subject


def wait_for_autograd(device: torch.device) -> None:
    """The device's autograd thread may still hold the gradients of a backward pass that has
    returned. It lets go of them before it starts another, here one of no bytes."""
    empty = torch.empty(0, device=device, requires_grad=True)
    torch.autograd.grad(empty.clone(), empty, empty.detach())


def peak_bytes(subject: Subject, step: Callable[[], Any]) -> int:
    """What earlier steps left is freed first. Freed during this one, it would lower the peak."""
    subject.restore_tensors()
    for device in {each.device for each in subject.leaves}:
        wait_for_autograd(device)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before
