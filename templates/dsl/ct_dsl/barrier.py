"""Barriers, and the ring of shared-memory stages that they guard."""

from typing import Any

import cutlass
from cutlass import Uint32

from .ptx import asm, asm_if

WARP_THREADS = 32
GROUP_THREADS = 128
GROUP_WARPS = GROUP_THREADS // WARP_THREADS
BARRIER_BYTES = 8

# Ids of the hardware's named barriers, to which a warpgroup adds its number.
TURN = 1  # this ping-pong group may use the tensor cores
VECTORS = 3  # this group's copy of a column vector

# A wait of about ten seconds is a bug. It ends the kernel with an illegal-address error. With
# `trap` in it, ptxas would spill whatever setmaxnreg grants. See `count_wrap` in ct/barrier.cuh.
_WAIT = """{
.reg .pred open, late;
.reg .u32 seen, wraps;
.reg .u64 null;
mbarrier.try_wait.parity.shared::cta.b64 open, [$0], $1;
@open bra DONE;
mov.u32 seen, %clock_hi;
and.b32 seen, seen, 1;
mov.u64 null, 0;
AGAIN:
mov.u32 wraps, %clock_hi;
xor.b32 wraps, wraps, seen;
and.b32 wraps, wraps, 1;
add.u32 seen, seen, wraps;
setp.gt.u32 late, seen, 5;
@late st.global.u32 [null], 0;
mbarrier.try_wait.parity.shared::cta.b64 open, [$0], $1;
@!open bra AGAIN;
DONE:
}"""


def init(barrier: Uint32, arrivals: int, when: Any) -> None:
    asm_if(when, "mbarrier.init.shared::cta.b64 [$0], $1;", barrier, arrivals)


def wait(barrier: Uint32, phase: Uint32) -> None:
    asm(_WAIT, barrier, phase)


def expect_bytes(barrier: Uint32, count: int, when: Any = True) -> None:
    asm_if(when, "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", barrier, count)


def arrive(barrier: Uint32, when: Any) -> None:
    asm_if(when, "mbarrier.arrive.shared::cta.b64 _, [$0];", barrier)


def arrive_at(barrier: Uint32, cta_rank: Uint32, when: Any) -> None:
    asm(
        "{ .reg .b32 remote; @$2 mapa.shared::cluster.u32 remote, $0, $1; "
        "@$2 mbarrier.arrive.shared::cluster.b64 _, [remote]; }",
        *(barrier, cta_rank, when),
    )


def named_wait(number: Uint32, threads: int, when: Any = True) -> None:
    asm_if(when, f"bar.sync $0, {threads};", number)


def named_arrive(number: Uint32, threads: int, when: Any) -> None:
    asm_if(when, f"bar.arrive $0, {threads};", number)


def step(stage: Uint32, phase: Uint32, stages: int) -> tuple[Uint32, Uint32]:
    """The next position in a ring. The phase flips on each lap."""
    wraps = stage == stages - 1
    return choose(wraps, 0, stage + 1), choose(wraps, phase ^ 1, phase)


def skip(stage: Uint32, phase: Uint32, stages: int, count: Uint32) -> tuple[Uint32, Uint32]:
    return (stage + count) % stages, phase ^ ((stage + count) // stages & 1)


def choose(condition: Any, yes: Any, no: Any) -> Uint32:
    return Uint32(cutlass.select_(condition, Uint32(yes), Uint32(no)))


def least(x: Any, y: Any) -> Uint32:
    return choose(x < y, x, y)
