"""The epilogue's outputs.

Every lane calls `write` with its values of a chunk and, once the warp has synchronised, `flush`.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Uint32

from . import formats, ptx
from .barrier import WARP_THREADS
from .chunk import CHUNK_ROWS, Buffer, Fragment, Place


@dataclass(frozen=True)
class Output:
    field: str
    dtype: str
    #: Where its buffers start in the scratch area.
    offset: int = 0

    def write(self, at: Place, chunk: Any, values: Fragment) -> None:
        self._buffer(at, chunk).put(values)

    def _buffer(self, at: Place, chunk: Any) -> Buffer:
        slot = (at.tiles_done * at.g.chunks + chunk) % at.g.output_slots
        return Buffer(at, self.dtype, self.offset, at.g.output_slots, slot)

    def _store(self, at: Place, row: Uint32, col: Uint32, values: dict[Any, Uint32]) -> None:
        """`values` are by their (rows, columns) past that corner. None goes past the edge."""
        target = at.params.tensor(self.field, formats.size_bytes(self.dtype))
        corner = target.address(at.tile.batch, row, col)
        rows, cols = at.params.size("rows"), at.params.size("cols")
        text = f"st.global.{formats.bits(self.dtype)} [$0], $1;"
        for (down, across), stored in values.items():
            address = corner + target.row_stride * down + target.col_stride * across
            ptx.asm_if((row + down < rows) & (col + across < cols), text, address, stored)


class TmaOutput(Output):
    """Through shared memory and a TMA store, which clips at the edges."""

    def flush(self, at: Place, chunk: Any) -> None:
        target = at.params.tensor_map(self.field)
        ptx.tma_store(target, at.corner(chunk), self._buffer(at, chunk).start, at.lane == 0)


class StridedOutput(Output):
    """For rows that TMA cannot address. Shared memory turns the fragments into runs along a row."""

    def flush(self, at: Place, chunk: Any) -> None:
        buffer, run = self._buffer(at, chunk), min(at.g.chunk_cols, WARP_THREADS)
        row, col = at.lane // run, at.lane % run
        text = f"ld.shared.{formats.bits(self.dtype)} $0, [$1];"
        values = {
            (down, right): ptx.asm(text, buffer.address(row + down, col + right), results=[Uint32])[
                0
            ]
            for down in range(0, CHUNK_ROWS, WARP_THREADS // run)
            for right in range(0, at.g.chunk_cols, run)
        }
        self._store(at, at.row(chunk) + row, at.col(chunk) + col, values)


class DirectOutput(Output):
    """Straight from registers. With swapped operands the output is small, and rows contiguous."""

    def write(self, at: Place, chunk: Any, values: Fragment) -> None:
        row, col = at.row(chunk) + at.row_in_chunk(0), at.col(chunk) + at.col_in_chunk(0)
        stored = {
            (i // 2 % 2 * 8, i // 4 * 8 + i % 2): formats.encode(self.dtype, value)
            for i, value in enumerate(values)
        }
        self._store(at, row, col, stored)

    def flush(self, at: Place, chunk: Any) -> None:
        pass
