"""The suite's cases in QuACK's own interface, where it is installed and has them."""

import importlib.util
from collections.abc import Callable, Sequence

import torch

import cutlass_templates as ct

Contender = Callable[..., torch.Tensor]


def quack_contender(
    problem: ct.GemmProblem, sets: Sequence[Sequence[torch.Tensor]]
) -> Contender | None:
    is_dense = problem.dtype in ("bf16", "fp16") and problem.is_plain_product
    if not importlib.util.find_spec("quack") or not problem.is_aligned or not is_dense:
        return None
    from quack.gemm_interface import gemm, gemm_act, gemm_add

    def activated(name: str) -> Contender:
        def run(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
            return gemm_act(a, b, bias=bias, activation=name, store_preact=False)[1]

        return run

    if problem.epilogue == "silu(gate) * up":
        # It takes one weight, with the two interleaved. That is made here, outside the timing.
        joined = {gate: torch.stack([gate.T, up.T], 1).flatten(0, 1).T for _, gate, up in sets}
        return lambda a, gate, _up: activated("swiglu")(a, joined[gate])
    forms: dict[str | None, Contender] = {
        None: lambda a, b: gemm(a, b, split_k=None),  # None lets its tuner split K
        "acc + bias[n]": lambda a, b, bias: gemm(a, b, bias=bias),
        "acc * 0.125": lambda a, b: gemm(a, b, alpha=0.125),
        "acc + bias[n] + residual[m,n]": lambda a, b, bias, c: gemm_add(a, b, c, bias=bias),
        "gelu_tanh(acc + bias[n])": activated("gelu_tanh_approx"),
        "relu(acc) ** 2": activated("relu_sq"),
    }
    return forms.get(problem.epilogue)
