"""One side of the product: its layout in a stage, how TMA fills it, and how WGMMA reads it."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int64, Uint32

from . import ptx
from .params import Params

DEPTH = 64
VALUE_BYTES = 2
ROW_BYTES = DEPTH * VALUE_BYTES
#: WGMMA's code for each span of the swizzle.
_SWIZZLES = {128: 1, 64: 2}


@dataclass(frozen=True)
class Operand:
    """Each of `maps` (two for a gated pair) gives `rows` rows of 64 16-bit values along K.

    With a `panel` of 0 they are K-major. Otherwise they are cut into panels of that many
    contiguous rows. `sharers` CTAs need the same rows: each loads a slice and multicasts it.
    """

    maps: tuple[str, ...]
    rows: int
    panel: int
    sharers: int

    @property
    def part_bytes(self) -> int:
        return self.rows * ROW_BYTES

    @property
    def bytes(self) -> int:
        return len(self.maps) * self.part_bytes

    @property
    def line_bytes(self) -> int:
        """The contiguous run in shared memory, which is also the span of the swizzle."""
        return self.panel * VALUE_BYTES or ROW_BYTES


def load(
    side: Operand, params: Params, start: Uint32, full: Uint32, corner: tuple[Any, ...], rank: Any
) -> None:
    """Issues this CTA's share of the boxes that make up one stage."""
    batch, row, k = corner
    first_line = rank % side.sharers * ((DEPTH if side.panel else side.rows) // side.sharers)
    for part, name in enumerate(side.maps):
        for r in range(0, side.rows, side.panel or side.rows):
            target = start + part * side.part_bytes + r * ROW_BYTES + first_line * side.line_bytes
            box = (row + r, k + first_line, batch) if side.panel else (k, row + first_line, batch)
            if side.sharers > 1:
                ptx.tma_multicast(target, params.tensor_map(name), box, full, 2**side.sharers - 1)
            else:
                ptx.tma_load(target, params.tensor_map(name), box, full)


def descriptor_word(side: Operand, first_row: Uint32) -> Uint32:
    """The low word of the WGMMA descriptor that starts there. Addresses count 16 bytes."""
    leading = side.panel * ROW_BYTES // 16 or 1
    return (first_row >> 4 & 0x3FFF) | leading << 16


def descriptor(side: Operand, word: Uint32, past_bytes: int, step: int) -> Int64:
    """A descriptor moved on by whole bytes, then to the `step`-th 16 values of K."""
    past_bytes += step * 16 * (side.line_bytes if side.panel else VALUE_BYTES)
    high = 8 * side.line_bytes // 16 | _SWIZZLES[side.line_bytes] << 30
    return ptx.pure(Int64, f"mov.b64 $0, {{$1, {high:#x}}};", word + past_bytes // 16)
