"""A kernel as a function of tensors: outputs are allocated, and awkward tensors are copied."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from cutlass_templates import compat, log
from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.runtime import tensors
from cutlass_templates.runtime.append import NOTHING, Append, append_by_torch
from cutlass_templates.runtime.binding import bind
from cutlass_templates.runtime.launcher import Launcher
from cutlass_templates.runtime.packing import alignment_of, call_slots, tma_view
from cutlass_templates.runtime.reducing_launcher import ReducingLauncher
from cutlass_templates.spec.collective import AlignedArg
from cutlass_templates.spec.epilogue.ops import REDUCTIONS
from cutlass_templates.spec.launch import (
    APPEND,
    CONDITIONAL,
    EARLY_B,
    Launch,
    ReducingLaunch,
    TensorMapArg,
    round_up,
)
from cutlass_templates.spec.problem import TMA_ALIGNMENT_BYTES, GemmProblem
from cutlass_templates.spec.siblings import Siblings
from cutlass_templates.spec.signature import result_shape

MAX_PLANS = 4096
_LOADS_EARLY = replace(EARLY_B, value=1)
_MAY_SKIP = replace(CONDITIONAL, value=1)
_T = TypeVar("_T")
Outputs = Sequence[torch.Tensor] | None


def remember(plans: dict[Any, _T], key: Any, plan: _T) -> _T:
    """Stores a plan in a bounded table. Plans are cheap to make again."""
    if len(plans) >= MAX_PLANS:
        plans.clear()
    plans[key] = plan
    return plan


class Program:
    """With siblings, the inputs and the outputs are those of each member in turn."""

    def __init__(
        self,
        problem: GemmProblem,
        job: CompileJob,
        launch: Launch,
        runtime_values: Mapping[str, Any],
        siblings: Siblings,
    ) -> None:
        self.problem = siblings.any_member(problem)
        self.job = job
        self.launch = launch
        self.runtime_values = runtime_values
        self.siblings = siblings
        self._plans: dict[Any, Plan] = {}

    def __call__(self, inputs: Sequence[Any], outs: Outputs = None) -> list[torch.Tensor]:
        return self.plan(inputs, outs)(inputs, outs)

    def plan(self, inputs: Sequence[Any], outs: Outputs) -> "Plan":
        key = (tensors.signature(inputs), None if outs is None else tensors.signature(outs))
        if (plan := self._plans.get(key)) is None:
            shares = self.siblings.shares
            bindings = [
                bind(self.problem, own, None if outs is None else shares(outs)[member])
                for member, own in enumerate(shares(inputs))
            ]
            plan = remember(self._plans, key, Plan(self, bindings))
        return plan

    @cached_property
    def for_any_size(self) -> "Program":
        problem = self.problem.with_free_sizes()
        return Program(problem, self.job, self.launch, self.runtime_values, self.siblings)

    @cached_property
    def loading_b_early(self) -> "Program":
        """For a caller who knows that no kernel in flight writes B, or the gain of A's norm."""
        return self._with_argument(EARLY_B, _LOADS_EARLY)

    @cached_property
    def conditional(self) -> "Program":
        """For a second run, which may be skipped where the epilogue's scalar bool input is false.

        Its m x n outputs then keep their values, and its reduced outputs are undefined.
        """
        return self._with_argument(CONDITIONAL, _MAY_SKIP)

    @cached_property
    def for_copies(self) -> "Program":
        """What runs on the copies of awkward tensors, which the previous kernel has just made."""
        waiting = self._with_argument(_LOADS_EARLY, EARLY_B)
        return waiting._with_argument(_MAY_SKIP, CONDITIONAL).for_any_size

    def _with_argument(self, old: object, new: Any) -> "Program":
        if old not in self.launch.args:
            return self
        launch = replace(self.launch, args=tuple(new if x == old else x for x in self.launch.args))
        return Program(self.problem, self.job, launch, self.runtime_values, self.siblings)


def _allocator(
    binding: tensors.Binding, dims: tuple[str, str], dtype: torch.dtype, layout: str
) -> Callable[[], torch.Tensor]:
    """The allocator of Inductor's generated code costs the host less than `empty_strided`."""
    shape, device = result_shape(dims, binding.out_shape), binding.device
    strides = tensors.dense_strides(shape, layout)
    anywhere = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if device.type != "cuda":
        return anywhere
    index, current = device.index, compat.current_device
    on_current = compat.empty_strided_cuda
    return lambda: on_current(shape, strides, dtype) if current() == index else anywhere()


