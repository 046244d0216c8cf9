"""The collective family's constraints, and its few candidates: each takes nvcc a long time."""

import math
from dataclasses import replace

from cutlass_templates.errors import CantImplementError, require
from cutlass_templates.spec.collective import CollectiveConfig
from cutlass_templates.spec.device import CAPABILITIES, Device
from cutlass_templates.spec.dtypes import DTYPES
from cutlass_templates.spec.launch import ceil_div
from cutlass_templates.spec.problem import MAX_SIZE, TMA_ALIGNMENT_BYTES, GemmProblem

OPERAND_DTYPES = ("bf16", "fp16", "fp32", "fp64")
OUTPUT_DTYPES = ("bf16", "fp16", "fp32", "bool")
#: The metadata of a sparse weight is packed for this tile.
SPARSE_TILE_K = 64
SPARSE_K_MULTIPLE = 16

_PRODUCT_PADDING = 8
_MIN_ASYNC_BYTES = 4  # the least that cp.async moves
_REGISTERS_PER_SM = 65_536
#: Loading one more row or column of a tile costs about as much as this many of its values.
_EDGE_COST = 32

#: By the size of an operand's value: tile_m, tile_n, tile_k, warps and stages.
_MULTISTAGE = {
    2: [
        (128, 256, 32, 8, 3),
        (128, 128, 32, 4, 4),
        (128, 64, 32, 4, 4),
        (64, 128, 32, 4, 4),
        (64, 64, 64, 4, 4),
    ],
    4: [(128, 128, 8, 8, 4), (128, 64, 8, 4, 4), (64, 64, 8, 2, 4)],
    8: [
        (128, 128, 16, 8, 3),
        (128, 64, 16, 8, 3),
        (64, 64, 16, 4, 3),
        (64, 32, 16, 4, 3),
    ],
}
_DMMA_TILES_M = (64, 32)
_DMMA_TILE_N, _DMMA_TILE_K, _DMMA_STAGES = 64, 16, 4
#: By compute capability: kernel, tile_m, tile_n, cluster_m and cluster_n.
_BUILDERS = {
    90: [
        ("cooperative", 128, 256, 2, 1),
        ("pingpong", 64, 256, 2, 1),
        ("pingpong", 128, 128, 2, 1),
        ("pingpong", 64, 128, 1, 1),
    ],
    100: [
        ("tcgen05", 256, 256, 2, 1),
        ("tcgen05", 256, 128, 2, 1),
        ("tcgen05", 128, 128, 1, 1),
        ("tcgen05", 64, 64, 1, 1),
    ],
}
_SPARSE_BUILDERS = [
    ("cooperative", 128, 256, 2, 1),
    ("cooperative", 256, 128, 1, 2),
    ("pingpong", 64, 32, 1, 1),
]


def check_types(problem: GemmProblem) -> None:
    is_fp64 = problem.graph.is_wide
    require(
        problem.dtype in OPERAND_DTYPES,
        f"the collective kernels multiply {', '.join(OPERAND_DTYPES)}, not {problem.dtype}",
    )
    for each in (*problem.inputs, *problem.outputs):
        name = each.dtype.name if each.dtype else "fp32"
        require(is_fp64 or name != "fp64", f"{each.name} is fp64, which needs an fp64 product")
        require(
            each.role != "output" or name in (*OUTPUT_DTYPES, "fp64"),
            f"the collective kernels store floats and bool, not {name}",
        )


def check_problem(problem: GemmProblem, device: Device) -> None:
    require(
        device.capability in CAPABILITIES,
        f"there are no collective kernels for {device.name}, which is sm_{device.capability}",
    )
    check_types(problem)
    require(max(problem.sizes().values()) <= MAX_SIZE, f"a size is more than {MAX_SIZE}")
    if problem.sparse:
        require(device.capability == 90, f"a sparse B needs a Hopper GPU, not {device.name}")
        require(problem.batch == 1, "a sparse B cannot be multiplied in a batch")
        require(
            problem.sizes()["k"] % SPARSE_K_MULTIPLE == 0,
            f"with a sparse B, K must be a multiple of {SPARSE_K_MULTIPLE}",
        )
        _check_for_builders(problem)


