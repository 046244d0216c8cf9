"""A template of your own: one class and one Jinja file get the cache, the checks and the tuner.

This one multiplies fp32 on the CUDA cores. Run it twice: the second run builds and times nothing.
"""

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


if __name__ == "__main__":
    main()
