"""The cost model: an estimate of a Hopper kernel's time, good enough to rank configs.

Three things can bound a GEMM, and the estimate is a soft maximum of them:

- the busiest SM, at full clocks, which is where a half-empty last wave shows;
- power, which all the work draws on, and where idle SMs cost nothing but wasted work does;
- DRAM, whose bandwidth takes enough loads in flight to reach.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutlass_templates.space.sm90 import ROW_BYTES, WGMMA_ROWS, Kernel
from cutlass_templates.spec.config import GemmConfig
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import ALONE, Siblings

#: How many of a tile's sums the tensor cores take through one stage, whatever the type.
_SUMS_PER_CYCLE = 32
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


Column = NDArray[Any]


def _ceil_div(value: Any, divisor: Any) -> Any:
    return -(-value // divisor)


class Model:
    """The estimates for a list of kernels, with one array for each of their properties."""

    def __init__(self, kernels: Sequence[Kernel], device: Device) -> None:
        self.kernels = kernels
        self._device = device
        self._columns: dict[str, Column] = {}

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = np.array([*map(attrgetter(name), self.kernels)])
        return self._columns[name]

    def cta_tiles(self, work: Work) -> Column:
        """How many main loops run in all, those of a cluster's overhang included."""
        rows = self["config.tile_m"] * self["config.cluster_m"]
        cols = self["config.tile_n"] * self["config.cluster_n"]
        swapped = self["config.swap_ab"]
        down = sum(_ceil_div(float(size), np.where(swapped, cols, rows)) for size in work.m)
        across = sum(_ceil_div(float(size), np.where(swapped, rows, cols)) for size in work.n)
        return np.asarray(work.batch * down * across * self["team"])

    def _usable_sms(self) -> Column:
        cluster, sms = self["cluster"], self._device.sm_count
        large = np.floor(sms * _USABLE_BY_LARGE_CLUSTERS / _GPC_SMS * (_GPC_SMS // cluster))
        return np.asarray(np.where(cluster <= 2, sms // cluster, np.maximum(1, large)) * cluster)

    def _epilogue_cycles(self, work: Work, c: Constants) -> Column:
        values, splits = self["accumulators"] / work.products, self["config.split_k"]
        per_value = work.matrices * np.where(self["tma_outputs"], c.value, c.strided_value)
        per_value = per_value + c.instruction * work.instructions
        # In the cooperative schedule, the consumers' warps share the schedulers.
        per_value *= np.where(self["config.schedule"] == "cooperative", self["consumers"], 1)
        cycles = values * (per_value + 2 * c.chunk / self["chunk_cols"]) / splits
        reduction = c.reduction_start + c.reduction_value * self["accumulators"] * self["consumers"]
        return np.asarray(cycles + (splits > 1) * reduction)

    def estimates_us(self, work: Work, c: Constants = FITTED) -> Column:
        tile_m, tile_n, splits = (self[f"config.{x}"] for x in ("tile_m", "tile_n", "split_k"))
        lhs_bytes, rhs_bytes = self["lhs.stage_bytes"], self["rhs.stage_bytes"]
        tiles, sms = self.cta_tiles(work), self._usable_sms()
        blocks = _ceil_div(work.k, self["lhs.depth"] * splits)

        mma = tile_m * tile_n * work.products / _SUMS_PER_CYCLE
        # Each 64 rows of the left operand read all of the right one.
        smem_bytes = lhs_bytes + lhs_bytes // (WGMMA_ROWS * ROW_BYTES) * rhs_bytes
        l2_bytes = lhs_bytes / self["lhs.sharers"] + rhs_bytes / self["rhs.sharers"]
        limits = [
            mma,
            smem_bytes / c.smem_bytes_per_cycle,
            l2_bytes / c.load_bytes_per_cycle,
            c.load_latency / (self["stages"] - 1),
            c.block_floor / np.where(tiles > sms, self["ctas_per_sm"], 1),
        ]
        main = blocks * (c.block_overhead + np.max(limits, axis=0))
        epilogue = self._epilogue_cycles(work, c)
        waves = _ceil_div(tiles, sms)
        overlapped = main + (waves - 1) * np.maximum(main, (main + epilogue) / 2) + epilogue
        busiest = np.where(
            self["config.schedule"] == "pingpong", overlapped, waves * (main + epilogue)
        )

        block_energy = c.mma_energy * mma + c.l2_byte_energy * l2_bytes
        block_energy += c.smem_byte_energy * (smem_bytes + self["stage_bytes"])
        values = tile_m * tile_n / 128 / splits
        tile_energy = blocks * block_energy + c.instruction_energy * values * (
            work.instructions + 2
        )
        power = tiles * tile_energy / self._device.sm_count

        resident = np.minimum(tiles, sms * self["ctas_per_sm"])
        in_flight = resident * np.minimum(self["stages"], blocks) * l2_bytes
        rate = self._device.dram_gb_per_s * c.dram_efficiency
        dram_us = work.dram_bytes / (1000 * rate) * (1 + c.half_rate_bytes * rate / in_flight)

        bounds = (busiest / c.cycles_per_us, power / c.cycles_per_us, dram_us)
        start = c.start + c.cluster_start * (self["cluster"] - 1)
        return np.asarray(
            start / c.cycles_per_us + sum(x**c.softness for x in bounds) ** (1 / c.softness)
        )

    def rank(self, work: Work) -> list[GemmConfig]:
        """Near ties keep the kernels' own order, so that every machine ranks them alike."""
        order = np.argsort(np.round(np.log(self.estimates_us(work)), 9), kind="stable")
        return [self.kernels[index].config for index in order.tolist()]
