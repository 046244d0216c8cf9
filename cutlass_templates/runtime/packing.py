"""Works out a kernel's `Params` and grid for the tensors of a call."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy

from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.runtime.calls import Geometry, Layout, TensorMap
from cutlass_templates.runtime.tensors import Binding, View
from cutlass_templates.spec import launch as spec
from cutlass_templates.spec.collective import AlignedArg
from cutlass_templates.spec.problem import MAX_SIZE, TMA_ALIGNMENT_BYTES, Argument, GemmProblem

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BOX = 256


class Slot(NamedTuple):
    """One value of a call, whose values are each member's inputs, then each member's outputs."""

    member: int
    argument: Argument


def call_slots(problem: GemmProblem, members: int) -> list[Slot]:
    sides = (problem.inputs, problem.outputs)
    return [Slot(member, each) for side in sides for member in range(members) for each in side]


def slots(problem: GemmProblem, members: int) -> list[Slot]:
    """Those of a launch, which also takes the partials of any reductions."""
    return [*call_slots(problem, members), *(Slot(0, each) for each in problem.partials)]


def field_of(arg: spec.TensorMapArg | spec.TensorArg) -> str:
    return arg.name if isinstance(arg, spec.PartialsArg) else arg.source


def tma_view(arg: spec.TensorMapArg | spec.TensorArg, binding: Binding) -> View:
    view = binding.views[field_of(arg)]
    return view.transposed() if arg.transposed else view


def alignment_of(arg: spec.TensorMapArg | AlignedArg, is_stored: bool) -> tuple[int, bool]:
    """The bytes that a tensor's rows must start on, and whether they must end there too."""
    if isinstance(arg, AlignedArg):
        return arg.alignment_bytes, arg.has_whole_rows
    return TMA_ALIGNMENT_BYTES, is_stored


def _evaluate(size: Any, binding: Binding, resident_clusters: int) -> int:
    if isinstance(size, int):
        return size
    known = {sympy.Symbol(name): sympy.Integer(value) for name, value in binding.sizes.items()}
    known[spec.RESIDENT_CLUSTERS] = sympy.Integer(resident_clusters)
    return int(size.xreplace(known))


def geometry(launch: spec.Launch, bindings: Sequence[Binding], resident_clusters: int) -> Geometry:
    grids = [[_evaluate(x, each, resident_clusters) for x in launch.grid] for each in bindings]
    grid = tuple(grids[0])
    if len(grids) > 1:
        total = sum(each[0] for each in grids)
        is_persistent = launch.grid[0].has(spec.RESIDENT_CLUSTERS)
        grid = (min(total, resident_clusters * launch.cluster) if is_persistent else total,)
    fits = all(0 < size <= most for size, most in zip(grid, MAX_GRID, strict=False))
    if not fits or not 0 < len(grid) <= len(MAX_GRID):
        raise CantImplementError(f"the grid is {grid}, and CUDA takes from (1,) to {MAX_GRID}")
    if grid[0] % launch.cluster:
        raise CantImplementError(f"the grid {grid} is not whole clusters of {launch.cluster}")
    return Geometry(grid, launch.threads, launch.smem_bytes, launch.cluster, launch.dependent)


def map_names(problem: GemmProblem, arg: spec.TensorMapArg, argument: Argument) -> tuple[str, str]:
    """Its type and swizzle. TMA can round to TF32, where the tensor cores would truncate."""
    assert argument.dtype
    size_bytes = argument.dtype.size_bytes
    span = arg.box[0] * size_bytes
    if span % TMA_ALIGNMENT_BYTES or not all(0 < side <= MAX_BOX for side in arg.box):
        raise CantImplementError(
            f"{arg.name} has the box {arg.box}, but TMA takes sides from 1 to {MAX_BOX}, "
            f"and a first side that is a multiple of {TMA_ALIGNMENT_BYTES} bytes"
        )
    rounds = argument.role == "operand" and problem.dtype == "tf32"
    kind = "TFLOAT32" if rounds else f"UINT{8 * size_bytes}"
    return kind, f"{span}B" if span in (32, 64, 128) else "NONE"


