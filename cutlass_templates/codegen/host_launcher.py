"""C++ that launches a `Program`, on `templates/aoti/launcher.h`. It mirrors `runtime.packing`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import sympy

from cutlass_templates.build.binaries import get_binary
from cutlass_templates.build.library import LibraryJob
from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.build.package import TEMPLATES
from cutlass_templates.errors import CantImplementError, require
from cutlass_templates.runtime import packing
from cutlass_templates.runtime.program import Program
from cutlass_templates.spec import launch as spec
from cutlass_templates.spec.collective import AlignedArg

HEADER = TEMPLATES / "aoti" / "launcher.h"
NAMESPACE = "cutlass_templates"
_LINE_BYTES = 1024
_FORMS = {
    sympy.Add: "({} + {})",
    sympy.Mul: "({} * {})",
    sympy.Min: "std::min<int64_t>({}, {})",
    sympy.Max: "std::max<int64_t>({}, {})",
    sympy.Mod: "({0} - floor_div({0}, {1}) * {1})",
}
_MAP_KINDS = {spec.EdgeMapArg: "kEdge", spec.SlidingMapArg: "kSliding"}


def _integer(size: Any, names: Mapping[str, str]) -> str:
    """An expression of a `Launch`, in exact arithmetic on whole numbers."""
    size = sympy.sympify(size)
    if size.is_Integer or size.is_Symbol:
        return f"int64_t{{{size}}}" if size.is_Integer else names[size.name]
    is_rounded = isinstance(size, sympy.ceiling | sympy.floor)
    top, bottom = (size.args[0] if is_rounded else size).as_numer_denom()
    if is_rounded or bottom != 1:
        function = "ceil_div" if isinstance(size, sympy.ceiling) else "floor_div"
        return f"{function}({_integer(top, names)}, {_integer(bottom, names)})"
    if size.is_Pow and size.exp.is_Integer:
        return reduce(_FORMS[sympy.Mul].format, [_integer(size.base, names)] * int(size.exp))
    is_whole = all(each.as_numer_denom()[1] == 1 for each in size.args)
    if type(size) not in _FORMS or not is_whole:
        raise CantImplementError(f"its launch has the size {size}")
    return reduce(_FORMS[type(size)].format, (_integer(each, names) for each in size.args))


def _flag(value: object) -> str:
    return "true" if value else "false"


def _image_name(job: CompileJob) -> str:
    return f"image_{job.key[:16]}"


def image(job: CompileJob) -> str:
    """The definition of the job's binary."""
    data = get_binary(job).cubin
    lines = (data[at : at + _LINE_BYTES].hex(" ") for at in range(0, len(data), _LINE_BYTES))
    text = "\n".join('"\\x{}"'.format(line.replace(" ", "\\x")) for line in lines)
    return in_namespace(f"alignas(64) const char {_image_name(job)}[] =\n{text};")


def in_namespace(text: str) -> str:
    return f"namespace {{ namespace {NAMESPACE} {{\n{text}\n}} }}\n"


