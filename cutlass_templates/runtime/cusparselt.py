"""cuSPARSELt's packed weights, which torch's semi-structured tensors hold."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.sparse import SparseSemiStructuredTensor, SparseSemiStructuredTensorCUSPARSELT
from torch.utils.weak import WeakIdKeyDictionary

from cutlass_templates import compat
from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.runtime import driver
from cutlass_templates.runtime.sparse import BLOCK_ROWS, SparseWeight, pruned
from cutlass_templates.runtime.tensors import torch_dtype
from cutlass_templates.space.collective import SPARSE_TILE_K
from cutlass_templates.spec.dtypes import DTYPES
from cutlass_templates.spec.problem import GemmProblem

#: The rows of A that cuSPARSELt takes are a multiple of this.
_ROW_MULTIPLE = 8
#: A longer side is probed at a size with the same remainder.
_PROBE_PERIOD = 1024


def compress(weight: torch.Tensor) -> torch.Tensor:
    """From a dense k x n weight to a tensor of n rows."""
    packed: torch.Tensor = compat.cslt_compress(weight.T.contiguous())
    return packed


def multiply(
    a: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, out_layout: str
) -> torch.Tensor:
    """As torch does it for `F.linear`."""
    padding = -len(a) % _ROW_MULTIPLE
    padded = torch.nn.functional.pad(a, (0, 0, 0, padding)) if padding else a
    result: torch.Tensor = compat.cslt_sparse_mm(
        packed, padded.T, bias, transpose_result=out_layout == "r"
    )
    return (result if out_layout == "r" else result.T)[: len(a)]


@cache
def _packs_like_us(k: int, n: int, dtype: torch.dtype, device: torch.device) -> bool:
    if device.type == "cuda" and driver.is_capturing(device.index):
        raise CantImplementError("cuSPARSELt's format cannot be checked in a CUDA graph's capture")
    generator = torch.Generator(device).manual_seed(0)
    draft = torch.empty((k, n), dtype=dtype, device=device).uniform_(1, 2, generator=generator)
    weight = pruned(draft, generator)
    try:
        return torch.equal(SparseWeight._around(compress(weight), k).to_dense(), weight)
    except InvalidInputError:
        return False


def has_whole_blocks(k: int, n: int) -> bool:
    """Of metadata. cuSPARSELt lays out a partial block in other ways."""
    return n % BLOCK_ROWS == 0 and k % SPARSE_TILE_K == 0


def packs_like_us(k: int, n: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Its format is not documented, so each process checks it on a weight of its own."""
    if not has_whole_blocks(k, n):
        return False
    k, n = (min(size, _PROBE_PERIOD + size % _PROBE_PERIOD) for size in (k, n))
    return _packs_like_us(k, n, dtype, device)


def require_our_order(problem: GemmProblem, device: torch.device) -> None:
    """For a problem whose B will come as cuSPARSELt's tensor."""
    dtype = torch_dtype(DTYPES[problem.dtype])
    if not packs_like_us(int(problem.k), int(problem.n), dtype, device):
        raise CantImplementError("cuSPARSELt packs this weight in an order that we cannot read")


def around(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """The inputs of such a problem, as its kernel takes them."""
    a, packed, *rest = inputs
    return a, SparseWeight._around(packed, a.shape[-1]), *rest


#: By torch's own packed tensor: its version, and our copy.
_converted = WeakIdKeyDictionary()


def from_semi_structured(b: SparseSemiStructuredTensor) -> SparseWeight:
    """A weight that we cannot read in place is packed again, once for as long as it lives."""
    if b.packed_t is None:
        raise InvalidInputError("a semi-structured b must be sparse along k: pass `weight.t()`")
    k, n = b.shape
    is_candidate = isinstance(b, SparseSemiStructuredTensorCUSPARSELT) and b.dtype.itemsize == 2
    if is_candidate and len(b.packed_t) == n and packs_like_us(k, n, b.dtype, b.device):
        return SparseWeight._around(b.packed_t, k)
    state = (b.shape, 0 if b.packed_t.is_inference() else b.packed_t._version)
    if (found := _converted.get(b.packed_t)) is None or found[0] != state:
        found = _converted[b.packed_t] = (state, SparseWeight(b))
    weight: SparseWeight = found[1]
    return weight
