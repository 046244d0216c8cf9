"""A template of your own: one class and one Jinja file get the cache, the checks and the tuner.

This one multiplies fp32 on the CUDA cores. It is tuned alone, and then registered, so that it runs
inside a compiled model. Run it twice: the second run builds and times nothing.
"""

import os
from dataclasses import dataclass
from typing import Any

import sympy
import torch

import cutlass_templates as ct

batch, m, n, k = sympy.symbols("batch m n k")


@dataclass(frozen=True)
class SimpleConfig:
    tile: int


class SimpleGemmTemplate(ct.CUTLASSTemplate):
    template_file = "simple_gemm.cu.jinja"

    @classmethod
    def supports_epilogue_fusion(cls) -> bool:
        return True

    def configs(self) -> list[SimpleConfig]:
        return [SimpleConfig(tile) for tile in (16, 32, 8, 64)]

    def launch(self, config: SimpleConfig) -> ct.Launch:
        if config.tile**2 > 1024:
            raise ct.CantImplementError("a CTA has at most 1024 threads")
        arguments = (*self.problem.inputs, *self.problem.outputs)
        # Once registered, it is offered every problem, so it must refuse those that it cannot run.
        is_plain = arguments[1].field == "b" and len(self.problem.outputs) == 1
        if self.problem.dtype not in ("fp32", "bf16", "fp16") or not is_plain:
            raise ct.CantImplementError("it takes fp32, bf16 or fp16, one B and one output")
        if any(each.dtype is None for each in arguments):
            raise ct.CantImplementError("its epilogue takes tensors, and no Python number")
        return ct.Launch(
            args=(
                *(ct.TensorArg(each.field, each.field) for each in arguments),
                *(ct.SizeArg(size.name, "int", size) for size in (m, n, k)),
            ),
            grid=(sympy.ceiling(m / config.tile), sympy.ceiling(n / config.tile), batch),
            threads=config.tile**2,
        )

    def context(self, config: SimpleConfig) -> dict[str, Any]:
        return {
            "inputs": [each.field for each in self.problem.inputs[2:]],
            "out_type": self.problem.outputs[0].dtype.cutlass_type,
        }


def run_compiled(device: str) -> float:
    """Compiles a model with the template registered, and returns its largest error."""
    ct.register_template(SimpleGemmTemplate)
    layers = torch.nn.Linear(200, 304), torch.nn.ReLU(), torch.nn.Linear(304, 96)
    model, x = torch.nn.Sequential(*layers).to(device), torch.randn(500, 200, device=device)
    with torch.no_grad():
        return float((torch.compile(model, backend="cutlass")(x) - model(x)).abs().max())


def main() -> None:
    problem = ct.GemmProblem(500, 300, 200, dtype="fp32", epilogue="relu(acc + bias[n])")
    if not torch.cuda.is_available():
        caller = SimpleGemmTemplate(problem, gpu="h100").generate()
        print(f"No GPU, so {caller.name} is built but not run: {caller.precompile()}")
        return

    winner = ct.autotune(SimpleGemmTemplate(problem)).winner
    a, weight, bias = (
        torch.randn(size, device="cuda") for size in ((500, 200), (300, 200), (300,))
    )
    error = winner(a, weight.T, bias=bias) - torch.relu(a @ weight.T + bias)
    print(f"{winner.name} differs from torch by at most {error.abs().max():.1e}")

    # So simple a kernel would lose to ours and to cuBLAS, so these leave it no competitor.
    os.environ.update(CUTLASS_TEMPLATES_FAMILY="SimpleGemmTemplate", CUTLASS_TEMPLATES_FORCE="1")
    print(f"The compiled model differs from eager by at most {run_compiled('cuda'):.1e}")
    print(ct.report())


if __name__ == "__main__":
    main()
