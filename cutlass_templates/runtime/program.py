"""A kernel as a function of tensors: outputs are allocated, and awkward tensors are copied."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch

from cutlass_templates import log
from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.runtime import tensors
from cutlass_templates.runtime.launch import Launcher, tma_view
from cutlass_templates.spec.launch import Launch, TensorMapArg
from cutlass_templates.spec.problem import TMA_ALIGNMENT_BYTES, GemmProblem

MAX_PLANS = 4096
_T = TypeVar("_T")
Outputs = Sequence[torch.Tensor] | None


def remember(plans: dict[Any, _T], key: Any, plan: _T) -> _T:
    """Stores a plan in a bounded table. Plans are cheap to make again."""
    if len(plans) >= MAX_PLANS:
        plans.clear()
    plans[key] = plan
    return plan


class Program:
    def __init__(
        self,
        problem: GemmProblem,
        job: CompileJob,
        launch: Launch,
        runtime_values: Mapping[str, Any],
    ) -> None:
        self.problem = problem
        self.job = job
        self.launch = launch
        self.runtime_values = runtime_values
        self._plans: dict[Any, Plan] = {}
        self._any_size: Program | None = None

    def __call__(self, inputs: Sequence[Any], outs: Outputs = None) -> list[torch.Tensor]:
        return self.plan(inputs, outs)(inputs, outs)

    def plan(self, inputs: Sequence[Any], outs: Outputs) -> "Plan":
        key = (tensors.signature(inputs), None if outs is None else tensors.signature(outs))
        if (plan := self._plans.get(key)) is None:
            plan = remember(self._plans, key, Plan(self, tensors.bind(self.problem, inputs, outs)))
        return plan

    def for_any_size(self) -> "Program":
        if self._any_size is None:
            problem = self.problem.with_free_sizes()
            self._any_size = Program(problem, self.job, self.launch, self.runtime_values)
        return self._any_size


class Plan:
    """A program bound to one signature."""

    def __init__(self, program: Program, binding: tensors.Binding) -> None:
        self._program = program
        self._binding = binding
        self._launcher: Launcher | None = None
        problem = program.problem
        self._out_dtypes = [tensors.torch_dtype(x.dtype) for x in problem.outputs if x.dtype]
        arguments = (*problem.inputs, *problem.outputs)
        maps = {x.source: x for x in program.launch.args if isinstance(x, TensorMapArg)}

        #: By position: whether the tensor map is transposed, and whether the strides suit it.
        self._mapped: dict[int, tuple[bool, bool]] = {}
        self._spans_bytes: list[tuple[int, int]] = []
        for position, each in enumerate(arguments):
            if each.dtype is None:
                continue
            size = each.dtype.size_bytes
            self._spans_bytes.append((position, binding.views[each.field].span * size))
            if arg := maps.get(each.field):
                view = tma_view(arg, binding)
                stored = each.role == "output"
                suits = view.tma_can_store(size) if stored else view.tma_strides_bytes(size)
                self._mapped[position] = (arg.transposed, bool(suits))
        self._is_direct = all(binding.sizes.values()) and all(x[1] for x in self._mapped.values())

    def __call__(self, inputs: Sequence[Any], outs: Outputs = None) -> list[torch.Tensor]:
        direct = self._is_direct
        if outs is None:
            shape, device = self._binding.out_shape, self._binding.device
            results = [torch.empty(shape, dtype=dtype, device=device) for dtype in self._out_dtypes]
            values = (*inputs, *results)
        else:
            results = list(outs)
            values = (*inputs, *results)
            direct = direct and not self._overwrites(values, len(inputs))
            torch.autograd.graph.increment_version(results)
        for position in self._mapped:
            if values[position].data_ptr() % TMA_ALIGNMENT_BYTES:
                direct = False
        if direct:
            self._launch(values)
        elif results[0].numel():
            with torch.no_grad():
                self._through_copies(values, len(inputs))
        return results

    def _launch(self, values: Sequence[Any]) -> None:
        if self._launcher is None:
            p = self._program
            self._launcher = Launcher(
                p.problem, p.job, p.launch, p.runtime_values, self._binding, values
            )
        self._launcher(values)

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
        """The slow path, for tensors that TMA cannot address, aliased outputs, and K = 0."""
        device = self._binding.device
        staged = list(values)
        if self._binding.sizes["k"] == 0:
            depth = TMA_ALIGNMENT_BYTES
            staged[0] = values[0].new_zeros(*values[0].shape[:-1], depth)
            for i in range(1, 1 + len(self._program.problem.graph.products)):
                staged[i] = values[i].new_zeros(*values[i].shape[:-2], depth, values[i].shape[-1])

        aliased = self._overwrites(values, first_output)
        for position, tensor in enumerate(staged):
            transposed, suits = self._mapped.get(position, (False, True))
            if position in self._mapped:
                aligned = tensor.data_ptr() % TMA_ALIGNMENT_BYTES == 0
                suits = suits and aligned and tensor is values[position]
            if not suits or (aliased and position >= first_output):
                log.logger().debug("%s: copying argument %d", self._program.job.name, position)
                copy = tensors.empty_aligned(tensor.shape, tensor.dtype, device, transposed)
                staged[position] = copy if position >= first_output else copy.copy_(tensor)

        inputs, outs = staged[:first_output], staged[first_output:]
        self._program.for_any_size().plan(inputs, outs)._launch(staged)
        for result, copy in zip(values[first_output:], outs, strict=True):
            if copy is not result:
                result.copy_(copy)
