"""The WGMMA instruction of a kernel, as `wgmma.cuh.jinja` prints it."""

from typing import Any

from cutlass_templates.space.sm90 import Kernel
from cutlass_templates.spec.problem import GemmProblem

_PTX_TYPES = {"fp16": "f16", "int8": "s8"}
_STEPS_PER_STAGE = 4


def describe_wgmma(problem: GemmProblem, kernel: Kernel) -> dict[str, Any]:
    names = {each.field: each.dtype.name for each in problem.inputs if each.dtype}
    types = [
        "tf32" if problem.dtype == "tf32" else names[side.tensors[0]]
        for side in (kernel.lhs, kernel.rhs)
    ]
    is_integer = problem.dtype == "int8"
    shape = f"k{kernel.lhs.depth // _STEPS_PER_STAGE}.{'s32' if is_integer else 'f32'}"
    # Floating types take a sign for each operand, and those of 16 bits a transposition too.
    flags = [] if is_integer else [1, 1]
    if problem.dtype in ("bf16", "fp16"):
        flags += [int(bool(side.panel)) for side in (kernel.lhs, kernel.rhs)]
    return {
        "n": kernel.rhs.rows * len(kernel.rhs.tensors),
        "form": ".".join([shape, *(_PTX_TYPES.get(name, name) for name in types)]),
        "sum": "uint32_t" if is_integer else "float",
        "flags": flags,
    }
