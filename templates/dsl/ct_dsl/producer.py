"""The producer: one thread that keeps the ring of stages full."""

import cutlass
from cutlass import Uint32, cute

from . import barrier, config, operand, scheduler
from .config import Gemm
from .params import Params


@cute.jit
def produce(g: cutlass.Constexpr[Gemm], params: Params) -> None:
    units, k_blocks = scheduler.units(g, params), scheduler.k_blocks(params)
    unit, rank = scheduler.first_unit(g), scheduler.rank(g)
    member, batch, row, col = scheduler.tile_of(g, params, unit)
    stage, phase = Uint32(0), Uint32(0)

    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()

    while unit < units:
        own = params.member(member)
        for block in cutlass.range(k_blocks, unroll=1):
            k = Uint32(block) * operand.DEPTH
            start, full = config.stage_start(g, stage), config.full(g, stage)
            barrier.wait(config.empty(g, stage), phase ^ 1)
            barrier.expect_bytes(full, g.stage_bytes)
            operand.load(g.lhs, own, start, full, (batch, row, k), rank)
            operand.load(g.rhs, own, start + g.lhs.bytes, full, (batch, col, k), rank)
            stage, phase = barrier.step(stage, phase, g.stages)
        unit += scheduler.unit_step(g)
        member, batch, row, col = scheduler.tile_of(g, params, unit)

    if cutlass.const_expr(g.sharers > 1):
        # The other CTA's consumers still arrive on our barriers, so ours must outlive them.
        for _ in cutlass.range(g.stages, unroll=1):
            barrier.wait(config.empty(g, stage), phase ^ 1)
            stage, phase = barrier.step(stage, phase, g.stages)