class Plan:
    """A program bound to one signature."""

    def __init__(self, program: Program, bindings: Sequence[tensors.Binding]) -> None:
        self._program = program
        self._bindings = bindings
        self._device = bindings[0].device
        self._launcher: Launcher | ReducingLauncher | None = None
        self._slots = call_slots(program.problem, len(bindings))
        maps = {
            x.source: x for x in program.launch.args if isinstance(x, TensorMapArg | AlignedArg)
        }

        #: By position, for what must be aligned: whether it is transposed, and its strides suit.
        self._mapped: dict[int, tuple[bool, bool]] = {}
        self._alignments_bytes: dict[int, int] = {}
        #: The K that the kernel is given. Any more than the call's is filled with zeros.
        self._depth = bindings[0].sizes["k"] or TMA_ALIGNMENT_BYTES
        self._spans_bytes: list[tuple[int, int]] = []
        self._allocators: list[Callable[[], torch.Tensor]] = []
        for position, (member, each) in enumerate(self._slots):
            if each.dtype is None:
                continue
            binding, size = bindings[member], each.dtype.size_bytes
            self._spans_bytes.append((position, binding.views[each.field].span * size))
            if is_stored := each.role == "output":
                dtype = tensors.torch_dtype(each.dtype)
                layout = program.problem.out_layout
                self._allocators.append(_allocator(binding, each.dims, dtype, layout))
            if arg := maps.get(each.field):
                view = tma_view(arg, binding)
                alignment, needs_whole_rows = alignment_of(arg, is_stored)
                suits = view.tma_strides_bytes(size, alignment)
                if needs_whole_rows and not view.has_whole_rows(size, alignment):
                    suits = None
                    if each.role == "operand":
                        self._depth = round_up(self._depth, TMA_ALIGNMENT_BYTES)
                self._alignments_bytes[position] = alignment
                self._mapped[position] = (arg.transposed, bool(suits))
        is_empty = not all(bindings[0].sizes.values())
        self._is_direct = not is_empty and all(x[1] for x in self._mapped.values())
        #: The head that the kernel can append, or else 0.
        self._appended_head = program.problem.graph.head * (APPEND in program.launch.args)

    def __call__(
        self, inputs: Sequence[Any], outs: Outputs = None, *, are_fresh: bool = False
    ) -> list[torch.Tensor]:
        """`are_fresh` promises that `outs` were allocated for this call, and share no value."""
        direct = self._is_direct
        results = [allocate() for allocate in self._allocators] if outs is None else list(outs)
        values = (*inputs, *results)
        if outs is not None and not are_fresh:
            direct = direct and not self._overwrites(values, len(inputs))
            torch.autograd.graph.increment_version(results)
        if direct and self._are_aligned(values):
            (self._launcher or self._launch)(values)
        elif all(self._bindings[0].out_shape):
            with torch.no_grad():
                self._through_copies(values, len(inputs))
        else:
            for index, name, _ in self._program.problem.graph.reductions:
                results[index].detach().fill_(REDUCTIONS[name].identity)
        return results

    def appending(
        self, inputs: Sequence[Any], appends: Sequence[Append | None]
    ) -> list[torch.Tensor]:
        """A call whose members have one output each, which may also go to a cache."""
        head = self._appended_head
        results = [allocate() for allocate in self._allocators]
        values = (*inputs, *results)
        can_append = head and all(each.suits_kernels(head) for each in appends if each)
        if can_append and self._is_direct and self._are_aligned(values):
            pairs = zip(appends, results, strict=True)
            self._launch(values, [x.packed(len(result)) if x else NOTHING for x, result in pairs])
        else:
            append_by_torch(appends, self(inputs, results, are_fresh=True))
        return results

    def _are_aligned(self, values: Sequence[Any]) -> bool:
        for position, alignment in self._alignments_bytes.items():
            if values[position].data_ptr() % alignment:
                return False
        return True

    def _launch(self, values: Sequence[Any], *appends: Sequence[bytes]) -> None:
        if (launcher := self._launcher) is None:
            p = self._program
            launcher = (ReducingLauncher if isinstance(p.launch, ReducingLaunch) else Launcher)(
                p.problem, p.job, p.launch, p.runtime_values, self._bindings, values
            )
            if not launcher.is_untried:
                self._launcher = launcher
        launcher(values, *appends)

    def _overwrites(self, values: Sequence[Any], first_output: int) -> bool:
        """Whether an output may share memory with another argument."""
        seen: list[tuple[int, int]] = []
        for position, size in self._spans_bytes:
            start = values[position].data_ptr()
            if position >= first_output and any(a < start + size and start < b for a, b in seen):
                return True
            seen.append((start, start + size))
        return False

    def _through_copies(self, values: Sequence[Any], first_output: int) -> None:
        """The slow path, for unaligned tensors, aliased outputs, and a K that must be padded."""
        staged = list(values)
        if (k := self._bindings[0].sizes["k"]) != self._depth:
            for position, (_, each) in enumerate(self._slots):
                if each.role == "operand":
                    padding = (0, 0) * (each.dims[0] == "k") + (0, self._depth - k)
                    staged[position] = torch.nn.functional.pad(values[position], padding)
                elif each.role == "scale" and not k:
                    shape = [size or 1 for size in values[position].shape]
                    staged[position] = values[position].new_zeros(shape)

        for position, (_, each) in enumerate(self._slots):
            if each.role == "addend" and not all(shape := values[position].shape):
                staged[position] = values[position].new_zeros([size or 1 for size in shape])

        aliased = self._overwrites(values, first_output)
        for position, tensor in enumerate(staged):
            transposed, suits = self._mapped.get(position, (False, True))
            if position in self._mapped:
                aligned = tensor.data_ptr() % self._alignments_bytes[position] == 0
                suits = suits and aligned and tensor is values[position]
            if not suits or (aliased and position >= first_output):
                log.logger().debug("%s: copying argument %d", self._program.job.name, position)
                copy = tensors.empty_aligned(tensor.shape, tensor.dtype, self._device, transposed)
                copy = copy[0] if tensor.dim() == 1 else copy
                # Rows past a grouped problem's last offset keep what they hold.
                is_read = position < first_output or self._program.problem.format.has_row_groups
                staged[position] = copy.copy_(tensor) if is_read else copy

        inputs, outs = staged[:first_output], staged[first_output:]
        self._program.for_copies.plan(inputs, outs)._launch(staged)
        for result, copy in zip(values[first_output:], outs, strict=True):
            if copy is not result:
                result.copy_(copy)