def _tensor_map(
    arg: spec.TensorMapArg, view: View, size_bytes: int, names: tuple[str, str]
) -> TensorMap:
    if max(view.shape) > MAX_SIZE:
        raise CantImplementError(f"{arg.source} has a size of more than {MAX_SIZE}")
    shape, strides_bytes = view.shape[::-1], view.tma_strides_bytes(size_bytes) or ()
    if isinstance(arg, spec.SlidingMapArg):
        shape, strides_bytes = (*shape[:2], shape[1]), strides_bytes[:1] * 2
    lines = view.shape[1] % arg.box[1] if isinstance(arg, spec.EdgeMapArg) else 0
    return TensorMap(arg.source, *names, shape, strides_bytes, (arg.box[0], lines or arg.box[1], 1))


def _strides(arg: spec.TensorArg, view: View, size_bytes: int) -> Sequence[int]:
    if isinstance(arg, AlignedArg) and (
        found := view.tma_strides_bytes(size_bytes, arg.alignment_bytes)
    ):
        return found[1] // size_bytes, found[0] // size_bytes, 1
    return view.strides


def packed(arg: spec.ArgInfo, value: Any) -> bytes:
    try:
        return struct.pack(spec.SCALAR_FORMATS[arg.ty], value)
    except (struct.error, OverflowError) as error:
        raise InvalidInputError(f"{arg.name} is {value!r}, which is no {arg.ty}") from error


def _pack(buffer: bytearray, arg: spec.ArgInfo, at: int, value: Any) -> None:
    data = packed(arg, value)
    buffer[at : at + len(data)] = data


def append_offsets(launch: spec.Launch, members: int) -> list[int]:
    """Where each member's `ct::Append` lies, if the kernel takes one."""
    offsets, size = spec.field_offsets(launch.args)
    found = (at for arg, at in zip(launch.args, offsets, strict=True) if arg == spec.APPEND)
    return [at + member * size for at in found for member in range(members)]


def layout(
    problem: GemmProblem,
    launch: spec.Launch,
    runtime_values: Mapping[str, Any],
    bindings: Sequence[Binding],
    grid: Sequence[int] = (),
    resident_clusters: int = 0,
) -> Layout:
    """One `Params` for each binding. Positions are those of `slots`."""
    offsets, size = spec.field_offsets(launch.args)
    buffer = bytearray(size * len(bindings))
    result = Layout(b"", [], [], [], [])
    places = {(i, x.field): (at, x) for at, (i, x) in enumerate(slots(problem, len(bindings)))}
    for member, binding in enumerate(bindings):
        for arg, offset in zip(launch.args, offsets, strict=True):
            at = member * size + offset
            if isinstance(arg, spec.TensorMapArg | spec.TensorArg):
                position, argument = places[member, field_of(arg)]
                assert argument.dtype
                view, size_bytes = tma_view(arg, binding), argument.dtype.size_bytes
                if isinstance(arg, spec.TensorMapArg):
                    names = map_names(problem, arg, argument)
                    result.maps.append((position, at, _tensor_map(arg, view, size_bytes, names)))
                else:
                    strides = _strides(arg, view, size_bytes)
                    struct.pack_into(spec.TENSOR_FORMAT, buffer, at, 0, *strides)
                    result.pointers.append((position, at))
            elif isinstance(arg, spec.WorkspaceArg):
                if member == 0:  # siblings share it
                    result.workspaces.append((math.prod(grid) * arg.value, at))
            elif isinstance(arg, spec.SizeArg):
                _pack(buffer, arg, at, _evaluate(arg.value, binding, resident_clusters))
            elif isinstance(arg, spec.ArgInfo) and arg.name in runtime_values:
                _pack(buffer, arg, at, runtime_values[arg.name])
            elif isinstance(arg, spec.ArgInfo):
                result.numbers.append((places[member, arg.name][0], at, arg.ty == "double"))
    return result._replace(constants=bytes(buffer))
