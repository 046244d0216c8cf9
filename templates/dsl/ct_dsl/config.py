"""The printed constants of one kernel, and the layout of shared memory that follows from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Uint8, Uint32, cute

from .barrier import BARRIER_BYTES, GROUP_WARPS
from .operand import Operand


@dataclass(frozen=True, kw_only=True)
class Gemm:
    """Rows and columns are WGMMA's: with swapped operands, rows run along N."""

    lhs: Operand
    rhs: Operand
    #: The operands' type, by its name in PTX.
    element: str
    stages: int
    #: How many sibling GEMMs there are, and whether they lie side by side along the rows.
    members: int
    join_rows: bool
    pingpong: bool
    consumers: int
    row_blocks: int
    #: The registers of a consumer and of the producer. 0 leaves them as launched.
    registers: tuple[int, int]
    chunk_cols: int
    unroll_chunks: bool
    input_slots: int
    output_slots: int
    scratch_bytes: int
    smem_bytes: int
    #: From one value of each product and input to one value of each output.
    epilogue: Callable[..., Sequence[Any]]
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]

    def __post_init__(self) -> None:
        barriers = 2 * self.stages + self.consumer_warps * self.input_slots
        used = self.stages * self.stage_bytes + self.scratch_bytes + barriers * BARRIER_BYTES
        if used > self.smem_bytes:
            raise ValueError(f"it uses {used} bytes of shared memory, and has {self.smem_bytes}")

    @property
    def sharers(self) -> int:
        """The CTAs of a cluster."""
        return self.lhs.sharers * self.rhs.sharers

    @property
    def stage_bytes(self) -> int:
        return self.lhs.bytes + self.rhs.bytes

    @property
    def consumer_warps(self) -> int:
        return self.consumers * GROUP_WARPS

    @property
    def chunks_across(self) -> int:
        return self.rhs.rows // self.chunk_cols

    @property
    def chunks(self) -> int:
        return self.row_blocks * self.chunks_across


def stage_start(g: Gemm, stage: Any) -> Uint32:
    return Uint32(cute.arch.get_dyn_smem(Uint8, 1024).toint()) + stage * g.stage_bytes


def scratch(g: Gemm) -> Uint32:
    """The epilogue's area."""
    return stage_start(g, g.stages)


def full(g: Gemm, stage: Any) -> Uint32:
    """The barrier that opens when TMA has filled the stage."""
    return scratch(g) + g.scratch_bytes + stage * BARRIER_BYTES


def empty(g: Gemm, stage: Any) -> Uint32:
    """Opens when every warp that reads the stage, in the cluster, is done."""
    return full(g, g.stages + stage)


def loaded(g: Gemm, warp: Any, slot: Any) -> Uint32:
    """Opens when a warp's chunk of the matrix inputs has arrived."""
    return empty(g, g.stages + warp * g.input_slots + slot)
