"""Prints the `Params` struct that a kernel takes."""

from collections.abc import Sequence

from cutlass_templates.spec import launch as spec
from cutlass_templates.spec.problem import GemmProblem


def print_params(problem: GemmProblem, args: Sequence[spec.KernelArg], name: str = "Params") -> str:
    """Its layout is the one that the launcher packs, which a static_assert confirms."""
    elements = {
        x.field: ("" if x.role == "output" else "const ") + x.dtype.cutlass_type
        for x in (*problem.inputs, *problem.outputs)
        if x.dtype
    }
    lines = [f"struct {name} {{"]
    for arg in args:
        if isinstance(arg, spec.TensorMapArg):
            kind = f"alignas({spec.TENSOR_MAP_BYTES}) CUtensorMap"
        elif isinstance(arg, spec.PartialsArg):
            kind = "ct::Tensor<float>"
        elif isinstance(arg, spec.TensorArg):
            kind = f"ct::Tensor<{elements[arg.source]}>"
        elif isinstance(arg, spec.AppendArg):
            kind = "ct::Append"
        else:
            kind = arg.ty
        source = getattr(arg, "source", arg.name)
        lines.append(f"  {kind} {arg.name};" + (f"  // {source}" if source != arg.name else ""))
    return "\n".join(
        [*lines, "};", f"static_assert(sizeof({name}) == {spec.field_offsets(args)[1]});"]
    )
