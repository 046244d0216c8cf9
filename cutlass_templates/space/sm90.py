"""The Hopper kernel's constraints, and all that is derived from a config."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass_templates.errors import CantImplementError, require
from cutlass_templates.space.sm90_configs import SEARCH_SPACE
from cutlass_templates.spec.config import GemmConfig
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.dtypes import DTYPES
from cutlass_templates.spec.features import Feature
from cutlass_templates.spec.formats import ALONG_K
from cutlass_templates.spec.launch import ceil_div, round_up
from cutlass_templates.spec.problem import MAX_SIZE, GemmProblem

#: What a stage holds of each row of an operand, along K.
ROW_BYTES = 128
WGMMA_ROWS = 64
MAX_WGMMA_COLS = 256
CHUNK_ROWS = 16
INPUT_SLOTS = 2
MAX_CLUSTER = 8
MAX_SPLITS = 16
#: Of operands in a sum. Each has three tensor maps, and a kernel's parameters hold 4 KB.
MAX_PAIRS = 6
OPERAND_DTYPES = ("bf16", "fp16", "e4m3", "e5m2", "int8", "tf32")
OUTPUT_DTYPES = ("bf16", "fp16", "fp32", "e4m3", "e5m2", "bool")

REDUCED_DTYPES = ("bf16", "fp16", "fp32")
#: The columns in one partial of a row's reduction, for each tile that is a whole number of them.
#: Such kernels all add up a row in the same order.
ROW_SPAN = 64

_MIN_STAGES = 3
_MAX_STAGED_RUNS = 2  # each takes registers all through the main loop
_MAX_STAGES = 16
_AMPLE_STAGES = 5  # beyond this, shared memory is better spent on wider stores
_BARRIER_BYTES = 512
_ROW_MARGIN_BYTES = 16  # before each buffered row of an output that TMA does not store
_SMEM_RESERVED_BYTES = 1024  # the driver's share of each CTA
#: By number of consumer warpgroups: the registers of a consumer and of the producer (0 leaves
#: them as launched), and the most accumulators that still leave the epilogue room. With
#: three, the limit is that ptxas wants one WGMMA to fit the 128 registers of the launch.
_REGISTERS = {1: (0, 0, 128), 2: (240, 24, 208), 3: (160, 32, 96)}
#: A warp that copies block scales, or gathers rows, needs more than the one that feeds TMA.
_COPYING_REGISTERS = {2: (232, 40), 3: (152, 56)}
_MAX_GATHERING_ACCUMULATORS = 192


class _Staging(NamedTuple):
    """See the fields of `Kernel`."""

    chunk_cols: int
    output_slots: int


@dataclass(frozen=True)
class Side:
    """One operand of WGMMA."""

    tensors: tuple[str, ...]
    rows: int
    #: 0 when K is contiguous. Otherwise the number of contiguous rows in one TMA box.
    panel: int
    #: How many CTAs share it through multicast.
    sharers: int
    #: The values along K in one stage.
    depth: int

    @property
    def stage_bytes(self) -> int:
        return len(self.tensors) * self.rows * ROW_BYTES

    @property
    def box(self) -> tuple[int, int]:
        if self.panel:
            return self.panel, self.depth // self.sharers
        return self.depth, self.rows // self.sharers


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
    #: How many chunks of each output a warp can have on their way out.
    output_slots: int
    #: Where each buffered input and output starts in the epilogue's scratch area, by field.
    scratch: dict[str, int]
    scratch_bytes: int
    stages: int
    ctas_per_sm: int
    tma_inputs: bool
    tma_outputs: bool
    #: Whether each stage's sum is added in fp32, and whether it is scaled first.
    promotes: bool
    is_scaled: bool
    gathers: bool

    @property
    def team(self) -> int:
        """The CTAs that share an operand, or a tile's sum."""
        return self.config.cluster_m * self.config.cluster_n * self.config.split_k

    @property
    def cluster(self) -> int:
        return self.team // self.config.split_k if self.workspace_bytes else self.team

    @property
    def partial_bytes(self) -> int:
        """A CTA's sums, in fp32."""
        return 4 * self.accumulators * 128 * self.consumers

    @property
    def workspace_bytes(self) -> int:
        """For each CTA, where split-K's sums meet in global memory. It has a flag a thread."""
        return _needs_workspace(self.config) * (self.partial_bytes + 8 * 128 * self.consumers)

    @property
    def stage_bytes(self) -> int:
        scales = self.is_scaled * (self.config.tile_m + self.config.tile_n)
        return self.lhs.stage_bytes + self.rhs.stage_bytes + 4 * scales

    @property
    def smem_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.scratch_bytes + _BARRIER_BYTES

    @property
    def threads(self) -> int:
        """Registers move between whole warpgroups. Where none move, warps can produce."""
        has_group = self.registers[0] or self.gathers
        return 128 * self.consumers + (128 if has_group else 32 + 32 * self.is_scaled)

    def reduces_within_rows(self, axis: str) -> bool:
        """Whether a reduction along this axis of the problem runs along the kernel's rows."""
        return (axis == "n") != self.config.swap_ab

    def span(self, axis: str) -> int:
        """How many values of such a reduction meet in one partial."""
        if not self.reduces_within_rows(axis):
            return CHUNK_ROWS
        if self.config.split_k > 1:
            return self.chunk_cols  # the splits deal a tile's chunks out among themselves
        return self.config.tile_n if self.config.tile_n % ROW_SPAN else ROW_SPAN

    @property
    def can_append(self) -> bool:
        """Only the tiles of a decode step have the registers to fill a KV cache."""
        return self.consumers == 1

    @property
    def registers(self) -> tuple[int, int]:
        usual = _REGISTERS[self.consumers][:2]
        copies = self.gathers or (self.is_scaled and self.consumers == 2)
        return _COPYING_REGISTERS.get(self.consumers, usual) if copies else usual


