"""The Hopper kernel's constraints, and all that is derived from a config."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from cutlass_templates.errors import CantImplementError
from cutlass_templates.spec.config import SCHEDULES, GemmConfig
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.launch import round_up
from cutlass_templates.spec.problem import GemmProblem

TILE_K = 64
ROW_BYTES = 2 * TILE_K
WGMMA_ROWS = 64
MAX_WGMMA_COLS = 256
CHUNK_ROWS = 16
SLOTS = 2
MAX_CLUSTER = 8
MAX_SIZE = 2**31 - 2**12  # TMA's coordinates are 32-bit, and a tile may overhang the edge
OPERAND_DTYPES = ("bf16", "fp16")
OUTPUT_DTYPES = ("bf16", "fp16", "fp32", "bool")

_MIN_STAGES = 3
_MAX_STAGES = 16
_AMPLE_STAGES = 5  # beyond this, shared memory is better spent on wider stores
_BARRIER_BYTES = 512
_SMEM_RESERVED_BYTES = 1024  # the driver's share of each CTA
#: By number of consumer warpgroups: the registers of a consumer and of the producer (0 leaves
#: them as launched), and the most accumulators that still leave the epilogue room.
_REGISTERS = {1: (0, 0, 128), 2: (240, 24, 208), 3: (160, 32, 112)}


@dataclass(frozen=True)
class Side:
    """One operand of WGMMA."""

    tensors: tuple[str, ...]
    rows: int
    #: 0 when K is contiguous. Otherwise the number of contiguous rows in one TMA box.
    panel: int
    #: How many CTAs share it through multicast.
    sharers: int

    @property
    def stage_bytes(self) -> int:
        return len(self.tensors) * self.rows * ROW_BYTES

    @property
    def box(self) -> tuple[int, int]:
        if self.panel:
            return self.panel, TILE_K // self.sharers
        return TILE_K, self.rows // self.sharers


@dataclass(frozen=True)
class Kernel:
    """A legal config, worked out in full. Rows and columns are WGMMA's: a swap exchanges them."""

    config: GemmConfig
    lhs: Side
    rhs: Side
    consumers: int
    row_blocks: int
    accumulators: int
    chunk_cols: int
    #: Where each buffered input and output starts in the epilogue's scratch area, by field.
    scratch: dict[str, int]
    scratch_bytes: int
    stages: int
    ctas_per_sm: int
    tma_inputs: bool
    tma_outputs: bool

    @property
    def cluster(self) -> int:
        return self.config.cluster_m * self.config.cluster_n * self.config.split_k

    @property
    def stage_bytes(self) -> int:
        return self.lhs.stage_bytes + self.rhs.stage_bytes

    @property
    def smem_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.scratch_bytes + _BARRIER_BYTES

    @property
    def threads(self) -> int:
        """Registers move between whole warpgroups. Where none move, one warp can produce."""
        return 128 * self.consumers + (128 if self.registers[0] else 32)

    @property
    def registers(self) -> tuple[int, int]:
        return _REGISTERS[self.consumers][:2]


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise CantImplementError(reason)


def check_problem(problem: GemmProblem, device: Device) -> None:
    _require(
        device.capability == 90,
        f"the CuTe kernel needs a Hopper GPU (sm_90), and {device.name} is sm_{device.capability}",
    )
    _require(
        problem.dtype in OPERAND_DTYPES,
        f"the CuTe kernel multiplies {' and '.join(OPERAND_DTYPES)}, not {problem.dtype}",
    )
    for output in problem.outputs:
        _require(
            output.dtype and output.dtype.name in OUTPUT_DTYPES,
            f"the CuTe kernel stores {', '.join(OUTPUT_DTYPES)}, "
            f"not {output.dtype and output.dtype.name}",
        )
    for each in problem.inputs:
        _require(
            not each.dtype or each.dtype.size_bytes <= 4,
            f"the epilogue computes in fp32, and {each.name} is fp64",
        )
    _require(max(problem.sizes().values()) <= MAX_SIZE, f"a size is more than {MAX_SIZE}")


def _side(tensors: tuple[str, ...], rows: int, k_major: bool, sharers: int) -> Side:
    if k_major:
        _require(rows % (8 * sharers) == 0, "multicast needs a tile side that is a multiple of 16")
        return Side(tensors, rows, 0, sharers)
    _require(rows % 32 == 0, "an operand that is not K-major needs a tile side that 32 divides")
    return Side(tensors, rows, 32 if rows % 64 else 64, sharers)


def _check_config(config: GemmConfig) -> None:
    _require(config.tile_m in (64, 128, 192, 256), "tile_m must be 64, 128, 192 or 256")
    step = 8 if config.swap_ab else 16
    _require(config.tile_n % step == 0, f"tile_n must be a multiple of {step}")
    _require(config.cluster_m * config.cluster_n <= 2, "the cluster must be 1x1, 2x1 or 1x2")
    if config.split_k > 1:
        _require(config.split_k <= MAX_CLUSTER, f"split_k must be {MAX_CLUSTER} or less")
        _require(config.schedule == "cooperative", "split-K needs the cooperative schedule")
        _require(config.cluster_m * config.cluster_n == 1, "split-K cannot also multicast")


