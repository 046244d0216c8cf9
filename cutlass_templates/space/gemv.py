"""What the kernel for one row of A can serve, and the order in which to try its configs."""

import itertools
import math

from cutlass_templates.errors import CantImplementError
from cutlass_templates.space import sm90
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.gemv_config import GemvConfig
from cutlass_templates.spec.launch import ceil_div, round_up
from cutlass_templates.spec.problem import GemmProblem

#: The values along K that a warp loads at once.
_WARP_DEPTH = 256
DTYPES = ("bf16", "fp16")
#: Together, these keep a thread's loads within its registers.
_MAX_WARPS, _MAX_LOADS = 16, 8
_BEST_WARPS, _BEST_LOADS = 4, 4
#: A head is one cluster. Its CTAs may take more columns, and then have fewer warps.
_MAX_CLUSTER, _MAX_HEAD_WARPS, _MAX_HEAD_LOADS = 16, 8, 16
_LEAST_CTA_VALUES = 4096
_LEAST_CTAS_PER_SM = 4

_SEARCH_SPACE = [
    GemvConfig(warps=warps, columns=columns, unroll=unroll)
    for warps, columns, unroll in itertools.product((2, 4, 8, 16), (1, 2, 4, 8, 16), (1, 2, 4))
]


_SUPPORTED = f"the GEMV kernel is for {' and '.join(DTYPES)} in layout rc, on a Hopper GPU"


def check_types(problem: GemmProblem) -> None:
    if problem.dtype not in DTYPES or problem.layout != "rc":
        raise CantImplementError(_SUPPORTED)
    sm90.check_types(problem)


def check_problem(problem: GemmProblem, device: Device) -> None:
    if device.capability != 90:
        raise CantImplementError(_SUPPORTED)
    check_types(problem)
    sm90.check_problem(problem, device)
    if problem.graph.has_heads and not problem.graph.head:
        raise CantImplementError(
            "the GEMV kernel tests a column's number only beside work on heads"
        )
    if not any(is_legal(problem, each) for each in _SEARCH_SPACE):
        raise CantImplementError("one cluster of the GEMV kernel cannot hold a head")


def cluster(problem: GemmProblem, config: GemvConfig) -> int:
    return problem.graph.head // config.columns or 1


def is_legal(problem: GemmProblem, config: GemvConfig) -> bool:
    loads = len(problem.graph.products) * config.columns * config.unroll
    if not (head := problem.graph.head):
        return config.warps <= _MAX_WARPS and loads <= _MAX_LOADS
    is_whole = head % config.columns == 0 and 1 < cluster(problem, config) <= _MAX_CLUSTER
    return is_whole and config.warps <= _MAX_HEAD_WARPS and loads <= _MAX_HEAD_LOADS


def _penalty(config: GemvConfig, lines: int, ctas: float, depth: int, sm_count: int) -> float:
    """A sum of doublings away from what ran best on an H100. `lines` are one CTA's weight rows."""
    step = config.warps * _WARP_DEPTH
    idle_lanes = math.log2(round_up(depth, step) / depth)
    round_trips = math.log2(ceil_div(depth, step * config.unroll))
    too_short = max(0.0, math.log2(_LEAST_CTA_VALUES / (lines * depth)))
    too_few = max(0.0, math.log2(_LEAST_CTAS_PER_SM * sm_count / ctas))
    loads = abs(math.log2(lines * config.unroll / _BEST_LOADS))
    warps = abs(math.log2(config.warps / _BEST_WARPS))
    return idle_lanes + round_trips + too_short + too_few + loads / 2 + warps / 4


def candidates(problem: GemmProblem, device: Device) -> list[GemvConfig]:
    batch, m, n, k = (max(1, size) for size in problem.sizes().values())

    def penalty(config: GemvConfig) -> float:
        lines = len(problem.graph.products) * config.columns
        return _penalty(config, lines, batch * m * n / config.columns, k, device.sm_count)

    return sorted((each for each in _SEARCH_SPACE if is_legal(problem, each)), key=penalty)