def _check_for_builders(problem: GemmProblem) -> None:
    kind = "the sparse kernel" if problem.sparse else "a builder's kernel"
    require(_value_bytes(problem) == 2, f"{kind} multiplies bf16 and fp16, not {problem.dtype}")
    require(len(problem.graph.products) == 1, f"{kind} cannot multiply a gated pair")
    require(
        problem.outputs[0].dtype != DTYPES["bool"], f"the first output of {kind} cannot be bool"
    )


def _value_bytes(problem: GemmProblem) -> int:
    return DTYPES[problem.dtype].size_bytes


def warp_tile(config: CollectiveConfig) -> tuple[int, int]:
    """Each warp's share of the tile, as near to square as may be."""
    rows, cols = config.tile_m, config.tile_n
    for _ in range(config.warps.bit_length() - 1):
        rows, cols = (rows // 2, cols) if rows >= cols else (rows, cols // 2)
    return rows, cols


def instruction(problem: GemmProblem, config: CollectiveConfig, device: Device) -> tuple[int, ...]:
    """Of a multistage kernel. fp32 stays on plain FMAs, as the tensor cores would round it."""
    if problem.dtype == "fp64":
        return (16, 8, 4) if device.capability in (90, 100) else (8, 8, 4)
    if problem.dtype == "fp32":
        return (1, 1, 1)
    return (16, 8, 16) if config.stages > 2 else (16, 8, 8)


def _sum_bytes(problem: GemmProblem) -> int:
    """Of the sums behind one value of the result."""
    return len(problem.graph.products) * max(4, _value_bytes(problem))


def _accumulator_registers(problem: GemmProblem, config: CollectiveConfig) -> int:
    return config.tile_m * config.tile_n * _sum_bytes(problem) // (4 * 32 * config.warps)


def _smem_bytes(problem: GemmProblem, config: CollectiveConfig) -> int:
    stage = (config.tile_m + config.tile_n) * config.tile_k * _value_bytes(problem)
    products = config.tile_m * (config.tile_n + _PRODUCT_PADDING) * _sum_bytes(problem)
    return max(config.stages * stage, products)


def ctas_per_sm(problem: GemmProblem, config: CollectiveConfig, device: Device) -> int:
    """As many as leave a thread twice the registers that its accumulators take."""
    if not config.is_multistage or config.stages == 2:
        return 1
    registers = 32 * config.warps * max(128, 2 * _accumulator_registers(problem, config))
    fitting = device.smem_bytes // _smem_bytes(problem, config)
    return max(1, min(_REGISTERS_PER_SM // registers, fitting))


def check_config(problem: GemmProblem, config: CollectiveConfig, device: Device) -> None:
    sides = (config.tile_m, config.tile_n, config.tile_k, config.warps, config.alignment_bytes)
    require(all(x.bit_count() == 1 for x in sides), "tiles, warps and alignment are powers of two")
    if config.is_multistage:
        _check_multistage(problem, config, device)
        return
    if config.is_dmma:
        _check_dmma(problem, config, device)
        return
    capability = 100 if config.kernel == "tcgen05" else 90
    require(device.capability == capability, f"a {config.kernel} kernel needs sm_{capability}")
    _check_for_builders(problem)
    require(config.alignment_bytes == TMA_ALIGNMENT_BYTES, "TMA needs an alignment of 16 bytes")
    require(max(config.cluster_m, config.cluster_n) <= 2, "a side of a cluster is 1 or 2")
    least = 128 if config.kernel == "cooperative" else 64
    require(config.tile_m >= least, f"a {config.kernel} kernel needs a tile_m of {least} or more")
    require(
        not problem.sparse or config.tile_k == SPARSE_TILE_K,
        f"a sparse B is packed for a tile_k of {SPARSE_TILE_K}",
    )


def _check_dmma(problem: GemmProblem, config: CollectiveConfig, device: Device) -> None:
    require(device.capability == 90, "a dmma kernel needs sm_90")
    require(problem.dtype == "fp64", f"a dmma kernel multiplies fp64, not {problem.dtype}")
    require(len(problem.graph.products) == 1, "a dmma kernel cannot multiply a gated pair")
    require(config.alignment_bytes == TMA_ALIGNMENT_BYTES, "TMA needs an alignment of 16 bytes")
    require(config.cluster_m * config.cluster_n == 1, "a dmma kernel has no clusters")
    require(
        config.tile_m in _DMMA_TILES_M
        and (config.tile_n, config.tile_k) == (_DMMA_TILE_N, _DMMA_TILE_K),
        f"the tile of a dmma kernel is 32 or 64 by {_DMMA_TILE_N} by {_DMMA_TILE_K}",
    )
    require(2 <= config.stages <= _DMMA_STAGES, f"a dmma kernel has 2 to {_DMMA_STAGES} stages")


def _check_multistage(problem: GemmProblem, config: CollectiveConfig, device: Device) -> None:
    size = _value_bytes(problem)
    require(not problem.sparse, "a multistage kernel cannot multiply a sparse B")
    require(config.cluster_m * config.cluster_n == 1, "a multistage kernel has no clusters")
    widest = TMA_ALIGNMENT_BYTES if size == 2 else size
    require(
        size <= config.alignment_bytes <= widest,
        f"a multistage kernel loads {problem.dtype} in runs of {size} to {widest} bytes",
    )
    require(
        config.stages >= 2 and (config.stages == 2) == (config.alignment_bytes < _MIN_ASYNC_BYTES),
        "there are 2 stages with 2-byte loads, which cp.async cannot do, and more otherwise",
    )
    require(32 * config.warps >= config.tile_n, "each column of the tile needs a thread")
    require(_accumulator_registers(problem, config) <= 128, "the sums do not fit the registers")
    require(
        _smem_bytes(problem, config) <= device.smem_bytes, "the tile does not fit shared memory"
    )


def walks_k(problem: GemmProblem) -> bool:
    """Whether K is the contiguous dimension of an operand."""
    return problem.layout != "cr"


def _alignment_bytes(problem: GemmProblem) -> int:
    size = _value_bytes(problem)
    depth_bytes = problem.sizes()["k"] * size if walks_k(problem) else 0
    return size if size > 2 else math.gcd(problem.operand_alignment, depth_bytes)


def _multistage(problem: GemmProblem) -> list[CollectiveConfig]:
    alignment = _alignment_bytes(problem)
    result = [
        CollectiveConfig(
            tile_m=m, tile_n=n, tile_k=k, warps=warps, stages=stages, alignment_bytes=alignment
        )
        for m, n, k, warps, stages in _MULTISTAGE[_value_bytes(problem)]
    ]
    if alignment < _MIN_ASYNC_BYTES:
        return [replace(each, stages=2, tile_k=32) for each in result if each.tile_n <= 128]
    return result


def _builders(problem: GemmProblem, device: Device) -> list[CollectiveConfig]:
    """A dense problem has none where its tensors would have to be copied for TMA."""
    is_in_place = problem.is_aligned and problem.operand_alignment == TMA_ALIGNMENT_BYTES
    dense = _BUILDERS.get(device.capability, []) if is_in_place else []
    return [
        CollectiveConfig(
            kernel=kernel,
            tile_m=m,
            tile_n=n,
            tile_k=SPARSE_TILE_K if problem.sparse else 64,
            cluster_m=down,
            cluster_n=across,
        )
        for kernel, m, n, down, across in (_SPARSE_BUILDERS if problem.sparse else dense)
    ]


def _dmma(problem: GemmProblem) -> list[CollectiveConfig]:
    return [
        CollectiveConfig(
            kernel="dmma", tile_m=m, tile_n=_DMMA_TILE_N, tile_k=_DMMA_TILE_K, stages=_DMMA_STAGES
        )
        for m in _DMMA_TILES_M
        if problem.operand_alignment == TMA_ALIGNMENT_BYTES
    ]


def _is_legal(problem: GemmProblem, config: CollectiveConfig, device: Device) -> bool:
    try:
        check_config(problem, config, device)
    except CantImplementError:
        return False
    return True


def candidates(problem: GemmProblem, device: Device) -> list[CollectiveConfig]:
    """Those on TMA first. Each kind is ranked by the work of the busiest SM."""
    sizes = problem.sizes()
    rows, cols = (sizes["n"], sizes["m"]) if problem.sparse else (sizes["m"], sizes["n"])

    def rank(config: CollectiveConfig) -> tuple[bool, int]:
        m, n = config.tile_m, config.tile_n
        m //= config.cluster_m if config.kernel == "tcgen05" else 1  # a pair of SMs shares it
        tiles = sizes["batch"] * ceil_div(rows, m) * ceil_div(cols, n)
        return config.is_multistage, ceil_div(tiles, device.sm_count) * (
            m * n + _EDGE_COST * (m + n)
        )

    every = (*_builders(problem, device), *_dmma(problem), *_multistage(problem))
    return sorted((each for each in every if _is_legal(problem, each, device)), key=rank)