def _needs_workspace(config: GemmConfig) -> bool:
    """Clusters of more than two leave SMs unused, which costs large tiles more than it saves."""
    team = config.cluster_m * config.cluster_n * config.split_k
    return team > (2 if config.tile_m * config.tile_n >= 128 * 128 else MAX_CLUSTER)


def check_problem(problem: GemmProblem, device: Device) -> None:
    require(
        device.capability == 90,
        f"the CuTe kernel needs a Hopper GPU (sm_90), and {device.name} is sm_{device.capability}",
    )
    check_types(problem)
    sizes = problem.sizes() | problem._added_sizes
    require(max(sizes.values()) <= MAX_SIZE, f"a size is more than {MAX_SIZE}")
    known = {name: size for name, size in problem.sizes().items() if getattr(problem, name) == size}
    require(not (fault := problem.size_fault(known)), str(fault))


def stores_sums(problem: GemmProblem) -> bool:
    """Whether the output is the int32 sums as they are."""
    is_int32 = [each.dtype for each in problem.outputs] == [DTYPES["int32"]]
    return problem.dtype == "int8" and problem.graph.is_identity and is_int32


def check_types(problem: GemmProblem) -> None:
    require(
        problem.dtype in OPERAND_DTYPES,
        f"the CuTe kernel multiplies {', '.join(OPERAND_DTYPES)}, not {problem.dtype}",
    )
    require(
        problem.layout == "rc" or DTYPES[problem.dtype].size_bytes == 2,
        f"Hopper multiplies {problem.dtype} only in layout rc, with A and B contiguous along K",
    )
    if problem.block_scales:
        require(len(problem.graph.products) == 1, "a gated pair cannot have block scales")
        require(not problem.grouped, "a grouped GEMM cannot have block scales")
    if problem._added_k:
        require(problem.dtype in ("bf16", "fp16"), "only bf16 and fp16 products can be added")
        require(len(problem._added_k) < MAX_PAIRS, f"at most {MAX_PAIRS} products can be added")
        require(len(problem.graph.products) == 1, "a gated pair cannot add several products")
        require(not problem.grouped, "a grouped GEMM cannot add several products")
    if ALONG_K in problem._grouping:
        require(problem.dtype in ("bf16", "fp16"), "only bf16 and fp16 can be grouped along K")
    if "interleaved" in problem._grouping:
        is_pair = len(problem.graph.products) == 2 and problem.layout[1] == "r"
        require(is_pair, "only a gated pair whose weight is contiguous along N can be interleaved")
    if "gathered" in problem._grouping:
        require(problem.dtype != "tf32", "only TMA rounds to TF32, and it cannot gather")
    for feature in (
        (Feature.REDUCTIONS, Feature.RUN_INPUTS, Feature.HEADS) if problem.grouped else ()
    ):
        require(feature not in problem.features, f"a grouped GEMM cannot {feature.value}")
    for output in problem.outputs:
        what, names = (
            ("reduces to", REDUCED_DTYPES) if output.reduced_axis else ("stores", OUTPUT_DTYPES)
        )
        require(
            stores_sums(problem) or (output.dtype and output.dtype.name in names),
            f"the CuTe kernel {what} {', '.join(names)}, not {output.dtype and output.dtype.name}",
        )
    for each in problem.inputs:
        require(
            not each.dtype or each.dtype.size_bytes <= 4,
            f"the epilogue computes in fp32, and {each.name} is fp64",
        )


