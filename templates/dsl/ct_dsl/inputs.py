"""The epilogue's extra inputs.

Each kind starts its loads before the main loop (`fetch`), makes them visible after it (`publish`),
and then hands out one chunk at a time (`read`). What it fetched comes back to it as `held`.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Uint32

from . import barrier, config, formats, ptx
from .barrier import GROUP_THREADS, GROUP_WARPS, WARP_THREADS, choose, least
from .chunk import CHUNK_ROWS, Buffer, Fragment, Place

Held = list[Uint32]


@dataclass(frozen=True)
class Input:
    field: str
    dtype: str = "fp32"
    #: Where its buffer starts in the scratch area.
    offset: int = 0

    def fetch(self, at: Place) -> Held:
        return []

    def publish(self, at: Place, held: Held) -> None:
        pass

    def _load(self, at: Place, row: Any = None, col: Any = None) -> Uint32:
        """Past the edge, the last row or column repeats. Its results are never stored."""
        row = 0 if row is None else least(row, at.params.size("rows") - 1)
        col = 0 if col is None else least(col, at.params.size("cols") - 1)
        source = at.params.tensor(self.field, formats.size_bytes(self.dtype))
        return formats.load(self.dtype, source.address(at.tile.batch, row, col))


class Number(Input):
    """A number passed with the launch."""

    def read(self, at: Place, held: Held, chunk: Any) -> Fragment:
        return [at.params.read(Float32, self.field)] * len(at.indices)


class Scalar(Input):
    """One value in device memory."""

    def fetch(self, at: Place) -> Held:
        return [self._load(at)]

    def read(self, at: Place, held: Held, chunk: Any) -> Fragment:
        return [formats.decode(self.dtype, held[0])] * len(at.indices)


class RowVector(Input):
    """One value a row, held in registers."""

    def fetch(self, at: Place) -> Held:
        firsts = range(0, at.g.chunks, at.g.chunks_across)
        return [self._load(at, row=at.row(x) + at.row_in_chunk(i)) for x in firsts for i in (0, 2)]

    def read(self, at: Place, held: Held, chunk: Any) -> Fragment:
        two = held[:2]
        for block in range(1, at.g.row_blocks):
            is_it = Uint32(at.row_block(chunk)) == block
            two = [choose(is_it, held[2 * block + half], two[half]) for half in (0, 1)]
        values = [formats.decode(self.dtype, each) for each in two]
        return [values[i // 2 % 2] for i in at.indices]


class ColumnVector(Input):
    """One value a column. The warpgroup loads it together, and shares it as fp32."""

    def fetch(self, at: Place) -> Held:
        return [self._load(at, col=at.tile.col + col) for col in self._own_columns(at)]

    def publish(self, at: Place, held: Held) -> None:
        own = barrier.VECTORS + at.warp // GROUP_WARPS
        barrier.named_wait(own, GROUP_THREADS)  # the last tile's values have been read
        for col, stored in zip(self._own_columns(at), held, strict=True):
            value = formats.decode(self.dtype, stored)
            ptx.asm_if(col < at.g.rhs.rows, "st.shared.f32 [$0], $1;", self._shared(at, col), value)
        barrier.named_wait(own, GROUP_THREADS)  # this tile's have been written

    def read(self, at: Place, held: Held, chunk: Any) -> Fragment:
        values = []
        for i in at.indices[::4]:
            address = self._shared(at, at.col_in_chunk(i) + at.col_in_tile(chunk))
            values += 2 * ptx.asm(
                "ld.shared.v2.f32 {$0, $1}, [$2];", address, results=[Float32] * 2
            )
        return values

    def _own_columns(self, at: Place) -> list[Uint32]:
        thread = at.warp % GROUP_WARPS * WARP_THREADS + at.lane
        return [thread + first for first in range(0, at.g.rhs.rows, GROUP_THREADS)]

    def _shared(self, at: Place, col: Uint32) -> Uint32:
        index = at.warp // GROUP_WARPS * at.g.rhs.rows + col
        return config.scratch(at.g) + self.offset + index * 4


class StagedMatrix(Input):
    """A whole matrix that TMA loads a few chunks ahead of their use."""

    def chunk_bytes(self, at: Place) -> int:
        return CHUNK_ROWS * at.g.chunk_cols * formats.size_bytes(self.dtype)

    def stage(self, at: Place, chunk: Any, loaded: Uint32, when: Any) -> None:
        source = at.params.tensor_map(self.field)
        ptx.tma_load(self._buffer(at, chunk).start, source, at.corner(chunk), loaded, when)

    def read(self, at: Place, held: Held, chunk: Any) -> Fragment:
        return self._buffer(at, chunk).get()

    def _buffer(self, at: Place, chunk: Any) -> Buffer:
        return Buffer(at, self.dtype, self.offset, at.g.input_slots, chunk % at.g.input_slots)


class StridedMatrix(Input):
    """A whole matrix with any strides, read a value at a time."""

    def read(self, at: Place, held: Held, chunk: Any) -> Fragment:
        row, col = at.row(chunk), at.col(chunk)
        places = [(row + at.row_in_chunk(i), col + at.col_in_chunk(i)) for i in at.indices]
        return [formats.decode(self.dtype, x) for x in [self._load(at, *each) for each in places]]
