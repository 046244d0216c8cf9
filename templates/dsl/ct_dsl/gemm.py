"""The persistent, warp-specialised Hopper GEMM.

It computes lhs x rhs^T, where lhs is A and rhs is B or, with swapped operands, the reverse.
Cooperative: the consumer warpgroups share each tile, a band of rows each.
Ping-pong: two groups take tiles in turn, so one's epilogue hides behind the other's main loop.
"""

import cutlass
from cutlass import Uint32, cute

from . import barrier, config, epilogue, mainloop, ptx, scheduler
from .barrier import GROUP_THREADS, GROUP_WARPS, TURN, WARP_THREADS
from .chunk import Place
from .config import Gemm
from .params import Params
from .producer import produce


@cute.jit
def _consume(g: cutlass.Constexpr[Gemm], params: Params, warp: Uint32, lane: Uint32) -> None:
    units, k_blocks = scheduler.units(g, params), scheduler.k_blocks(params)
    unit, step = scheduler.first_unit(g), scheduler.unit_step(g)
    group = warp // GROUP_WARPS
    stage, phase, tiles_done = Uint32(0), Uint32(0), Uint32(0)
    if cutlass.const_expr(g.pingpong):
        first_row = Uint32(0)
        unit += group * step
        stage, phase = barrier.skip(stage, phase, g.stages, group * k_blocks)
    else:
        first_row = group * (g.row_blocks * mainloop.BLOCK_ROWS)
    cute.arch.griddepcontrol_wait()

    while unit < units:
        tile = scheduler.tile_of(g, params, unit)
        at = Place(g, params.member(tile.member), warp, lane, first_row, tile, tiles_done)
        held = epilogue.begin(at)
        # Taking turns also keeps a group from running a lap ahead in the ring.
        if cutlass.const_expr(g.pingpong):
            barrier.named_wait(TURN + group, 2 * GROUP_THREADS, unit >= step)
        sums, stage, phase = mainloop.issue_tile(g, k_blocks, first_row, lane, stage, phase)
        if cutlass.const_expr(g.pingpong):
            barrier.named_arrive(TURN + (group ^ 1), 2 * GROUP_THREADS, unit + step < units)
        epilogue.run(at, held, mainloop.await_tile(g, sums, stage, lane))

        stage, phase = barrier.skip(stage, phase, g.stages, k_blocks * int(g.pingpong) + 1)
        unit += step * (1 + int(g.pingpong))
        tiles_done += 1
    epilogue.await_stores(g, lane, 0)  # shared memory must outlive the stores that read it


def _prepare(g: Gemm, params: Params, warp: Uint32, lane: Uint32) -> None:
    """The barriers exist before any thread, here or in the other CTA, touches them."""
    readers = (GROUP_WARPS if g.pingpong else g.consumer_warps) * g.sharers
    # A warp sets barriers up one at a time, and the first load waits for all, so they share them.
    is_first = (warp < g.consumer_warps) & (lane == 0)
    for first in range(0, g.stages, g.consumer_warps):
        has_stage = is_first & (warp + first < g.stages)
        barrier.init(config.full(g, warp + first), 1, has_stage)
        barrier.init(config.empty(g, warp + first), readers, has_stage)
    for slot in range(g.input_slots if epilogue.staged(g) else 0):
        barrier.init(config.loaded(g, warp, slot), 1, is_first)
    cute.arch.mbarrier_init_fence()
    will_load = (warp == g.consumer_warps) & (lane == 0)
    for own in map(params.member, range(g.members)):
        for name in (*g.lhs.maps, *g.rhs.maps):
            ptx.asm_if(will_load, "prefetch.tensormap [$0];", own.tensor_map(name))
    cute.arch.sync_threads()
    if g.sharers > 1:
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()


@cute.jit
def gemm(g: cutlass.Constexpr[Gemm], params: Params) -> None:
    thread = Uint32(cute.arch.thread_idx()[0])
    warp = Uint32(cute.arch.make_warp_uniform(thread // WARP_THREADS))
    lane = thread % WARP_THREADS
    _prepare(g, params, warp, lane)

    if warp >= g.consumer_warps:
        if cutlass.const_expr(g.registers[0] > 0):
            cute.arch.setmaxregister_decrease(g.registers[1])
        if warp == g.consumer_warps:
            with cute.arch.elect_one():
                produce(g, params)
    else:
        if cutlass.const_expr(g.registers[0] > 0):
            cute.arch.setmaxregister_increase(g.registers[0])
        _consume(g, params, warp, lane)