def _side(tensors: tuple[str, ...], rows: int, k_major: bool, sharers: int, depth: int) -> Side:
    if k_major:
        require(rows % (8 * sharers) == 0, "multicast needs a tile side that is a multiple of 16")
        return Side(tensors, rows, 0, sharers, depth)
    require(rows % 32 == 0, "an operand that is not K-major needs a tile side that 32 divides")
    return Side(tensors, rows, 32 if rows % 64 else 64, sharers, depth)


def _check_config(config: GemmConfig) -> None:
    require(config.tile_m in (64, 128, 192, 256), "tile_m must be 64, 128, 192 or 256")
    step = 8 if config.swap_ab else 16
    require(config.tile_n % step == 0, f"tile_n must be a multiple of {step}")
    require(config.cluster_m * config.cluster_n <= 2, "the cluster must be 1x1, 2x1 or 1x2")
    if config.split_k > 1:
        require(config.split_k <= MAX_SPLITS, f"split_k must be {MAX_SPLITS} or less")
        require(config.schedule == "cooperative", "split-K needs the cooperative schedule")


def runs_in_tile(config: GemmConfig, run: int) -> int:
    """The most runs of this many rows that one tile meets."""
    latest_start = run - math.gcd(run, config.tile_m)
    return ceil_div(latest_start + config.tile_m, run)


def _scratch(
    problem: GemmProblem, config: GemmConfig, consumers: int, staging: _Staging, tma_inputs: bool
) -> tuple[dict[str, int], int]:
    cols, output_slots = staging
    offsets: dict[str, int] = {}
    end = 0
    for each, dtype in problem.matrices:
        if tma_inputs if each.role == "input" else not config.swap_ab:
            offsets[each.field] = end
            chunks = 4 * consumers * (INPUT_SLOTS if each.role == "input" else output_slots)
            pitch = cols * dtype.size_bytes + (0 if problem.is_aligned else _ROW_MARGIN_BYTES)
            end += round_up(chunks * CHUNK_ROWS * pitch, 1024)
    for each in problem.inputs:
        is_by_column = each.role == "input" and not each.dims[0] and bool(each.dims[1])
        vectors = int(each.dims == ("m", "") if config.swap_ab else is_by_column)
        if each.run and not config.swap_ab:
            vectors = runs_in_tile(config, each.run)
        if 0 < vectors <= _MAX_STAGED_RUNS:
            offsets[each.field] = end
            end += consumers * vectors * config.tile_n * 4
    return offsets, end


def _stagings(problem: GemmProblem, config: GemmConfig) -> list[_Staging]:
    """The ways that the epilogue could buffer its chunks, the fastest first.

    Each chunk costs a fence, so wide ones are better, as far as TMA's widest swizzle allows. But
    beside the other group's main loop, stores of 64 bytes a row hold its loads up less.
    """
    if config.swap_ab:
        return [_Staging(8 if config.tile_n % 16 else 16, 1)]
    value_bytes = max((dtype.size_bytes for _, dtype in problem.matrices), default=2)
    widest = 32 if value_bytes > 2 else 64
    if not problem.is_aligned and len(problem.matrices) > 1:
        widest = 32  # their addresses take registers
    is_only_stored = all(each.role == "output" for each, _ in problem.matrices)
    if problem.is_aligned and config.schedule == "pingpong" and is_only_stored and value_bytes == 2:
        widest = 32
    whole = problem.graph.head or config.tile_n
    widths = [cols for cols in (64, 32) if cols <= widest and whole % cols == 0] or [16]
    slots = (2, 1) if problem.is_aligned else (1,)
    return [_Staging(cols, count) for count in slots for cols in widths]


