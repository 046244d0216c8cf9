"""What the kernel for quantised weights can serve, and the stages and registers of a config."""

import contextlib
import itertools
from dataclasses import dataclass
from functools import cache

from cutlass_templates.errors import CantImplementError, require
from cutlass_templates.space import sm90
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.launch import ceil_div, round_up
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.quantization import TILE_DEPTH, Quantization, Quantized
from cutlass_templates.spec.quantized_config import QuantizedConfig

DTYPES = ("bf16", "fp16")
#: The depth of one TMA box of A.
BOX_DEPTH = 64
_LINE_BLOCK = 64
_MAX_SPLITS = 8
#: In the epilogue a thread has so many columns, and a head is the columns of a part of a warp.
_QUAD, _HEADS = 4, (32, 64, 128)
#: A box has up to 256 values along a side, and a scale is two with its zero.
_MAX_SCALE_LINES = 128
_MAX_STAGES = 16
_BARRIER_BYTES = 2 * 2 * 8 * _MAX_STAGES
#: What CUDA keeps of an SM's shared memory for each CTA.
_RESERVED_BYTES = 1024
#: Those of a quarter of an SM, for each lane.
_REGISTERS = 512
_MAX_REGISTERS, _PRODUCER_REGISTERS = 240, 24
#: Cursors, addresses and temporaries of the main loop.
_OTHER_REGISTERS = 20
#: Before setmaxnreg, ptxas wants twice this many, and this many more than one WGMMA's sums.
_LAUNCH_REGISTERS = 32
#: From this many rows on, a stage of A is one box, so that the ring has enough of them.
_TALL_TILE = 96
#: Sliced-K is searched up to this many rows. Beyond, a narrow tile reads too much of A.
_MAX_SLICED_TILE = 32


@dataclass(frozen=True)
class Kernel:
    config: QuantizedConfig
    #: The blocks of 64 weight rows that each warpgroup multiplies.
    line_blocks: int
    #: The scales that one column has in a stage.
    groups: int
    #: The columns in one TMA box of scales, or 0 where threads read those themselves.
    scale_lines: int
    #: The depth that is decoded at once, and that of a stage of A.
    batch_depth: int
    token_depth: int
    weight_stages: int
    token_stages: int
    smem_bytes: int
    #: Those of a consumer and of a producer, where setmaxnreg must move them. Else 0.
    registers: tuple[int, int]
    #: Those that the main loop leaves a consumer.
    spare_registers: int

    @property
    def threads(self) -> int:
        """Two warps produce, but only a whole warpgroup can give its registers away."""
        return 128 * self.config.warpgroups + (128 if self.registers[0] else 64)

    @property
    def own_rows(self) -> int:
        """The rows of the tile in which each thread has a part of the epilogue."""
        config = self.config
        values = 128 * config.warpgroups * _QUAD * config.split_k
        return ceil_div(config.tile_m * config.tile_n, values)


def quantization_of(problem: GemmProblem) -> Quantization:
    if not isinstance(own := problem.format, Quantized):
        raise CantImplementError("the quantised kernel is for a quantised B")
    return own.quantization


def check_types(problem: GemmProblem) -> None:
    quantization_of(problem)
    require(
        problem.dtype in DTYPES and problem.layout == "rc",
        f"a quantised B needs a row-major A of {' or '.join(DTYPES)}",
    )
    require(problem.batch == 1 or not problem.batch.is_Integer, "a quantised B has no batch")
    sm90.check_types(problem)
    if (graph := problem.graph).has_heads:
        require(graph.head in _HEADS, "with a quantised B, a head has 32, 64 or 128 columns")
        is_by_quads = graph.swap_distance % _QUAD == 0 or _QUAD % graph.swap_distance == 0
        require(is_by_quads, "with a quantised B, swap() goes 1, 2 or a multiple of 4 columns")


def check_problem(problem: GemmProblem, device: Device) -> None:
    check_types(problem)
    require(device.capability == 90, "the quantised kernel is for a Hopper GPU")
    known = {name: int(size) for name in "nk" if (size := getattr(problem, name)).is_Integer}
    if fault := problem.size_fault(known):
        raise CantImplementError(fault)


