"""The suite's cases that are not dense bf16 or fp16, as a model would write them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

import cutlass_templates as ct

Contender = Callable[..., torch.Tensor]
SCALED = "acc * a_scale[m] * b_scale[n]"
BF16 = torch.bfloat16


def _fp8(a: Any, b: Any, a_scale: Any, b_scale: Any, bias: Any = None) -> torch.Tensor:
    return torch._scaled_mm(a, b, a_scale, b_scale[None], bias, None, BF16, use_fast_accum=True)


def _experts(a: Any, gate: Any, up: Any, offsets: Any) -> torch.Tensor:
    return F.silu(torch._grouped_mm(a, gate, offsets)) * torch._grouped_mm(a, up, offsets)


#: By the problem's form and its epilogue.
AS_WRITTEN: dict[tuple[str, str | None], Contender] = {
    ("e4m3 rc fast-accum", SCALED): lambda a, b, x, y: _fp8(a, b, x, y),
    ("e4m3 rc fast-accum", f"gelu_tanh({SCALED} + bias[n])"): lambda a, b, x, y, bias: F.gelu(
        _fp8(a, b, x, y, bias), approximate="tanh"
    ),
    ("int8 rc", SCALED): lambda a, b, x, y: (torch._int_mm(a, b) * x * y).to(BF16),
    ("fp64 rr", "0.01 * acc + c[m,n]"): lambda a, b, c: 0.01 * (a @ b) + c,
    ("bf16 rc grouped", None): lambda a, b, offsets: torch._grouped_mm(a, b, offsets),
    ("bf16 rc grouped", "silu(gate) * up"): _experts,
    ("fp16 rc sparse", None): lambda a, weight: F.linear(a, weight),
}


def direct(problem: ct.GemmProblem) -> Contender:
    operands = 1 + len(problem.graph.products)
    names = [each.name for each in problem.inputs[operands:]]
    call: Any = (
        ct.grouped_gemm if problem.grouped else ct.fp8_gemm if problem.fast_accum else ct.gemm
    )
    options = {"epilogue": problem.epilogue} | ({"fast_accum": True} if problem.fast_accum else {})

    def run(*inputs: Any) -> torch.Tensor:
        named = dict(zip(names, inputs[operands:], strict=True))
        return call(inputs[0], inputs[1:operands], **named, **options)

    return run


def with_others(
    problem: ct.GemmProblem, runs: dict[str, Contender], sets: Sequence[Sequence[Any]]
) -> dict[str, Contender]:
    """Adds another way for the baseline: addmm for fp64, and for a sparse weight the dense product.

    All but `direct` get a sparse weight in torch's own format, which is made outside the timing.
    """
    if problem.dtype == "fp64":
        return runs | {"other": lambda a, b, c: torch.addmm(c, a, b, alpha=0.01)}
    if not problem.sparse:
        return runs
    dense = {b: b.to_dense().T for _, b in sets}
    theirs = {b: torch.sparse.to_sparse_semi_structured(weight) for b, weight in dense.items()}
    converted = {name: lambda a, b, run=run: run(a, theirs[b]) for name, run in runs.items()}
    return converted | {"direct": runs["direct"], "other": lambda a, b: F.linear(a, dense[b])}
