"""`ct.linear_cross_entropy`."""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from cutlass_templates import log
from cutlass_templates.errors import CantImplementError, InvalidInputError, require
from cutlass_templates.inductor.loss import ops, selection
from cutlass_templates.inductor.loss.head import KEPT_LOGITS, Head
from cutlass_templates.runtime import driver
from cutlass_templates.workload import recorder

_PLAIN = (torch.Tensor, torch.nn.Parameter)


@cache
def _spec(head: Head, device: torch.device) -> str:
    selection.note(head)
    return selection.spec_of(head, selection.tuned(head, device))


recorder.on_switch.append(_spec.cache_clear)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _texts(
    dtype: torch.dtype, device: torch.device, is_plain: bool, **fields: Any
) -> tuple[str, ...]:
    """The operator's last two arguments, or none if it cannot serve this head."""
    head = Head(**fields)
    try:
        require(not torch.compiler.is_exporting(), "it is being exported")
        require(is_plain, "it has a tensor subclass or a sparse tensor")
        require(dtype == torch.bfloat16, "it is not computed in bf16")
        head.require_kernel()
        return head.text, _spec(head, device)
    except CantImplementError as error:
        log.warn_once(f"linear_cross_entropy stores all its logits, as torch does, since {error}")
        return ()


def _check_tensors(x: Any, weight: Any, target: Any, bias: Any) -> torch.dtype:
    """Gives the type in which the product is computed."""
    given = {"x": x, "weight": weight, "target": target} | ({} if bias is None else {"bias": bias})
    for name, each in given.items():
        if not isinstance(each, torch.Tensor):
            raise InvalidInputError(f"{name} must be a tensor, not {type(each).__name__}")
    del given["x"]
    if x.dim() < 1 or weight.dim() != 2:
        raise InvalidInputError("x must be (..., width), and weight (vocabulary, width)")
    wanted = {"weight": (len(weight), x.shape[-1]), "target": x.shape[:-1], "bias": (len(weight),)}
    is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    for name, each in given.items():
        if tuple(each.shape) != tuple(wanted[name]):
            raise InvalidInputError(
                f"{name} must be {tuple(wanted[name])}, not {tuple(each.shape)}"
            )
        if each.device != x.device:
            raise InvalidInputError(f"x is on {x.device}, but {name} is on {each.device}")
        if name == "target" and each.dtype != torch.int64:
            raise InvalidInputError(f"target must hold int64 labels, not {each.dtype}")
        is_same = each.dtype == x.dtype or is_cast
        if name != "target" and not (
            is_same and each.is_floating_point() and x.is_floating_point()
        ):
            raise InvalidInputError(
                f"x and {name} must have one floating type, not {x.dtype} and {each.dtype}"
            )
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


def _check_options(ignore_index: object, reduction: object, softcap: object) -> None:
    if type(ignore_index) is not int:
        raise InvalidInputError(f"ignore_index must be a whole number, not {ignore_index!r}")
    if reduction not in ("mean", "sum", "none"):
        raise InvalidInputError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if softcap is not None and not (isinstance(softcap, int | float) and 0 < softcap < math.inf):
        raise InvalidInputError(f"softcap must be a number above 0, not {softcap!r}")


def _check_labels(labels: torch.Tensor, vocabulary: int, ignore_index: int) -> None:
    """It waits for the GPU. Where it cannot, a bad label is a device-side assertion."""
    if torch.compiler.is_compiling() or (
        labels.is_cuda and driver.is_capturing(labels.device.index)
    ):
        return
    bad = labels[((labels < 0) | (labels >= vocabulary)) & (labels != ignore_index)]
    if len(bad):
        raise InvalidInputError(
            f"target holds {int(bad[0])}, which is neither from 0 to {vocabulary - 1} "
            f"nor ignore_index ({ignore_index})"
        )


def linear_cross_entropy(
    x: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    bias: torch.Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    *,
    softcap: float | None = None,
) -> torch.Tensor:
    """`F.cross_entropy(F.linear(x, weight, bias).float(), target)`, without storing the logits.

    It is differentiable, and follows autocast. Its kernels are tuned on first use. That is for bf16
    on Hopper, and a width that is a multiple of 8: anything else runs in torch, with a warning.

    Args:
        x: (..., width).
        weight: (vocabulary, width).
        target: int64 of (...): the label of each token.
        bias: (vocabulary,).
        ignore_index: A label that counts for nothing.
        reduction: "mean", "sum", or "none" for each token's loss, in the shape of `target`.
        softcap: Makes the logits `softcap * tanh(logits / softcap)`.

    Returns:
        The loss, in fp32, or in fp64 for fp64 inputs.
    """
    _check_options(ignore_index, reduction, softcap)
    dtype = _check_tensors(x, weight, target, bias)
    vocabulary, width = map(int, weight.shape)
    x, labels = x.reshape(target.numel(), width), target.flatten()
    _check_labels(labels, vocabulary, ignore_index)
    operands = (x, weight, bias)
    trains = tuple(torch.is_grad_enabled() and y is not None and y.requires_grad for y in operands)
    is_summed = reduction != "none"
    recomputes = not is_summed and bool(target.numel() * vocabulary > KEPT_LOGITS)
    head = Head(vocabulary=vocabulary, width=width, is_summed=is_summed, trains=trains)
    given = [each for each in (*operands, labels) if each is not None]
    texts = _texts(
        dtype,
        x.device,
        all(type(y) in _PLAIN and y.layout == torch.strided for y in given),
        vocabulary=vocabulary,
        width=width,
        has_bias=bias is not None,
        scale=1 / softcap if softcap else 1.0,
        cap=softcap and float(softcap),
        ignore_index=ignore_index,
        is_summed=is_summed,
        trains=trains,
        recomputes=recomputes,
        defers=head.gains_by_deferring(target.numel(), weight.dtype),
    )
    if texts:
        loss: torch.Tensor = ops.run(*operands, labels, *texts)[0]
        loss = loss / (labels != ignore_index).sum() if reduction == "mean" else loss
    else:
        logits = F.linear(*operands).to(torch.promote_types(dtype, torch.float32))
        logits = logits if softcap is None else (logits / softcap).tanh() * softcap
        loss = F.cross_entropy(logits, labels, ignore_index=ignore_index, reduction=reduction)
    return loss if is_summed else loss.view(target.shape)
