"""Which output tiles a CTA computes, and in what order.

Clusters take units of work in turn. A unit is one tile for each CTA of the cluster. Siblings lie
side by side in one grid of units, and each starts on a whole unit.
"""

from typing import NamedTuple

from cutlass import Uint8, Uint32, cute

from .barrier import choose, least
from .config import Gemm
from .operand import DEPTH
from .params import Params


class Tile(NamedTuple):
    """A tile's corner. It may lie past the edge when a cluster overhangs the matrix."""

    member: Uint32
    batch: Uint32
    row: Uint32
    col: Uint32


def rank(g: Gemm) -> Uint32:
    return Uint32(cute.arch.block_idx()[0]) % g.sharers


def first_unit(g: Gemm) -> Uint32:
    return Uint32(cute.arch.block_idx()[0]) // g.sharers


def unit_step(g: Gemm) -> Uint32:
    return Uint32(cute.arch.grid_dim()[0]) // g.sharers


def _count(params: Params, size: str, each: int) -> Uint32:
    return (params.size(size) + (each - 1)) // each


def _member_grid(g: Gemm, params: Params, member: int) -> list[Uint32]:
    """Its units down and across. CTAs that share one side lie along the other."""
    own = params.member(member)
    down = _count(own, "rows", g.lhs.rows * g.rhs.sharers)
    return [down, _count(own, "cols", g.rhs.rows * g.lhs.sharers)]


def _grid(g: Gemm, params: Params) -> list[Uint32]:
    grid, joined = _member_grid(g, params, 0), int(not g.join_rows)
    for member in range(1, g.members):
        grid[joined] += _member_grid(g, params, member)[joined]
    return grid


def units(g: Gemm, params: Params) -> Uint32:
    down, across = _grid(g, params)
    return down * across * params.size("batches")


def k_blocks(params: Params) -> Uint32:
    return _count(params, "depth", DEPTH)


def tile_of(g: Gemm, params: Params, unit: Uint32) -> Tile:
    """Units are walked in bands `swizzle` wide, so that a wave shares its operands in L2."""
    down, across = _grid(g, params)
    band_cols = Uint32(params.read(Uint8, "band_cols")) != 0
    banded, swept = choose(band_cols, across, down), choose(band_cols, down, across)
    batch = unit // (banded * swept)
    unit -= batch * banded * swept

    full_width = least(params.size("swizzle"), banded)
    band = unit // (full_width * swept)
    unit -= band * full_width * swept
    width = least(full_width, banded - band * full_width)
    within = band * full_width + unit % width
    # Odd bands run backwards, and so begin with the operand that L2 still holds.
    along = choose(band % 2 == 1, swept - 1 - unit // width, unit // width)

    place = [choose(band_cols, along, within), choose(band_cols, within, along)]
    member, joined = Uint32(0), int(not g.join_rows)
    for earlier in range(g.members - 1):
        count = _member_grid(g, params, earlier)[joined]
        is_past = (member == earlier) & (place[joined] >= count)
        place[joined] -= choose(is_past, count, 0)
        member += choose(is_past, 1, 0)

    row = place[0] * g.rhs.sharers + rank(g) % g.rhs.sharers
    col = place[1] * g.lhs.sharers + rank(g) % g.lhs.sharers
    return Tile(member, batch, row * g.lhs.rows, col * g.rhs.rows)
