"""The epilogue's unit of work.

Each warp walks its own rows of a tile in chunks of 16 rows, with its own buffers, so that warps
never wait for one another. A chunk's number is an int, or a Uint32 where the chunks stay a loop.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Uint32

from . import config, formats
from .barrier import GROUP_WARPS
from .config import Gemm
from .mainloop import BLOCK_ROWS
from .params import Params
from .ptx import asm
from .scheduler import Tile

CHUNK_ROWS = 16

#: One thread's values of a chunk, in the order of WGMMA's accumulators.
Fragment = list[Float32]


@dataclass(frozen=True)
class Place:
    """Where a thread is, and which tile it works on."""

    g: Gemm
    params: Params
    warp: Uint32
    lane: Uint32
    #: Of the warpgroup, within the tile.
    first_row: Uint32
    tile: Tile
    tiles_done: Uint32

    @property
    def indices(self) -> range:
        """Those of a fragment's values."""
        return range(self.g.chunk_cols // 2)

    def row_block(self, chunk: Any) -> Any:
        return chunk // self.g.chunks_across

    def col_in_tile(self, chunk: Any) -> Any:
        return chunk % self.g.chunks_across * self.g.chunk_cols

    def row(self, chunk: Any) -> Uint32:
        own = self.first_row + self.warp % GROUP_WARPS * CHUNK_ROWS
        return self.tile.row + own + self.row_block(chunk) * BLOCK_ROWS

    def col(self, chunk: Any) -> Uint32:
        return self.tile.col + self.col_in_tile(chunk)

    def corner(self, chunk: Any) -> tuple[Uint32, Uint32, Uint32]:
        """In TMA's order."""
        return self.col(chunk), self.row(chunk), self.tile.batch

    def row_in_chunk(self, i: int) -> Uint32:
        return self.lane // 4 + i // 2 % 2 * 8

    def col_in_chunk(self, i: int) -> Uint32:
        return self.lane % 4 * 2 + (i // 4 * 8 + i % 2)


class Buffer:
    """One chunk in shared memory, in TMA's swizzled layout.

    A tensor has `slots` of them for each warp, starting `offset` bytes into the scratch area.
    """

    def __init__(self, at: Place, dtype: str, offset: int, slots: int, slot: Any) -> None:
        self._at, self._dtype = at, dtype
        self._row_bytes = at.g.chunk_cols * formats.size_bytes(dtype)
        own = (at.warp * slots + slot) * (CHUNK_ROWS * self._row_bytes)
        self.start = config.scratch(at.g) + offset + own

    def address(self, row: Uint32, col: Uint32) -> Uint32:
        swizzle = row * self._row_bytes >> 3 & self._row_bytes - 16
        return (
            self.start + row * self._row_bytes + (col * formats.size_bytes(self._dtype) ^ swizzle)
        )

    def put(self, values: Fragment) -> None:
        dtype = self._dtype
        if dtype in formats.PAIRED:
            for i in self._at.indices[::8]:
                pairs = [formats.pack(dtype, *values[j : j + 2]) for j in range(i, i + 8, 2)]
                text = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};"
                asm(text, self._matrix_row(i), *pairs)
        else:
            for i in self._at.indices[::2]:
                two = [formats.encode(dtype, value) for value in values[i : i + 2]]
                asm(f"st.shared.v2.{formats.bits(dtype)} [$0], {{$1, $2}};", self._two(i), *two)

    def get(self) -> Fragment:
        dtype, values = self._dtype, []
        if dtype in formats.PAIRED:
            for i in self._at.indices[::8]:
                text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
                for pair in asm(text, self._matrix_row(i), results=[Uint32] * 4):
                    values += formats.unpack(dtype, pair)
        else:
            for i in self._at.indices[::2]:
                text = f"ld.shared.v2.{formats.bits(dtype)} {{$0, $1}}, [$2];"
                two = asm(text, self._two(i), results=[Uint32] * 2)
                values += [formats.decode(dtype, each) for each in two]
        return values

    def _two(self, i: int) -> Uint32:
        return self.address(self._at.row_in_chunk(i), self._at.col_in_chunk(i))

    def _matrix_row(self, i: int) -> Uint32:
        """The 16 bytes that this lane names to ldmatrix or stmatrix, for values i to i + 7."""
        return self.address(self._at.lane % 16, self._at.lane // 16 * 8 + 2 * i)
