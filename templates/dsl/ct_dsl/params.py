"""The kernel's one argument: the `Params` structs that the launcher packs, one for each sibling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Int64, Uint32
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

#: MLIR's mark for an index of getelementptr that is among the operands.
_DYNAMIC_INDEX = -(2**31)


@dataclass(frozen=True)
class Tensor:
    """A strided view of global memory. Its strides count bytes."""

    data: Int64
    batch_stride: Int64
    row_stride: Int64
    col_stride: Int64

    def address(self, batch: Any, row: Any, col: Any) -> Int64:
        start = self.data + Int64(batch) * self.batch_stride
        return start + Int64(row) * self.row_stride + Int64(col) * self.col_stride


class Params:
    """It is passed by value and stays in constant memory, where TMA can read its maps."""

    def __init__(
        self, offsets: Mapping[str, int], size_bytes: int, members: int, pointer: Any = None
    ) -> None:
        self._offsets = offsets
        self._size_bytes = size_bytes
        self._members = members
        self._pointer = llvm.mlir_zero(llvm.PointerType.get()) if pointer is None else pointer

    def member(self, index: Any) -> "Params":
        """Those of one sibling. The argument itself reads as the first's."""
        if self._members == 1:
            return self
        return Params(self._offsets, self._size_bytes, 1, self._past(index * self._size_bytes))

    def read(self, kind: type, name: str, past: int = 0) -> Any:
        return kind(llvm.load(kind.mlir_type, self._past(self._offsets[name] + past)))

    def size(self, name: str) -> Uint32:
        return self.read(Uint32, name)

    def tensor(self, name: str, value_bytes: int) -> Tensor:
        strides = (self.read(Int64, name, past) * value_bytes for past in (8, 16, 24))
        return Tensor(self.read(Int64, name), *strides)

    def tensor_map(self, name: str) -> Int64:
        return Int64(llvm.ptrtoint(Int64.mlir_type, self._pointer)) + self._offsets[name]

    def _past(self, count: Any) -> ir.Value:
        """The pointer, that many bytes on."""
        pointer, byte = self._pointer, ir.IntegerType.get_signless(8)
        offset, flags = Int64(count).ir_value(), llvm.GEPNoWrapFlags.none
        return llvm.getelementptr(pointer.type, pointer, [offset], [_DYNAMIC_INDEX], byte, flags)

    def __extract_mlir_values__(self) -> list[ir.Value]:
        return [self._pointer]

    def __new_from_mlir_values__(self, values: Sequence[ir.Value]) -> "Params":
        return Params(self._offsets, self._size_bytes, self._members, values[0])

    def __extract_mlir_attributes__(self) -> list[ir.Attribute]:
        total_bytes = self._members * self._size_bytes
        by_value = f"llvm.byval = !llvm.array<{total_bytes} x i8>, llvm.align = 128"
        return [ir.Attribute.parse(f"{{{by_value}, cute_nvgpu.grid_constant}}")]
