"""How generated code reaches our kernels.

A call carries a spec: a string that describes its kernel in full. So code from Inductor's cache
works in a new process, which loads the binary, or builds it again if it is gone.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import register_lowering
from torch._inductor.select_algorithm import ExternKernelChoice, extern_kernels

from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.inductor import buckets
from cutlass_templates.runtime import tensors
from cutlass_templates.runtime.program import Program
from cutlass_templates.spec.config import GemmConfig
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.tune import api


def make_spec(winner: CUTLASSTemplateCaller, device: torch.device, is_m_symbolic: bool) -> str:
    """Kernels' names are hashes of their source, so Inductor's stored timings cannot go stale."""
    kernels = buckets.around(winner, device) if is_m_symbolic else [(math.inf, winner)]
    spec = {
        "problem": winner.request.problem.to_json(),
        "kernels": [
            {
                "max_m": max_m,
                "name": caller.name,
                "config": asdict(caller.config),
                "runtime_args": dict(caller.runtime_args),
            }
            for max_m, caller in kernels
        ],
    }
    return json.dumps(spec, separators=(",", ":"))


@cache
def problem_of(spec: str) -> GemmProblem:
    return GemmProblem(**json.loads(spec)["problem"])


@cache
def _programs(spec: str, device: torch.device) -> list[tuple[float, Program]]:
    template = api.template_for(problem_of(spec).with_free_sizes(), device)
    return [
        (
            x["max_m"],
            template.generate(GemmConfig(**x["config"]), **x["runtime_args"]).request._program,
        )
        for x in json.loads(spec)["kernels"]
    ]


def program_of(spec: str, a: torch.Tensor) -> Program:
    m = a.shape[-2]
    return next(program for max_m, program in _programs(spec, a.device) if m <= max_m)


def cutlass_fused(spec: str, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return program_of(spec, inputs[0])(inputs)


def cutlass_gemm(*args: torch.Tensor, spec: str, out: torch.Tensor) -> None:
    """Takes the arguments of mm and bmm, or of addmm, whose bias comes first."""
    program_of(spec, args[-2])((*args[-2:], *args[:-2]), (out,))


#: The entry of a plain GEMM in Inductor's autotune table.
PLAIN_CHOICE = ExternKernelChoice(cutlass_gemm)
extern_kernels.cutlass_fused = cutlass_fused

_library = torch.library.Library("cutlass_templates", "DEF")
_library.define(
    "fused(str spec, Tensor[] inputs) -> Tensor[]", tags=[torch.Tag.needs_exact_strides]
)
_library.impl("fused", cutlass_fused, "CUDA")
#: The node of a fused region in an FX graph.
FUSED_OP = torch.ops.cutlass_templates.fused.default


@torch.library.register_fake("cutlass_templates::fused")  # type: ignore[untyped-decorator]
def _fake(spec: str, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    a, b = inputs[:2]
    dtypes = [tensors.torch_dtype(x.dtype) for x in problem_of(spec).outputs if x.dtype]
    return [a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=dtype) for dtype in dtypes]


@register_lowering(FUSED_OP, type_promotion_kind=None)  # type: ignore[untyped-decorator]
def _lower(spec: str, inputs: Sequence[Any]) -> list[Any]:
    outputs = ir.FallbackKernel.create(FUSED_OP, spec, inputs)
    # A call through torch's dispatcher would cost the host several times what the launch does.
    outputs[0].inputs[0].set_python_kernel_name("extern_kernels.cutlass_fused")
    return [ir.TensorBox.create(each) for each in outputs]
