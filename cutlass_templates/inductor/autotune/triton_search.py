"""Where Inductor's search of Triton GEMMs is left out. It is most of a cold compilation.

Those kernels have neither TMA nor specialised warps, so on Hopper they do not beat ours at a
regular product. `benchmarks/search.py` measures what leaving them out costs.
"""

import torch
from torch.fx import Node

from cutlass_templates import settings
from cutlass_templates.compat import config
from cutlass_templates.inductor.autotune.outcome import Outcome
from cutlass_templates.inductor.autotune.subgraph import Subgraph
from cutlass_templates.inductor.fallback import runs_hoppers_kernels
from cutlass_templates.inductor.graph import nodes
from cutlass_templates.inductor.task import Task
from cutlass_templates.spec.formats import Dense, Normed, Summed
from cutlass_templates.spec.problem import TMA_ALIGNMENT_BYTES

#: With a shorter side, a product is a few small tiles, and Triton has more shapes of those.
_MIN_SIDE = 256
#: If ours takes longer than this, beside cuBLAS, it says little about the best that can be had.
_MAX_BEHIND_CUBLAS = 1.05


def _backends() -> list[str]:
    return [each.strip() for each in config.max_autotune_gemm_backends.upper().split(",")]


def is_on() -> bool:
    return bool(config.max_autotune or config.max_autotune_gemm) and "TRITON" in _backends()


def without_it() -> dict[str, str]:
    """Inductor's options."""
    return {"max_autotune_gemm_backends": ",".join(x for x in _backends() if x != "TRITON")}


def is_needless(task: Task, device: torch.device, is_b_computed: bool = False) -> bool:
    """Triton can compute B as it loads it, which pays where few rows read B."""
    problem, sizes = task.problem, task.problem.sizes()
    has_rows = sizes["m"] >= _MIN_SIDE or (problem.layout[0] == "r" and not is_b_computed)
    return (
        is_on()
        and "ATEN" in _backends()
        and settings.effort() != "max"
        and problem.dtype in ("bf16", "fp16")
        and isinstance(problem.format, Dense | Normed | Summed)
        and problem.operand_alignment == TMA_ALIGNMENT_BYTES
        and problem.is_aligned
        and sizes["batch"] == 1
        and min(sizes["n"], sizes["k"]) >= _MIN_SIDE
        and has_rows
        and runs_hoppers_kernels(problem, device)
    )


def is_needless_in(subgraph: Subgraph | None, task: Task, device: torch.device) -> bool:
    """For the comparison of a rewrite, whose first call is `task`."""
    tasks = [each for each, _ in subgraph.calls] if subgraph else [task]
    return all(is_needless(x, device, bool(subgraph and subgraph.computes_b)) for x in tasks)


def _has_epilogue(gemm: Node) -> bool:
    """Whether Triton could fuse its readers. It cannot if they end in a reduction."""
    readers = [*nodes.downstream(gemm, lambda x: nodes.is_view(x) or nodes.is_elementwise(x))]
    return any(map(nodes.is_elementwise, readers)) and not any(map(nodes.is_reduction, readers))


def is_needless_for(gemm: Node, task: Task, beside_cublas: Outcome | None) -> bool:
    """For a plain GEMM that Inductor is lowering."""
    if not beside_cublas or not nodes.is_gemm(gemm) or _has_epilogue(gemm):
        return False
    is_b_computed = nodes.without_views(nodes.operands(gemm)[1]).op == "call_function"
    is_near = beside_cublas.ours_us <= _MAX_BEHIND_CUBLAS * beside_cublas.stock_us
    return is_near and is_needless(task, nodes.value(gemm).device, is_b_computed)
