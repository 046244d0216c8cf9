"""Runs a model on copies of the tensors that it touches, in their own types or in a wider one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from cutlass_templates import compat
from cutlass_templates.compat import pytree

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CASTS = (torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.float)


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided


def _dense(weight: torch.Tensor) -> torch.Tensor:
    """The values of a quantised or packed weight. Each kind works in `linear`, if nowhere else."""
    if type(weight).dequantize is not torch.Tensor.dequantize:
        return weight.dequantize()
    identity = torch.eye(weight.shape[-1], dtype=weight.dtype, device=weight.device)
    return torch.nn.functional.linear(identity, weight).T


class Twins(TorchFunctionMode):
    """Each operation gets a twin in place of any tensor that was there before.

    So no such tensor is written to. With a `wide` type, the twins and all casts are of that type.
    """

    def __init__(self, wide: torch.dtype | None = None) -> None:
        super().__init__()
        self._wide = wide
        #: By the original's id: the original, and its twin.
        self.pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        #: Whether any operation gave a float of under 32 bits.
        self.is_narrow = False
        self._made = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = pytree.tree_map(self._swap, (args, kwargs or {}))
        if self._wide is None:
            result = func(*args, **kwargs)
        else:
            with compat.DisableAutocast():
                result = args[0].to(self._wide) if func in _CASTS else func(*args, **kwargs)
            if isinstance(result, torch.Tensor) and result.dtype in _FLOATS and is_plain(result):
                result = result.to(self._wide)  # a factory gives the default type
        for each in pytree.tree_leaves(result):
            if isinstance(each, torch.Tensor):
                self._made[each] = True
                self.is_narrow |= each.is_floating_point() and each.itemsize < 4
        return result

    def _swap(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return self._wide if self._wide and value in _FLOATS else value
        if not isinstance(value, torch.Tensor) or value in self._made or value.grad_fn:
            return value
        if id(value) not in self.pairs:
            self.pairs[id(value)] = (value, twin := self._twin(value))
            self._made[twin] = True
        return self.pairs[id(value)][1]

    def _twin(self, tensor: torch.Tensor) -> torch.Tensor:
        wide = self._wide if tensor.dtype in _FLOATS else None
        if is_plain(tensor):
            copy = tensor.detach().to(wide or tensor.dtype, copy=True)
            return copy.requires_grad_(tensor.requires_grad)
        is_weight = wide and isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
        return _dense(tensor).to(wide) if is_weight else tensor

    def written(self) -> list[torch.Tensor]:
        """The originals whose twins have changed. Not every operation says what it writes to."""

        def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().contiguous().view(-1).view(torch.uint8)

        return [
            original
            for original, twin in self.pairs.values()
            if twin is not original and not torch.equal(as_bytes(original), as_bytes(twin))
        ]
