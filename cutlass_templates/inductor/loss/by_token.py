"""Compiles the work on each token between a head's GEMMs, which is 60 small kernels in eager."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from cutlass_templates.inductor.autotune import baseline
from cutlass_templates.inductor.loss.head import Head

Step = Callable[..., Sequence[torch.Tensor]]
#: A tensor's type and shape. None stands for the number of tokens.
_Kind = tuple[torch.dtype, tuple[int | None, ...]]

#: Nothing is timed, so the order of a sum is the same in every process.
_OPTIONS: dict[str, Any] = baseline.UNTUNED | {"triton.autotune_pointwise": False}


@cache
def _compiled(step: Step, head: Head, kinds: tuple[_Kind, ...], device: torch.device) -> Step:
    with baseline.real_tensors(device):
        examples = baseline.with_symbolic_rows(kinds, device)
        return baseline.nested_compile(lambda *x: step(head, *x), examples, **_OPTIONS)


def is_compiled(tensors: Sequence[torch.Tensor]) -> bool:
    """The compiled code takes two tokens or more, indexes in 32 bits, and cannot be traced."""
    by_token = tensors[0]
    is_traced = torch.compiler.is_dynamo_compiling() or get_proxy_mode()
    if is_traced or type(by_token) is not torch.Tensor:
        return False
    fits = all(each.numel() < baseline.MAX_VALUES for each in tensors)
    return by_token.is_cuda and len(by_token) > 1 and fits


def by_token(step: Step) -> Step:
    """For a function of a head and tensors. Those given by position have a row for each token."""

    @cache
    def flattened(names: tuple[str, ...]) -> Step:
        def by_position(head: Head, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
            count = len(tensors) - len(names)
            return step(head, *tensors[:count], **dict(zip(names, tensors[count:], strict=True)))

        return by_position

    @wraps(step)
    def run(head: Head, *rows: torch.Tensor, **others: Any) -> Sequence[torch.Tensor]:
        others = {name: each for name, each in others.items() if each is not None}
        tensors = [each.detach() for each in (*rows, *others.values())]
        function = flattened(tuple(others))
        if not is_compiled(tensors):
            return function(head, *tensors)
        tensors = [each.contiguous() for each in tensors]
        kinds = tuple(
            (x.dtype, (None, *x.shape[1:]) if i < len(rows) else tuple(x.shape))
            for i, x in enumerate(tensors)
        )
        return _compiled(function, head, kinds, tensors[0].device)(*tensors)

    return run