def _scratch(
    problem: GemmProblem, config: GemmConfig, consumers: int, chunk_cols: int, tma_inputs: bool
) -> tuple[dict[str, int], int]:
    offsets: dict[str, int] = {}
    end = 0
    for each, dtype in problem.matrices:
        if tma_inputs if each.role == "input" else not config.swap_ab:
            offsets[each.field] = end
            end += round_up(
                4 * consumers * SLOTS * CHUNK_ROWS * chunk_cols * dtype.size_bytes, 1024
            )
    for each in problem.inputs:
        if each.dims == (("m", "") if config.swap_ab else ("", "n")):
            offsets[each.field] = end
            end += consumers * config.tile_n * 4
    return offsets, end


def _chunk_widths(problem: GemmProblem, config: GemmConfig, accumulators: int) -> list[int]:
    """The widths that the epilogue could work in, widest first."""
    if config.swap_ab:
        return [8 if config.tile_n % 16 else 16]
    # A chunk's row must fit TMA's widest swizzle, and its values the registers that are left.
    roomy = accumulators <= 128 or problem.graph.is_identity
    wide = problem.is_aligned and roomy and all(t.size_bytes <= 2 for _, t in problem.matrices)
    return [cols for cols in (64, 32, 16)[0 if wide else 1 :] if config.tile_n % cols == 0]


def derive(problem: GemmProblem, config: GemmConfig, device: Device) -> Kernel:
    """Raises CantImplementError, with the reason, for a config that cannot be built."""
    _check_config(config)
    weights = tuple(x.field for x in problem.inputs[1:] if x.role == "operand")
    a = (("a",), problem.layout[0] == "r")
    b = (weights, problem.layout[1] == "c")
    left, right = (b, a) if config.swap_ab else (a, b)
    lhs = _side(left[0], config.tile_m, left[1], config.cluster_n)
    rhs = _side(right[0], config.tile_n, right[1], config.cluster_m)
    _require(
        len(rhs.tensors) * rhs.rows <= MAX_WGMMA_COLS,
        f"tile_n must be {MAX_WGMMA_COLS // len(rhs.tensors)} or less",
    )

    blocks = config.tile_m // WGMMA_ROWS
    if config.schedule == "pingpong":
        consumers, row_blocks = 2, blocks
    else:
        consumers, row_blocks = (2, 2) if blocks == 4 else (blocks, 1)
    accumulators = row_blocks * config.tile_n // 2 * len(weights)
    _require(accumulators <= _REGISTERS[consumers][2], "the tile does not fit the registers")

    tma_outputs = problem.is_aligned and not config.swap_ab
    tma_inputs = tma_outputs and config.split_k == 1
    # Two small CTAs fit an SM, so the next kernel can start to stream its weights beside this one.
    ctas_per_sm = 2 if consumers == 1 and config.swap_ab and config.tile_n <= 64 else 1
    budget = (device.smem_bytes + _SMEM_RESERVED_BYTES) // ctas_per_sm - _SMEM_RESERVED_BYTES

    def with_chunk(cols: int) -> Kernel:
        scratch, scratch_bytes = _scratch(problem, config, consumers, cols, tma_inputs)
        room = (budget - scratch_bytes - _BARRIER_BYTES) // (lhs.stage_bytes + rhs.stage_bytes)
        return Kernel(
            config, lhs, rhs, consumers, row_blocks, accumulators, cols, scratch, scratch_bytes,
            min(room, _MAX_STAGES), ctas_per_sm, tma_inputs, tma_outputs,
        )  # fmt: skip

    options = [with_chunk(cols) for cols in _chunk_widths(problem, config, accumulators)]
    # Stores of 16 columns are slow, so they are the last resort.
    usable = [x for x in options if x.stages >= _MIN_STAGES]
    _require(usable, f"shared memory holds fewer than {_MIN_STAGES} stages")
    kernel = max(usable, key=lambda x: (x.chunk_cols >= 32, min(x.stages, _AMPLE_STAGES)))
    _require(
        config.split_k == 1
        or 4 * accumulators * 128 * consumers <= kernel.stages * kernel.stage_bytes,
        "shared memory cannot hold the partial sums of split-K",
    )
    return kernel


def _search_space() -> Iterator[GemmConfig]:
    clusters = ((1, 1), (2, 1), (1, 2))
    for tile_m, tile_n in itertools.product((64, 128, 192, 256), range(32, 257, 16)):
        for schedule, (down, across) in itertools.product(SCHEDULES, clusters):
            yield GemmConfig(
                tile_m=tile_m, tile_n=tile_n, schedule=schedule, cluster_m=down, cluster_n=across
            )
        if tile_n % 32 == 0:
            for split_k in (2, 3, 4, 5, 6, 8):
                yield GemmConfig(
                    tile_m=tile_m, tile_n=tile_n, schedule="cooperative", split_k=split_k
                )
    for tile_m, tile_n in itertools.product((64, 128), (8, 16, 32, 48, 64)):
        for split_k in (1, 2, 3, 4, 6, 8):
            yield GemmConfig(
                tile_m=tile_m, tile_n=tile_n, schedule="cooperative", swap_ab=True, split_k=split_k
            )


_SEARCH_SPACE = tuple(_search_space())


def candidates(problem: GemmProblem, device: Device) -> list[Kernel]:
    """Every config of the search space that is legal for this problem."""
    check_problem(problem, device)
    legal = []
    reason = None
    for config in _SEARCH_SPACE:
        try:
            legal.append(derive(problem, config, device))
        except CantImplementError as error:
            reason = reason or error
    _require(legal, f"no config fits this epilogue: {reason}")
    return legal