def _plain_registers(config: QuantizedConfig) -> int:
    """Those of each thread, with no setmaxnreg."""
    warps = ceil_div(config.ctas_per_sm * (4 * config.warpgroups + 2), 4)
    return min(_MAX_REGISTERS, _REGISTERS // warps // 8 * 8)


def _registers(config: QuantizedConfig, needed: int) -> tuple[int, int]:
    if needed <= _plain_registers(config):
        return 0, 0
    groups = config.warpgroups + 1
    pool = _REGISTERS // (config.ctas_per_sm * groups) // 8 * 8 * groups
    most = min(_MAX_REGISTERS, (pool - _PRODUCER_REGISTERS) // config.warpgroups // 8 * 8)
    least = max(config.tile_m // 2, _LAUNCH_REGISTERS) + _LAUNCH_REGISTERS
    require(pool // groups >= least, "it has too many threads")
    require(needed <= most, f"a thread would need {needed} registers, and can have {most}")
    return most, _PRODUCER_REGISTERS


def _line_registers(own: Quantization, groups: int) -> int:
    """What a thread holds for each of its weight rows, beside the decoded weights."""
    if own.is_tiled:
        return 6
    tensors = (own.group is not None) + bool(own.zeros)
    return 4 + tensors * (2 * groups + 3 if own.group else 1)


def _stages(
    sizes_bytes: tuple[int, int], depths: tuple[int, int], room_bytes: int, lead: int, most: int
) -> list[int]:
    """Of weights and of tokens, for one slice. The weights reach `lead` times as far along K."""
    counts = [2, max(2, 3 * BOX_DEPTH // depths[1])]
    room_bytes -= counts[0] * sizes_bytes[0] + counts[1] * sizes_bytes[1]
    require(room_bytes >= 0, "its stages do not fit shared memory")
    while roomy := [i for i in (0, 1) if sizes_bytes[i] <= room_bytes and counts[i] < most]:
        ring = min(roomy, key=lambda i: counts[i] * depths[i] * (lead if i else 1))
        counts[ring] += 1
        room_bytes -= sizes_bytes[ring]
    return counts


def derive(problem: GemmProblem, config: QuantizedConfig, device: Device) -> Kernel:
    """Raises CantImplementError for a config that cannot run."""
    own, lines = quantization_of(problem), len(problem.graph.products) * config.tile_n
    require(config.tile_m % 8 == 0 and config.tile_m <= 256, "tile_m must be 8, 16, ... or 256")
    require(config.tile_n in (64, 128, 192, 256), "tile_n must be 64, 128, 192 or 256")
    require(config.tile_k in (TILE_DEPTH, 2 * TILE_DEPTH), "tile_k must be 128 or 256")
    require(config.split_k <= _MAX_SPLITS, f"split_k must be {_MAX_SPLITS} or less")
    slices = config.sliced_k
    require(config.warpgroups % slices == 0, "sliced_k must divide the number of warpgroups")
    require(slices == 1 or config.tile_m < _TALL_TILE, f"sliced-K needs under {_TALL_TILE} rows")
    blocks, rest = divmod(lines, _LINE_BLOCK * config.warpgroups // slices)
    require(blocks in (1, 2) and not rest, "each warpgroup must have 64 or 128 weight rows")
    require(config.tile_n % (problem.graph.head or 1) == 0, "a tile must hold whole heads")
    require(config.warpgroups <= 4, "it can have up to 4 warpgroups")

    groups = max(1, config.tile_k // own.group) if own.group else 1
    batch_depth = 64 if config.tile_m <= 32 and blocks == 1 else 32
    each_block = config.tile_m // 2 + batch_depth // 2 + 2 * _line_registers(own, groups)
    needed = blocks * each_block + _OTHER_REGISTERS
    registers = _registers(config, needed)

    token_depth = BOX_DEPTH if config.tile_m >= _TALL_TILE else config.tile_k
    weight_bytes = lines * (config.tile_k * own.bits // 8 + 4 * groups * own.is_tiled)
    sizes_bytes = weight_bytes + 16 * (not own.is_tiled), 2 * config.tile_m * token_depth
    share_bytes = (device.smem_bytes + _RESERVED_BYTES) // config.ctas_per_sm // 1024 * 1024
    room_bytes = share_bytes - _RESERVED_BYTES - _BARRIER_BYTES
    sums_bytes = 4 * slices * config.tile_m * (lines + 4)
    require(sums_bytes <= room_bytes, "its sums do not fit shared memory")
    lead = 1 if config.tile_m >= _TALL_TILE else 2
    depths, most = (config.tile_k, token_depth), _MAX_STAGES // slices
    stages = [slices * x for x in _stages(sizes_bytes, depths, room_bytes // slices, lead, most)]
    rings_bytes = stages[0] * sizes_bytes[0] + stages[1] * sizes_bytes[1]
    scale_lines = _MAX_SCALE_LINES if config.tile_n % _MAX_SCALE_LINES == 0 else _LINE_BLOCK
    return Kernel(
        config=config,
        line_blocks=blocks,
        groups=groups,
        scale_lines=scale_lines * own.is_tiled,
        batch_depth=batch_depth,
        token_depth=token_depth,
        weight_stages=stages[0],
        token_stages=stages[1],
        smem_bytes=round_up(max(rings_bytes, sums_bytes) + _BARRIER_BYTES, 16),
        registers=registers,
        spare_registers=(registers[0] or _plain_registers(config)) - needed,
    )


@cache
def _search_space() -> list[QuantizedConfig]:
    return [
        QuantizedConfig(
            tile_m=m,
            tile_n=n,
            tile_k=k,
            warpgroups=groups,
            split_k=splits,
            ctas_per_sm=ctas,
            sliced_k=slices,
        )
        for slices, m, n, k, groups, splits, ctas in itertools.product(
            (1, 2, 3, 4),
            (8, 16, 32, 48, 64, 96, 128, 192, 256),
            (64, 128, 192, 256),
            (128, 256),
            (1, 2, 3, 4),
            (1, 2, 3, 4, 6, 8),
            (1, 2, 3, 4),
        )
        if k == TILE_DEPTH or m < _TALL_TILE
        if slices == 1 or (m <= _MAX_SLICED_TILE and groups % slices == 0)
    ]


def kernels(problem: GemmProblem, device: Device) -> list[Kernel]:
    found = []
    for config in _search_space():
        with contextlib.suppress(CantImplementError):
            found.append(derive(problem, config, device))
    return found
