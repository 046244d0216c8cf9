"""The cost model: an estimate of a Hopper kernel's time, good enough to rank configs.

Four things can bound a GEMM, and the estimate is a soft maximum of them:

- the busiest SM, at full clocks, which is where a half-empty last wave shows;
- power, which all the work draws on, and where idle SMs cost nothing but wasted work does;
- L2, which serves many requests for one line more cheaply than as many for different lines;
- DRAM, whose bandwidth takes most of the SMs to reach.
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
from cutlass_templates.spec.dtypes import DTYPES
from cutlass_templates.spec.formats import ALONG_K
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

    cycles_per_us: float = 2090
    start: float = 4520
    crowded_start: float = 1440
    cluster_start: float = 143
    #: The least that one stage can take, and what each takes beyond its WGMMAs.
    block_floor: float = 85.6
    block_overhead: float = 4.16
    multicast_overhead: float = 2.33
    #: How fast one SM can read its shared memory, and fill it from L2 and from DRAM.
    smem_bytes_per_cycle: float = 116
    load_bytes_per_cycle: float = 80.0
    miss_bytes_per_cycle: float = 71.6
    load_latency: float = 1150
    #: A warp's epilogue: for each chunk, each value moved, and each instruction on a value.
    chunk: float = 185
    value: float = 14.9
    instruction: float = 0.866
    strided_value: float = 20.0
    direct_value: float = 42.6
    #: The share of a hidden epilogue that still delays the other group's main loop.
    interference: float = 0.0637
    #: Split-K's exchange: its start, and each KiB of a CTA's partial sums.
    cluster_exchange: float = 2380
    cluster_exchange_kib: float = 43.0
    workspace_exchange: float = 3110
    workspace_exchange_kib: float = 197
    #: Energy, as the cycles that it would take at the power limit with every SM busy.
    mma_energy: float = 0.364
    smem_byte_energy: float = 0.000334
    l2_byte_energy: float = 0.000395
    instruction_energy: float = 0.517
    #: A line that n CTAs ask for at once costs L2 as much as n ** l2_sharing lines.
    l2_bytes_per_cycle: float = 2500
    l2_sharing: float = 0.421
    dram_efficiency: float = 2.38
    sm_softness: float = 9.24
    softness: float = 2.52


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
    operand_bytes: int
    #: Of the m x n inputs and outputs together, for one value.
    value_bytes: int
    instructions: int
    #: Whether the batch is groups, for which `m` is the mean.
    is_grouped: bool
    #: The K of each further product of a sum.
    added_k: tuple[int, ...] = ()

    @classmethod
    def of(cls, problem: GemmProblem, instructions: int, siblings: Siblings = ALONE) -> "Work":
        batch, m, n, k = (max(1, size) for size in problem.sizes().values())
        sides: dict[str, tuple[int, ...]] = {"m": (m,), "n": (n,)}
        sides[siblings.axis] = siblings.sizes or sides[siblings.axis]
        return cls(
            batch=batch,
            m=(_ceil_div(m, batch),) if problem.format.has_row_groups else sides["m"],
            n=sides["n"],
            k=_ceil_div(k, batch) if ALONG_K in problem._grouping else k,
            products=len(problem.graph.products),
            matrices=len(problem.matrices),
            operand_bytes=DTYPES[problem.dtype].size_bytes,
            value_bytes=sum(dtype.size_bytes for _, dtype in problem.matrices),
            instructions=instructions,
            is_grouped=problem.format.has_row_groups,
            added_k=tuple(problem._added_sizes.values()),
        )

    @property
    def depths(self) -> tuple[int, ...]:
        return self.k, *self.added_k

    @property
    def a_bytes(self) -> int:
        return self.batch * sum(self.m) * sum(self.depths) * self.operand_bytes

    @property
    def b_bytes(self) -> int:
        return self.batch * sum(self.n) * self.products * sum(self.depths) * self.operand_bytes

    @property
    def matrix_bytes(self) -> int:
        return self.batch * sum(self.m) * sum(self.n) * self.value_bytes


Column = NDArray[Any]


def _ceil_div(value: Any, divisor: Any) -> Any:
    return -(-value // divisor)


def _soft_max(values: Sequence[Any], softness: float) -> Column:
    return np.asarray(sum(each**softness for each in values) ** (1 / softness))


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

    def _units(self, work: Work) -> tuple[Column, Column]:
        """The clusters' tiles along M, and along N."""
        rows = self["config.tile_m"] * self["config.cluster_m"]
        cols = self["config.tile_n"] * self["config.cluster_n"]
        swapped = self["config.swap_ab"]
        unit_m, unit_n = np.where(swapped, cols, rows), np.where(swapped, rows, cols)
        down = sum(_ceil_div(1.0 * size, unit_m) for size in work.m)
        if work.is_grouped:  # groups are uneven, so each wastes half a tile on average
            down = np.maximum(1, work.m[0] / unit_m + 0.5)
        return np.asarray(down), np.asarray(sum(_ceil_div(1.0 * size, unit_n) for size in work.n))

    def cta_tiles(self, work: Work) -> Column:
        """How many main loops run in all, those of a cluster's overhang included."""
        down, across = self._units(work)
        return np.asarray(work.batch * down * across * self["team"])

    def _usable_sms(self) -> Column:
        cluster, sms = self["cluster"], self._device.sm_count
        large = np.floor(sms * _USABLE_BY_LARGE_CLUSTERS / _GPC_SMS * (_GPC_SMS // cluster))
        return np.asarray(np.where(cluster <= 2, sms // cluster, np.maximum(1, large)) * cluster)

    def _epilogue_cycles(self, work: Work, c: Constants) -> Column:
        values, splits = self["accumulators"] / work.products, self["config.split_k"]
        moved = np.where(self["config.swap_ab"], c.direct_value, c.strided_value)
        per_value = work.matrices * np.where(self["tma_outputs"], c.value, moved)
        per_value = per_value + c.instruction * work.instructions
        # In the cooperative schedule, the consumers' warps share the schedulers.
        per_value *= np.where(self["config.schedule"] == "cooperative", self["consumers"], 1)
        cycles = values * (per_value + 2 * c.chunk / self["chunk_cols"]) / splits
        kib = self["partial_bytes"] / 1024
        exchange = np.where(
            self["workspace_bytes"] > 0,
            c.workspace_exchange + c.workspace_exchange_kib * kib * (1 - 1 / splits),
            c.cluster_exchange + c.cluster_exchange_kib * kib,
        )
        return np.asarray(cycles + (splits > 1) * exchange)

    def estimates_us(self, work: Work, c: Constants = FITTED) -> Column:
        tile_m, tile_n, splits = (self[f"config.{x}"] for x in ("tile_m", "tile_n", "split_k"))
        (down, across), tiles, sms = self._units(work), self.cta_tiles(work), self._usable_sms()
        blocks = sum(_ceil_div(k, self["lhs.depth"] * splits) for k in work.depths)
        waves = _ceil_div(tiles, sms)
        sharers = self["lhs.sharers"] * self["rhs.sharers"]

        # Each cluster asks L2 for its rows of both operands. Rows past the edge cost it nothing.
        requested = work.a_bytes * across + work.b_bytes * down
        dram_bytes = work.a_bytes + work.b_bytes + work.matrix_bytes
        mma = tile_m * tile_n * work.products / _SUMS_PER_CYCLE
        # Each 64 rows of the left operand read all of the right one.
        lhs_bytes = self["lhs.stage_bytes"]
        smem_bytes = lhs_bytes + lhs_bytes // (WGMMA_ROWS * ROW_BYTES) * self["rhs.stage_bytes"]
        limits = [
            mma + self["promotes"] * self["accumulators"],
            smem_bytes / c.smem_bytes_per_cycle,
            self["stage_bytes"] / c.load_bytes_per_cycle,
            c.load_latency / (self["stages"] - 1),
            c.block_floor / np.where(tiles > sms, self["ctas_per_sm"], 1),
        ]
        overhead = c.block_overhead + c.multicast_overhead * (sharers > 1)
        main = blocks * (overhead + _soft_max(limits, c.sm_softness))
        epilogue = self._epilogue_cycles(work, c)
        each_later = np.where(
            self["config.schedule"] == "pingpong",
            np.maximum(main + c.interference * epilogue, (main + epilogue) / 2),
            main + epilogue,
        )
        busiest = main + epilogue + (waves - 1) * each_later

        block_energy = c.mma_energy * mma + c.smem_byte_energy * (smem_bytes + self["stage_bytes"])
        epilogue_energy = c.instruction_energy * tile_m * tile_n / 128 * (work.instructions + 2)
        energy = tiles * (blocks * block_energy + epilogue_energy / splits)
        power = (energy + c.l2_byte_energy * requested) / self._device.sm_count

        # One wave's clusters form a near-square block, and those in a row or a column ask together.
        wave = sms / self["team"]
        tall = np.minimum(down, np.maximum(np.sqrt(wave), wave / across))
        wide = np.minimum(across, np.maximum(1, wave / tall))
        saving = c.l2_sharing - 1
        l2_bytes = work.a_bytes * across * wide**saving + work.b_bytes * down * tall**saving
        l2 = (l2_bytes + work.matrix_bytes) / c.l2_bytes_per_cycle

        # The SMs share DRAM equally, so a last wave of few cannot use all of it.
        peak = 1000 * self._device.dram_gb_per_s * c.dram_efficiency / c.cycles_per_us
        last = tiles - (waves - 1) * sms
        whole_wave, last_wave = (
            _soft_max([count / peak, 1 / c.miss_bytes_per_cycle], c.sm_softness)
            for count in (sms, last)
        )
        dram = dram_bytes / tiles * ((waves - 1) * whole_wave + last_wave)

        # A kernel that leaves room for its successor hides that one's start.
        is_crowded = 2 * tiles > sms * self["ctas_per_sm"]
        start = c.start + is_crowded * c.crowded_start + c.cluster_start * (self["cluster"] - 1)
        cycles = start + _soft_max([busiest, power, l2, dram], c.softness)
        return np.asarray(cycles / c.cycles_per_us)

    def rank(self, work: Work) -> list[GemmConfig]:
        """Near ties keep the kernels' own order, so that every machine ranks them alike."""
        order = np.argsort(np.round(np.log(self.estimates_us(work)), 9), kind="stable")
        return [self.kernels[index].config for index in order.tolist()]
