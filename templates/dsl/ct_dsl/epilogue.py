"""Drives a printed epilogue over a warp's chunks."""

from typing import Any

import cutlass
from cutlass import Uint32, cute

from . import barrier, config, ptx
from .chunk import Fragment, Place
from .config import Gemm
from .inputs import Held, StagedMatrix
from .mainloop import Sums
from .outputs import TmaOutput


def staged(g: Gemm) -> list[StagedMatrix]:
    return [each for each in g.inputs if isinstance(each, StagedMatrix)]


def _stores_by_tma(g: Gemm) -> bool:
    return any(isinstance(each, TmaOutput) for each in g.outputs)


def _stage(at: Place, chunk: Any) -> None:
    """Starts to load that chunk of the matrix inputs, if there is one."""
    if (exists := chunk < at.g.chunks) is False or not staged(at.g):
        return
    when = (at.lane == 0) & exists
    loaded = config.loaded(at.g, at.warp, chunk % at.g.input_slots)
    barrier.expect_bytes(loaded, sum(each.chunk_bytes(at) for each in staged(at.g)), when)
    for each in staged(at.g):
        each.stage(at, chunk, loaded, when)


def begin(at: Place) -> list[Held]:
    """Before the main loop, which then hides the latency of these loads."""
    for chunk in range(at.g.input_slots):
        _stage(at, chunk)
    return [each.fetch(at) for each in at.g.inputs]


def await_stores(g: Gemm, lane: Uint32, pending: int) -> None:
    """Waits until TMA has read all but that many of the warp's chunks."""
    if _stores_by_tma(g):
        ptx.asm_if(lane == 0, f"cp.async.bulk.wait_group.read {pending};")


def _finish(at: Place, held: list[Held], chunk: Any, products: list[Fragment]) -> None:
    """Computes and stores one chunk."""
    g = at.g
    if staged(g):
        slot = chunk % g.input_slots
        uses_a_tile = (g.chunks + g.input_slots - 1 - slot) // g.input_slots
        uses = at.tiles_done * uses_a_tile + chunk // g.input_slots
        barrier.wait(config.loaded(g, at.warp, slot), uses % 2)
    inputs = [each.read(at, own, chunk) for each, own in zip(g.inputs, held, strict=True)]
    results = [g.epilogue(*values) for values in zip(*products, *inputs, strict=True)]

    await_stores(g, at.lane, g.output_slots - 1)  # the store that last used this slot
    cute.arch.sync_warp()
    for output, values in zip(g.outputs, zip(*results, strict=True), strict=True):
        output.write(at, chunk, list(values))
    if _stores_by_tma(g) or staged(g):
        ptx.asm("fence.proxy.async.shared::cta;")
    cute.arch.sync_warp()
    for output in g.outputs:
        output.flush(at, chunk)
    if _stores_by_tma(g):
        ptx.asm_if(at.lane == 0, "cp.async.bulk.commit_group;")
    _stage(at, chunk + g.input_slots)


def _products(g: Gemm, sums: Sums, chunk: int) -> list[Fragment]:
    block, across = divmod(chunk, g.chunks_across)
    size = g.chunk_cols // 2
    return [
        sums[left * g.row_blocks + block][right * g.rhs.rows // 2 + across * size :][:size]
        for left in range(len(g.lhs.maps))
        for right in range(len(g.rhs.maps))
    ]


@cute.jit
def _select(
    g: cutlass.Constexpr[Gemm], sums: Sums, chunk: Uint32, among: cutlass.Constexpr[range]
) -> list[Fragment]:
    """Registers cannot be indexed, so a binary search of branches finds the chunk's sums."""
    found = _products(g, sums, among[0])
    if cutlass.const_expr(len(among) == 1):
        ptx.asm("")  # keeps the branches from becoming selects
    else:
        half = len(among) // 2
        if chunk < among[half]:
            found = _select(g, sums, chunk, among[:half])
        else:
            found = _select(g, sums, chunk, among[half:])
    return found


def _publish(at: Place, held: list[Held]) -> None:
    for each, own in zip(at.g.inputs, held, strict=True):
        each.publish(at, own)


@cute.jit
def run(at: Place, held: list[Held], sums: Sums) -> None:
    """A long epilogue stays a loop, to bound the compile time and the size of the code."""
    _publish(at, held)
    if cutlass.const_expr(at.g.unroll_chunks):
        for chunk in cutlass.range_constexpr(at.g.chunks):
            _finish(at, held, chunk, _products(at.g, sums, chunk))
    else:
        every = range(at.g.chunks)
        for index in cutlass.range(at.g.chunks, unroll=1):
            _finish(at, held, Uint32(index), _select(at.g, sums, Uint32(index), every))
