"""`QuantizedWeight`: a B of 4 or 8 bits, with its scales and zero points."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.runtime import codes as codec
from cutlass_templates.runtime import tensors
from cutlass_templates.runtime.checkpoints import READERS
from cutlass_templates.runtime.quantizers import QUANTIZERS
from cutlass_templates.spec.quantization import GROUPS, TILE_COLUMNS, TILE_DEPTH, Quantization

_T = TypeVar("_T")
_DTYPES = (torch.bfloat16, torch.float16)


def _entry(table: Mapping[str, _T], name: object) -> _T:
    if not isinstance(name, str) or name.lower() not in table:
        raise InvalidInputError(f"unknown format {name!r}; use one of {', '.join(table)}")
    return table[name.lower()]


def _require_dtype(dtype: torch.dtype) -> None:
    if dtype not in _DTYPES:
        raise CantImplementError(f"a quantised weight stands for bf16 or fp16, not {dtype}")


def _group(k: int, count: int) -> int:
    """The size of each of so many groups, or 0 for one."""
    if not count or (count > 1 and k / count not in GROUPS):
        raise CantImplementError(
            f"k is {k}, and there are {count} scales along it; a group has all of k, "
            f"or {', '.join(map(str, GROUPS))} values"
        )
    return k // count if count > 1 else 0


class QuantizedWeight:
    """A B of 4 or 8 bits, to pass to `gemm` in its place. The kernel decodes it as it multiplies.

    Args:
        b: k x n, in bf16 or fp16. For `F.linear` that is `weight.T`. Each value is rounded to the
            nearest code. For a weight that is quantised already, use `from_checkpoint`.
        format: "int4" (with zero points), "int8", "e4m3" or "mxfp4".
        group_size: How many values along k share a scale: 32, 64, 128, 256 or k. The default is
            128 for int4, and k for int8 and e4m3. MXFP4 has 32.
    """

    #: Those of the k x n matrix that it stands for.
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def __init__(
        self, b: torch.Tensor, format: str = "int4", group_size: int | None = None
    ) -> None:
        number, usual, quantize = _entry(QUANTIZERS, format)
        if tensors.require_tensor("b", b).dim() != 2 or not b.numel():
            raise InvalidInputError(f"b must be k x n, and not empty, but is {tuple(b.shape)}")
        _require_dtype(b.dtype)
        k, n = b.shape
        sizes = (usual,) if number == "e2m1" else (*GROUPS, k)
        if (size := (usual or k) if group_size is None else group_size) not in sizes:
            raise InvalidInputError(f"group_size must be one of {sizes}, not {size!r}")
        if k % size:
            raise CantImplementError(f"k is {k}, which is no whole number of groups of {size}")
        if not b.isfinite().all():
            raise InvalidInputError("b has values that are not finite, which no code stands for")
        codes, *factors = quantize(b.detach().T.float().reshape(n, -1, int(size)), b.dtype)
        self._hold(number, codes.reshape(n, k), [each[..., 0] for each in factors], b.dtype)

    @classmethod
    def from_checkpoint(
        cls,
        format: str,
        codes: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None = None,
        *,
        g_idx: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> "QuantizedWeight":
        """From the tensors that a checkpoint has for a linear layer. No value is rounded again.

        Args:
            format: "awq", "gptq" or "gptq_v2" for `qweight`, `scales` and `qzeros` of 4 bits.
                "int8" or "e4m3" for n x k codes, with one scale in all, or n, or (n, groups).
                "mxfp4" for bytes of (n, k / 2) or (n, k / 32, 16), with exponents of (n, k / 32).
            g_idx: GPTQ's. Pass it if there is one: groups that are out of order are an error.
            dtype: That of A. The default is that of 16-bit scales, and otherwise bf16.
        """
        number, read = _entry(READERS, format)
        given = {"codes": codes, "scales": scales} | ({} if zeros is None else {"zeros": zeros})
        for name, tensor in given.items():
            if tensors.require_tensor(name, tensor).device != codes.device or not tensor.numel():
                raise InvalidInputError(f"{name} is empty, or is not on {codes.device}")
        _require_dtype(dtype := dtype or (scales.dtype if scales.dtype in _DTYPES else _DTYPES[0]))
        if number != "e2m1" and scales.dtype not in (dtype, torch.float32):
            raise InvalidInputError(f"scales must be {dtype} or fp32, not {scales.dtype}")
        values, *factors = read(codes.detach(), scales.detach(), zeros)
        weight = cls.__new__(cls)
        weight._hold(number, values, factors, dtype)
        if g_idx is not None:
            k = weight.shape[0]
            groups = torch.arange(k) // (weight._quantization.group or k)
            if tensors.require_tensor("g_idx", g_idx).tolist() != groups.tolist():
                raise CantImplementError(
                    "g_idx has its groups out of order, as desc_act leaves them"
                )
        return weight

    def _hold(
        self, number: str, codes: torch.Tensor, factors: Sequence[torch.Tensor], dtype: torch.dtype
    ) -> None:
        """`codes` are n x k, one to a value, and `factors` n x groups."""
        (n, k), (scales, *zeros) = codes.shape, factors
        scale_type = {torch.float32: "fp32", torch.uint8: "e8m0"}.get(scales.dtype, "")
        points = ("int8points" if number == "int8" else "points") * len(zeros)
        own = Quantization(number, "", _group(k, scales.shape[1]), scale_type, points)
        if fault := own.size_fault({"n": n, "k": k}):
            raise CantImplementError(fault)
        stored = [scales, *(x if number == "int8" else x.to(dtype) for x in zeros)]
        stored = [each.contiguous().T for each in stored]
        has_whole_tiles = n % TILE_COLUMNS == k % TILE_DEPTH == 0
        if number == "uint4" and own.group and not scale_type and has_whole_tiles:  # the fastest
            own, stored = replace(own, order="tiled"), [torch.stack(stored, -1).flatten(1)]
        self.shape, self.dtype, self.device = torch.Size((k, n)), dtype, codes.device
        self._quantization, self._text = own, str(own)
        #: These two are as the problem has them.
        self._codes = (codec.pack(own, codes) if own.bits == 4 else codes.contiguous()).T
        self._factors = [each if own.group else each[0] for each in stored]

    def to_dense(self) -> torch.Tensor:
        """The k x n matrix that the kernel multiplies by."""
        return codec.dequantize(self._quantization, self._codes, self._factors, self.dtype)

    def __repr__(self) -> str:
        return f"QuantizedWeight({tuple(self.shape)}, {self._text}, {self.dtype}, {self.device})"


def unwrapped(
    a: torch.Tensor, weights: Sequence[Any]
) -> tuple[list[torch.Tensor], dict[str, torch.Tensor], str]:
    """For the B or the gated pair of a call: the codes, the extras by name, and the format."""
    first = weights[0]
    extras: dict[str, torch.Tensor] = {}
    for name, each in zip(("gate", "up") if len(weights) > 1 else "b", weights, strict=False):
        if not isinstance(each, QuantizedWeight) or each._text != first._text:
            raise InvalidInputError("both weights of a gated pair must have one quantised format")
        if each.dtype != a.dtype:
            raise InvalidInputError(f"a is {a.dtype}, but {name} was quantised for {each.dtype}")
        extras.update(zip((f"{name}_scales", f"{name}_zeros"), each._factors, strict=False))
    return [getattr(each, "_codes", each) for each in weights], extras, first._text
