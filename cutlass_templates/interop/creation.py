"""torch tensors to test kernels with."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.interop import number_types


class TensorInitType(enum.Enum):
    """How a new tensor is filled: `SKIP` (not at all), `SCALAR`, `RANDOM` or `GAUSSIAN`."""

    SKIP = "skip"
    SCALAR = "scalar"
    #: Uniform.
    RANDOM = "random"
    GAUSSIAN = "gaussian"


@dataclass(frozen=True)
class ScalarInitConfig:
    """Every value is `value`."""

    value: float = 0.0


@dataclass(frozen=True)
class RandomInitConfig:
    """Uniform from `min_val` up to `max_val`. For an integer type, `max_val` is left out."""

    min_val: float = -2
    max_val: float = 2


@dataclass(frozen=True)
class GaussianInitConfig:
    """Normal values, times `scale`."""

    mean: float = 0.0
    std: float = 1.0
    scale: float = 1.0


InitConfig = ScalarInitConfig | RandomInitConfig | GaussianInitConfig | None

_CONFIGS: dict[TensorInitType, Any] = {
    TensorInitType.SKIP: type(None),
    TensorInitType.SCALAR: ScalarInitConfig,
    TensorInitType.RANDOM: RandomInitConfig,
    TensorInitType.GAUSSIAN: GaussianInitConfig,
}


def _filled(shape: Sequence[int], kind: torch.dtype, config: InitConfig, device: Any) -> Any:
    if config is None:
        return torch.empty(shape, dtype=kind, device=device)
    if isinstance(config, ScalarInitConfig):
        return torch.full(shape, config.value, dtype=kind, device=device)
    # torch draws no random numbers in the 8-bit formats.
    wide = torch.float64 if kind.itemsize == 8 else torch.float32
    draft = torch.empty(shape, dtype=wide, device=device)
    if isinstance(config, GaussianInitConfig):
        draft.normal_(config.mean, config.std).mul_(config.scale)
        if not kind.is_floating_point and kind != torch.bool:
            draft.round_().clamp_(torch.iinfo(kind).min, torch.iinfo(kind).max)
        return draft.to(kind)
    low, high = config.min_val, config.max_val
    if not kind.is_floating_point:
        limits = (0, 1) if kind == torch.bool else (torch.iinfo(kind).min, torch.iinfo(kind).max)
        low, high = max(math.ceil(low), limits[0]), min(math.ceil(high), limits[1] + 1)
    if not low < high:
        raise InvalidInputError(f"{config} holds no value of {kind}")
    if kind.is_floating_point:
        return draft.uniform_(low, high).to(kind)
    return torch.randint(int(low), int(high), tuple(shape), device=device).to(kind)


def create_and_permute_torch_tensor(
    shape: Sequence[int],
    dtype: Any,
    permute_order: Sequence[int] | None = None,
    init_type: TensorInitType = TensorInitType.RANDOM,
    init_config: InitConfig = None,
    device: Any = None,
) -> torch.Tensor:
    """A contiguous tensor of that shape, filled and then permuted.

    `dtype` is torch's or the DSL's. The values of a 4-bit type come unpacked, as float32 or int8.
    """
    if not isinstance(init_type, TensorInitType):
        raise InvalidInputError(f"init_type must be a TensorInitType, not {init_type!r}")
    config = _CONFIGS[init_type]() if init_config is None else init_config
    if not isinstance(config, _CONFIGS[init_type]):
        raise InvalidInputError(f"{init_config!r} is not the config of {init_type}")
    order = tuple(range(len(shape)) if permute_order is None else permute_order)
    if sorted(order) != list(range(len(shape))):
        raise InvalidInputError(f"{order} is no ordering of {len(shape)} dimensions")

    if name := number_types.four_bit_name(dtype):
        draft = _filled(
            shape, torch.int8 if name == number_types.INT4 else torch.float32, config, device
        )
        return number_types.from_codes(number_types.to_codes(draft, name), name).permute(order)
    result: torch.Tensor = _filled(shape, number_types.dtype(dtype), config, device)
    return result.permute(order)


def matrix(
    l: int,  # noqa: E741  (CUTLASS's name for the batch)
    mode0: int,
    mode1: int,
    is_mode0_major: bool,
    dtype: Any,
    init_type: TensorInitType = TensorInitType.RANDOM,
    init_config: InitConfig = None,
    device: Any = None,
) -> torch.Tensor:
    """A batch of matrices with shape (mode0, mode1, l). The major mode has stride 1."""
    shape, order = (
        ((l, mode1, mode0), (2, 1, 0)) if is_mode0_major else ((l, mode0, mode1), (1, 2, 0))
    )
    return create_and_permute_torch_tensor(shape, dtype, order, init_type, init_config, device)