class _Launching:
    """The statements for one program. `size_names` are those of each member in `Call::sizes`."""

    def __init__(self, program: Program, size_names: Sequence[str]) -> None:
        self._program, self._members = program, program.siblings.count
        self._slots = packing.slots(program.problem, self._members)
        self._places = {(i, x.field): (at, x) for at, (i, x) in enumerate(self._slots)}
        self._names = [
            {x: f"call.sizes[{member * len(size_names) + i}]" for i, x in enumerate(size_names)}
            | {spec.RESIDENT_CLUSTERS.name: "loaded.resident_clusters"}
            for member in range(self._members)
        ]

    def statements(self) -> Iterator[str]:
        launch = self._program.launch
        yield from self._alignments()
        spans = {arg.name: arg.span for arg in launch.args if isinstance(arg, spec.PartialsArg)}
        for each in self._program.problem.partials:
            axis, names = each.reduced_axis, self._names[0]
            parts = f"ceil_div({names[axis]}, {spans[each.field]})"
            kept = names["m" if axis == "n" else "n"]
            yield f"call.views.push_back(call.partials({names['batch']}, {parts}, {kept}));"
        for own in (launch, launch.finish) if isinstance(launch, spec.ReducingLaunch) else [launch]:
            yield from ("{", *self._launch(own), "}")
        yield "call.finish();"

    def _alignments(self) -> Iterator[str]:
        args, problem = self._program.launch.args, self._program.problem
        maps = {x.source: x for x in args if isinstance(x, spec.TensorMapArg | AlignedArg)}
        for position, (_, each) in enumerate(self._slots):
            if arg := maps.get(each.field):
                is_stored = each.role == "output"
                alignment, has_whole_rows = packing.alignment_of(arg, is_stored)
                is_read = not is_stored or problem.format.has_row_groups
                flags = ", ".join(map(_flag, (has_whole_rows, is_read, is_stored)))
                yield f"call.align({position}, {_flag(arg.transposed)}, {alignment}, {flags});"

    def _grid(self, launch: spec.Launch) -> list[str]:
        grids = [[_integer(x, names) for x in launch.grid] for names in self._names]
        if len(grids) == 1:
            return grids[0]
        total = " + ".join(each[0] for each in grids)
        if launch.grid[0].has(spec.RESIDENT_CLUSTERS):
            return [f"std::min<int64_t>({total}, loaded.resident_clusters * {launch.cluster})"]
        return [total]

    def _launch(self, launch: spec.Launch) -> Iterator[str]:
        job, (offsets, size) = self._program.job, spec.field_offsets(launch.args)
        binary = f"{{{_image_name(job)}, sizeof({_image_name(job)}) - 1}}"
        if is_library := isinstance(job, LibraryJob):
            yield f"static Library library{{{binary}}};"
        else:
            teams = [each.team for each in launch.args if isinstance(each, spec.WorkspaceArg)]
            numbers = f"{launch.threads}, {launch.smem_bytes}, {launch.cluster}"
            rest = f"{numbers}, {_flag(launch.dependent)}, {max([launch.cluster, *teams])}"
            name = job.name + spec.entry_suffix(launch)
            yield f'static Kernel kernel{{"{name}", {binary}, {rest}}};'
            yield "const Kernel::Loaded loaded = kernel.load(call);"
            grid = ", ".join([*self._grid(launch), "1", "1"][:3])
            yield f"const std::array<int64_t, 3> grid = {{{grid}}};"
        yield f"Params<{size * self._members}> params;"
        for member in range(self._members):
            for arg, offset in zip(launch.args, offsets, strict=True):
                yield from filter(None, [self._field(arg, member, member * size + offset)])
        if is_library:
            yield "library.launch(call, params.bytes);"
        else:
            yield "kernel.launch(call, loaded, grid, params.bytes);"

    def _field(self, arg: spec.KernelArg, member: int, at: int) -> str | None:
        if isinstance(arg, spec.TensorMapArg | spec.TensorArg):
            return self._tensor(arg, member, at)
        if isinstance(arg, spec.AppendArg):
            return f"if (!call.appends.empty()) params.put({at}, call.appends[{member}]);"
        if isinstance(arg, spec.WorkspaceArg):  # siblings share the first one's
            size = f"grid[0] * grid[1] * grid[2] * {int(arg.value)}"
            return None if member else f"params.put({at}, call.scratch({size}));"
        if isinstance(arg, spec.SizeArg) and arg.name == spec.EARLY_B.name:
            return f"params.put({at}, {_flag(arg.value)} && !call.has_copies);"
        if isinstance(arg, spec.SizeArg):
            return f"params.size<{arg.ty}>({at}, {_integer(arg.value, self._names[member])});"
        require(arg.name in self._program.runtime_values, f"it takes the number {arg.name}")
        value = packing.packed(arg, self._program.runtime_values[arg.name])
        return (
            f"params.put({at}, std::array<uint8_t, {len(value)}>{{{', '.join(map(str, value))}}});"
        )

    def _tensor(self, arg: spec.TensorMapArg | spec.TensorArg, member: int, at: int) -> str:
        position, argument = self._places[member, packing.field_of(arg)]
        view = f"call.views[{position}].transposed({_flag(arg.transposed)})"
        if isinstance(arg, spec.TensorArg):
            return f"params.tensor({at}, {view}{'.vectorised()' * isinstance(arg, AlignedArg)});"
        kind, swizzle = packing.map_names(self._program.problem, arg, argument)
        names = f"CU_TENSOR_MAP_DATA_TYPE_{kind}, CU_TENSOR_MAP_SWIZZLE_{swizzle}"
        box = f"Map::{_MAP_KINDS.get(type(arg), 'kWhole')}, {arg.box[0]}, {arg.box[1]}"
        return f"params.map({at}, {view}, {box}, {names});"


def function(name: str, routes: Sequence[tuple[float, Program]], size_names: Sequence[str]) -> str:
    """Defines `void name(Call call)`. The routes are pairs of the largest M and its program.

    It needs the `image` of each. Raises CantImplementError for a launch that only Python can make.
    """
    first = routes[0][1]
    lines = [f"if (!call.has_work({len(first.problem.inputs) * first.siblings.count})) return;"]
    for max_m, program in routes:
        lines += [f"if (call.sizes[{size_names.index('m')}] <= {int(min(max_m, 2**62))}) {{"]
        lines += [*_Launching(program, size_names).statements(), "return;", "}"]
    return in_namespace("\n".join([f"void {name}(Call call) {{", *lines, "}"]))
