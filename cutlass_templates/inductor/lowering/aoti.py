"""Under AOTInductor, a call and its binaries become part of the package's own C++."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from cutlass_templates import compat
from cutlass_templates.build.files import digest
from cutlass_templates.codegen import host_launcher
from cutlass_templates.compat import ExternKernel, V, config
from cutlass_templates.errors import require
from cutlass_templates.inductor.lowering import call_spec
from cutlass_templates.runtime.append import Append
from cutlass_templates.runtime.binding import bind_shapes
from cutlass_templates.runtime.packing import call_slots
from cutlass_templates.runtime.program import Program
from cutlass_templates.runtime.sized_program import SizedProgram
from cutlass_templates.runtime.tensors import Binding
from cutlass_templates.spec.collective import AlignedArg
from cutlass_templates.spec.launch import APPEND

_NAMESPACE = host_launcher.NAMESPACE


def is_exporting(device: torch.device) -> bool:
    return bool(V.aot_compilation) and device.type == "cuda"


def _number(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _require_embeddable(program: Program, binding: Binding, has_appends: bool) -> None:
    is_fixed = all(isinstance(size, int) for size in binding.sizes.values())
    require(is_fixed or not isinstance(program, SizedProgram), "its template must vet each size")
    require(not has_appends or APPEND in program.launch.args, "its kernel cannot fill a KV cache")
    operands = {x.field: x for x in program.problem.inputs if x.role == "operand"}
    for arg in program.launch.args:
        if isinstance(arg, AlignedArg) and arg.has_whole_rows and (own := operands.get(arg.source)):
            assert own.dtype
            k = binding.sizes["k"]
            is_whole = isinstance(k, int) and k * own.dtype.size_bytes % arg.alignment_bytes == 0
            require(is_whole or own.dims[not arg.transposed] != "k", "its K may need padding")


class _Call:
    """What the C++ of one call needs, from tensors whose sizes may be symbols."""

    def __init__(self, spec: str, routes: Sequence[tuple[float, Any]], *tensors: Any) -> None:
        inputs, caches, positions = ([*map(compat.ir_node_to_tensor, each)] for each in tensors)
        task, self.programs = call_spec.task_of(spec), [program for _, program in routes]
        require(all(self.programs), "a range of M runs the baseline")
        require(not task.problem.format.packs_b, "its sparse weight is unpacked in Python")
        self.results = task.empty_results(inputs)
        self._outs = task.outputs_in(self.results) if task.packed else self.results
        self._counts = (len(inputs), len(self.results))
        self._packed = task.packed

        problem, shares = self.programs[0].problem, task.siblings.shares
        pairs = zip(shares(inputs), shares(self._outs), strict=True)
        self._bindings = [bind_shapes(problem, *pair) for pair in pairs]
        self._slots = call_slots(problem, task.siblings.count)
        for program in self.programs:
            _require_embeddable(program, self._bindings[0], bool(caches))

        dims, own = (
            call_spec.appends_of(spec) if caches else [],
            zip(caches, positions, strict=True),
        )
        self._appends = [Append.along(dim, *next(own)) if dim else None for dim in dims]
        is_even = all(x.has_strides_for(problem.graph.head) for x in self._appends if x)
        require(is_even, "its KV cache has odd strides")

        self.name = f"call_{digest(spec)[:16]}"
        self.function = host_launcher.function(self.name, routes, [*self._bindings[0].sizes])

    def _places(self) -> Iterator[tuple[int, Any]]:
        """For each slot, which of the inputs and results holds it, and at what offset."""
        inputs, results = self._counts
        yield from ((position, 0) for position in range(inputs))
        others = iter(range(inputs, inputs + results))
        for i, out in enumerate(self._outs):
            yield inputs + results - 1 if i in self._packed else next(others), out.storage_offset()

    def statement(self, wrapper: Any, handles: Sequence[str]) -> str:
        """`handles` are those of the inputs, the results, the caches and the positions."""

        def listed(sizes: Any, ty: str = "int64_t") -> str:
            return ", ".join(f"{ty}({wrapper.codegen_sizevar(_number(x))})" for x in sizes)

        addresses = [f"{_NAMESPACE}::address({each})" for each in handles]
        views = []
        for (member, argument), (position, offset) in zip(self._slots, self._places(), strict=True):
            assert argument.dtype
            view, size = self._bindings[member].views[argument.field], argument.dtype.size_bytes
            data = f"{addresses[position]} + {listed([offset * size])}"
            views.append(
                f"{{{data}, {size}, {{{listed(view.shape)}}}, {{{listed(view.strides)}}}}}"
            )

        rest, appends = addresses[sum(self._counts) :], []
        pointers = zip(rest, rest[len(rest) // 2 :], strict=False)
        for each in self._appends:
            fields = ""
            if each:
                numbers = each.numbers(self._bindings[0].sizes["m"])
                fields = "{}, {}, ".format(*next(pointers))
                fields += f"{{{listed(numbers[:3])}}}, {listed(numbers[3:], 'int32_t')}"
            appends.append(f"{_NAMESPACE}::Append{{{fields}}}")

        sizes = listed(size for each in self._bindings for size in each.sizes.values())
        lists = ", ".join(f"{{{each}}}" for each in (", ".join(views), sizes, ", ".join(appends)))
        return f"{_NAMESPACE}::{self.name}({{stream, device_type_, device_idx_, {lists}}});"


class _Launch(ExternKernel):  # type: ignore[misc]
    """It writes to buffers that Inductor allocates."""

    def __init__(self, call: _Call, tensors: Sequence[Any], written: Sequence[Any]) -> None:
        layout = compat.NoneLayout(device=tensors[0].get_device())
        super().__init__(None, layout, self.unwrap_storage(tensors))
        self._call = call
        self.name = V.graph.register_buffer(self)
        self.mutation_outputs = [compat.MutationOutput(layout, each, self) for each in written]
        V.graph.register_operation(self)

    def should_allocate(self) -> bool:
        return False

    def codegen(self, wrapper: Any) -> None:
        call, known = self._call, vars(wrapper).setdefault("cutlass_templates_definitions", set())
        jobs = {each.job.key: each.job for each in call.programs}
        for name in (x for x in ("header", *jobs, call.name) if x not in known):
            text = host_launcher.image(jobs[name]) if name in jobs else call.function
            wrapper.header.splice(host_launcher.HEADER.read_text() if name == "header" else text)
            known.add(name)
        wrapper.writeline(call.statement(wrapper, [x.codegen_reference() for x in self.inputs]))


def _stored(value: Any) -> Any:
    stored = ExternKernel.realize_input(value)
    compat.as_storage_and_layout(stored, freeze=True)
    return stored


def lower(
    spec: str,
    routes: Sequence[tuple[float, Program | None]],
    inputs: Sequence[Any],
    caches: Sequence[Any] = (),
    positions: Sequence[Any] = (),
) -> list[Any]:
    """The call's results. Raises CantImplementError if only Python can make it."""
    require(not V.graph.is_const_graph, "it is folded into a constant when the package loads")
    is_run_first = "cuda" in V.graph.device_types and not config.triton.autotune_at_compile_time
    require(not is_run_first, "triton.autotune_at_compile_time is off")
    inputs, caches, positions = ([*map(_stored, each)] for each in (inputs, caches, positions))
    with V.graph.fake_mode, V.graph.sizevars.shape_env.suppress_guards():
        call = _Call(spec, routes, inputs, caches, positions)
    empty = compat.lowerings[torch.ops.aten.empty_strided.default]
    results = [
        empty([*map(_number, x.shape)], [*map(_number, x.stride())], dtype=x.dtype, device=x.device)
        for x in call.results
    ]
    outs = [*map(_stored, results)]
    _Launch(call, [*inputs, *outs, *caches, *positions], [*outs, *caches])
    return results
