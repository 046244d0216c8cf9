"""The cost model: an estimate of a Hopper kernel's time, good enough to rank configs.

Three things can bound a GEMM, and the estimate is a soft maximum of them:

- the busiest SM, at full clocks, which is where a half-empty last wave shows;
- power, which all the work draws on, and where idle SMs cost nothing but wasted work does;
- DRAM, whose bandwidth takes enough loads in flight to reach.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass_templates.space.sm90 import TILE_K, WGMMA_ROWS, Kernel
from cutlass_templates.spec.config import GemmConfig
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.launch import ceil_div
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import ALONE, Siblings

_FMA_PER_CYCLE = 2048
#: A cluster must fit within one GPC. Clusters of more than two see about this many SMs in each, and
#: this share of all the SMs.
_GPC_SMS, _USABLE_BY_LARGE_CLUSTERS = 16, 0.91


@dataclass(frozen=True)
class Constants:
    """Fitted by `benchmarks/cost_model.py` on random shapes. Times are in cycles.

    They are the values that rank best together, and none is a measurement of the hardware.
    """

    cycles_per_us: float = 2780
    start: float = 4760
    cluster_start: float = 336
    #: The least that one stage can take, and what each takes beyond its WGMMAs.
    block_floor: float = 166
    block_overhead: float = 101
    #: How fast one SM can read its shared memory, and fill it from L2.
    smem_bytes_per_cycle: float = 123
    load_bytes_per_cycle: float = 96.9
    load_latency: float = 1220
    #: A warp's epilogue: for each chunk, each value moved, and each instruction on a value.
    chunk: float = 250
    value: float = 8.27
    instruction: float = 1.52
    strided_value: float = 28.7
    reduction_start: float = 2410
    reduction_value: float = 68.9
    #: Energy, as the cycles that it would take at the power limit with every SM busy.
    mma_energy: float = 0.567
    smem_byte_energy: float = 0.00612
    l2_byte_energy: float = 0.00322
    instruction_energy: float = 1.75
    dram_efficiency: float = 1.05
    #: The bytes in flight, for each GB/s, at which DRAM gives half of its bandwidth.
    half_rate_bytes: float = 104
    softness: float = 1.85


FITTED = Constants()


@dataclass(frozen=True)
class Work:
    """What the model needs of a problem."""

    batch: int
    #: M and N, with one value for each sibling along the side that they are joined on.
    m: tuple[int, ...]
    n: tuple[int, ...]
    k: int
    products: int
    matrices: int
    dram_bytes: int
    instructions: int

    @classmethod
    def of(cls, problem: GemmProblem, instructions: int, siblings: Siblings = ALONE) -> "Work":
        batch, m, n, k = (max(1, size) for size in problem.sizes().values())
        products = len(problem.graph.products)
        value_bytes = sum(dtype.size_bytes for _, dtype in problem.matrices)
        dram_bytes = batch * (2 * k * (m + products * n) + value_bytes * m * n)
        sides: dict[str, tuple[int, ...]] = {"m": (m,), "n": (n,)}
        sides[siblings.axis] = siblings.sizes or sides[siblings.axis]
        matrices = len(problem.matrices)
        return cls(batch, sides["m"], sides["n"], k, products, matrices, dram_bytes, instructions)


def cta_tiles(work: Work, kernel: Kernel) -> int:
    """How many main loops run in all, those of a cluster's overhang included."""
    config = kernel.config
    rows, cols = (work.n, work.m) if config.swap_ab else (work.m, work.n)
    down = sum(ceil_div(size, config.tile_m * config.cluster_m) for size in rows)
    across = sum(ceil_div(size, config.tile_n * config.cluster_n) for size in cols)
    return work.batch * down * across * kernel.cluster


def _usable_sms(kernel: Kernel, device: Device) -> int:
    if kernel.cluster <= 2:
        return device.sm_count // kernel.cluster * kernel.cluster
    gpcs = device.sm_count * _USABLE_BY_LARGE_CLUSTERS / _GPC_SMS
    return max(1, int(gpcs * (_GPC_SMS // kernel.cluster))) * kernel.cluster


def _epilogue_cycles(work: Work, kernel: Kernel, c: Constants) -> float:
    values = kernel.accumulators / work.products
    per_value = work.matrices * (c.value if kernel.tma_outputs else c.strided_value)
    per_value += c.instruction * work.instructions
    if kernel.config.schedule == "cooperative":
        per_value *= kernel.consumers  # their warps share the schedulers
    cycles = values * (per_value + 2 * c.chunk / kernel.chunk_cols) / kernel.config.split_k
    if kernel.config.split_k > 1:
        cycles += c.reduction_start + c.reduction_value * kernel.accumulators * kernel.consumers
    return cycles


def estimate_us(work: Work, kernel: Kernel, device: Device, c: Constants = FITTED) -> float:
    config = kernel.config
    tiles = cta_tiles(work, kernel)
    sms = _usable_sms(kernel, device)
    blocks = ceil_div(work.k, TILE_K * config.split_k)

    mma = config.tile_m * config.tile_n * work.products * TILE_K / _FMA_PER_CYCLE
    # Each 64 rows of the left operand read all of the right one.
    reads = len(kernel.lhs.tensors) * config.tile_m // WGMMA_ROWS
    smem_bytes = kernel.lhs.stage_bytes + reads * kernel.rhs.stage_bytes
    l2_bytes = sum(side.stage_bytes / side.sharers for side in (kernel.lhs, kernel.rhs))
    block = c.block_overhead + max(
        mma,
        smem_bytes / c.smem_bytes_per_cycle,
        l2_bytes / c.load_bytes_per_cycle,
        c.load_latency / (kernel.stages - 1),
        c.block_floor / (kernel.ctas_per_sm if tiles > sms else 1),
    )
    main = blocks * block
    epilogue = _epilogue_cycles(work, kernel, c)
    waves = ceil_div(tiles, sms)
    if config.schedule == "pingpong":
        busiest = main + (waves - 1) * max(main, (main + epilogue) / 2) + epilogue
    else:
        busiest = waves * (main + epilogue)

    block_energy = c.mma_energy * mma + c.l2_byte_energy * l2_bytes
    block_energy += c.smem_byte_energy * (smem_bytes + kernel.stage_bytes)
    values = config.tile_m * config.tile_n / 128 / config.split_k
    tile_energy = blocks * block_energy + c.instruction_energy * values * (work.instructions + 2)
    power = tiles * tile_energy / device.sm_count

    in_flight = min(tiles, sms * kernel.ctas_per_sm) * min(kernel.stages, blocks) * l2_bytes
    rate = device.dram_gb_per_s * c.dram_efficiency
    dram_us = work.dram_bytes / (1000 * rate) * (1 + c.half_rate_bytes * rate / in_flight)

    bounds = (busiest / c.cycles_per_us, power / c.cycles_per_us, dram_us)
    start = c.start + c.cluster_start * (kernel.cluster - 1)
    return float(start / c.cycles_per_us + sum(x**c.softness for x in bounds) ** (1 / c.softness))


def rank(work: Work, kernels: Sequence[Kernel], device: Device) -> list[GemmConfig]:
    return [x.config for x in sorted(kernels, key=lambda x: estimate_us(work, x, device))]