def derive(problem: GemmProblem, config: GemmConfig, device: Device) -> Kernel:
    """Raises CantImplementError, with the reason, for a config that cannot be built."""
    _check_config(config)
    weights = tuple(x.field for x in problem.inputs[1:] if x.role == "operand")
    # A group may start anywhere, and a TMA box must start on 16 bytes. So an operand that is
    # contiguous along its groups is copied.
    is_along_k = ALONG_K in problem._grouping
    a = (("a",), not is_along_k and (problem.layout[0] == "r" or problem.grouped))
    b = (weights, not is_along_k and problem.layout[1] == "c")
    left, right = (b, a) if config.swap_ab else (a, b)
    depth = ROW_BYTES // DTYPES[problem.dtype].size_bytes
    lhs = _side(left[0], config.tile_m, left[1], config.cluster_n, depth)
    rhs = _side(right[0], config.tile_n, right[1], config.cluster_m, depth)
    require(
        len(rhs.tensors) * rhs.rows <= MAX_WGMMA_COLS,
        f"tile_n must be {MAX_WGMMA_COLS // len(rhs.tensors)} or less",
    )
    if "interleaved" in problem._grouping:
        require(not config.swap_ab, "an interleaved pair cannot swap A and B")
        rhs = _side(weights[:1], 2 * config.tile_n, False, config.cluster_m, depth)
    if gathers := "gathered" in problem._grouping:
        is_own = not config.swap_ab and config.cluster_n == 1
        require(is_own, "gathered rows can be neither swapped with B nor multicast")

    require(
        problem.dtype != "int8" or config.tile_n < 32 or config.tile_n % 16 == 0,
        "past 32, int8 needs a tile_n that is a multiple of 16",
    )
    require(not problem.grouped or config.split_k == 1, "a grouped GEMM cannot split K")
    has_heads, head = problem.graph.has_heads, problem.graph.head
    require(not (has_heads and config.swap_ab), "an epilogue with heads cannot swap A and B")
    require(not head or config.tile_n % head == 0, f"tile_n must be whole heads of {head}")
    is_scaled = bool(problem.block_scales)
    promotes = is_scaled or (problem.dtype in ("e4m3", "e5m2") and not problem.fast_accum)
    require(
        not promotes or config.schedule == "cooperative",
        "promoted accumulation needs the cooperative schedule",
    )

    blocks = config.tile_m // WGMMA_ROWS
    if config.schedule == "pingpong":
        consumers, row_blocks = 2, blocks
    else:
        consumers, row_blocks = (2, 2) if blocks == 4 else (blocks, 1)
    accumulators = row_blocks * config.tile_n // 2 * len(weights)
    held = accumulators + promotes * len(rhs.tensors) * rhs.rows // 2 + 16 * is_scaled
    most = min(_REGISTERS[consumers][2], _MAX_GATHERING_ACCUMULATORS if gathers else math.inf)
    require(held <= most, "the tile does not fit the registers")

    tma_outputs = problem.is_aligned and not config.swap_ab
    tma_inputs = tma_outputs and (config.split_k == 1 or has_heads)
    # Two small CTAs fit an SM, so the next kernel can be resident and ready before this ends.
    ctas_per_sm = 2 if consumers == 1 and config.swap_ab and config.tile_n <= 64 else 1
    budget = (device.smem_bytes + _SMEM_RESERVED_BYTES) // ctas_per_sm - _SMEM_RESERVED_BYTES

    def with_staging(staging: _Staging) -> Kernel:
        scratch, scratch_bytes = _scratch(problem, config, consumers, staging, tma_inputs)
        kernel = Kernel(
            config, lhs, rhs, consumers, row_blocks, accumulators, *staging, scratch, scratch_bytes,
            0, ctas_per_sm, tma_inputs, tma_outputs, promotes, is_scaled, gathers,
        )  # fmt: skip
        room = (budget - kernel.smem_bytes) // kernel.stage_bytes
        return replace(kernel, stages=min(room, _MAX_STAGES))

    options = map(with_staging, _stagings(problem, config))
    kernel = max(options, key=lambda each: min(each.stages, _AMPLE_STAGES))
    require(kernel.stages >= _MIN_STAGES, f"shared memory holds fewer than {_MIN_STAGES} stages")
    require(
        config.split_k == 1
        or kernel.partial_bytes <= kernel.stages * (lhs.stage_bytes + rhs.stage_bytes),
        "shared memory cannot hold the partial sums of split-K",
    )
    return kernel


def candidates(problem: GemmProblem, device: Device) -> list[Kernel]:
    """Every config of the search space that is legal for this problem."""
    check_problem(problem, device)
    legal = []
    reason = None
    for config in SEARCH_SPACE:
        try:
            legal.append(derive(problem, config, device))
        except CantImplementError as error:
            reason = reason or error
    require(legal, f"no config fits this epilogue: {reason}")
    return legal
