"""The main loop: one warpgroup multiplies its rows of a tile, a stage at a time."""

from typing import Any

import cutlass
from cutlass import Float32, Uint32, cute
from cutlass.cute.nvgpu import warpgroup

from . import barrier, config, operand, ptx
from .config import Gemm

BLOCK_ROWS = 64

#: A warpgroup's sums, in blocks of 64 rows. A gated pair doubles the blocks when the weights are
#: on the left, and the width of each block when they are on the right.
Sums = list[list[Float32]]


def _wgmma(g: Gemm, sums: list[Any] | None, lhs: Any, rhs: Any) -> list[Any]:
    """`sums + lhs rhs` or, given no sums, the product alone."""
    width = g.rhs.rows * len(g.rhs.maps)
    count = width // 2
    text = (
        f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{g.element}.{g.element} "
        f"{{{', '.join(f'${i}' for i in range(count))}}}, ${count}, ${count + 1}, "
        f"{int(bool(sums))}, 1, 1, {int(g.lhs.panel > 0)}, {int(g.rhs.panel > 0)};"
    )
    values = [lhs.ir_value(), rhs.ir_value(), *(sums or ())]
    constraints = ["=f"] * count + ["l", "l"] + [str(i) for i in range(count) if sums]
    return ptx.inline(text, values, constraints, [Float32.mlir_type] * count)


def _issue(g: Gemm, sums: Sums | None, first_row: Uint32, stage: Uint32, phase: Uint32) -> Sums:
    """Starts the WGMMAs of one stage."""
    start, moved = config.stage_start(g, 0), stage * (g.stage_bytes // 16)
    lhs = operand.descriptor_word(g.lhs, start + first_row * operand.ROW_BYTES) + moved
    rhs = operand.descriptor_word(g.rhs, start + g.lhs.bytes) + moved
    offsets = [
        part * g.lhs.part_bytes + block * BLOCK_ROWS * operand.ROW_BYTES
        for part in range(len(g.lhs.maps))
        for block in range(g.row_blocks)
    ]
    blocks = [[x.ir_value() for x in each] for each in sums] if sums else [None] * len(offsets)
    barrier.wait(config.full(g, stage), phase)
    warpgroup.fence()
    for step in range(operand.DEPTH // 16):
        b = operand.descriptor(g.rhs, rhs, 0, step)
        for i, offset in enumerate(offsets):
            blocks[i] = _wgmma(g, blocks[i], operand.descriptor(g.lhs, lhs, offset, step), b)
    warpgroup.commit_group()
    return [[Float32(x) for x in each] for each in blocks]


def _release(g: Gemm, stage: Uint32, lane: Uint32) -> None:
    if g.sharers > 1:
        barrier.arrive_at(config.empty(g, stage), lane, lane < g.sharers)
    else:
        barrier.arrive(config.empty(g, stage), lane == 0)


def _pinned(block: list[Float32]) -> list[Float32]:
    """Stops the compiler from moving reads of the sums above the wait for their WGMMAs."""
    constraints = ["=f"] * len(block) + [str(i) for i in range(len(block))]
    kinds = [Float32.mlir_type] * len(block)
    return [Float32(x) for x in ptx.inline("", [x.ir_value() for x in block], constraints, kinds)]


@cute.jit
def issue_tile(
    g: cutlass.Constexpr[Gemm],
    k_blocks: Uint32,
    first_row: Uint32,
    lane: Uint32,
    stage: Uint32,
    phase: Uint32,
) -> tuple[Sums, Uint32, Uint32]:
    """Returns with the last WGMMAs in flight, and the ring's position at their stage."""
    sums = _issue(g, None, first_row, stage, phase)
    for _ in cutlass.range(k_blocks - 1, unroll=1):
        previous = stage
        stage, phase = barrier.step(stage, phase, g.stages)
        sums = _issue(g, sums, first_row, stage, phase)
        warpgroup.wait_group(1)
        _release(g, previous, lane)
    return sums, stage, phase


def await_tile(g: Gemm, sums: Sums, stage: Uint32, lane: Uint32) -> Sums:
    warpgroup.wait_group(0)
    _release(g, stage, lane)
    return [_pinned(block) for block in sums]
