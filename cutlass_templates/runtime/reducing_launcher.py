"""Launches a GEMM that has reductions, and then the small kernel that finishes them."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.runtime.isolation import trials
from cutlass_templates.runtime.launcher import Launcher
from cutlass_templates.runtime.tensors import Binding, View
from cutlass_templates.spec.launch import Launch, PartialsArg, ReducingLaunch, ceil_div
from cutlass_templates.spec.problem import GemmProblem


def _partials_views(problem: GemmProblem, launch: Launch, binding: Binding) -> dict[str, View]:
    spans = {arg.name: arg.span for arg in launch.args if isinstance(arg, PartialsArg)}
    views = {}
    for each in problem.partials:
        parts = ceil_div(binding.sizes[each.reduced_axis], spans[each.field])
        size = max(each.extents(binding.sizes))
        views[each.field] = View((binding.sizes["batch"], parts, size), (parts * size, size, 1))
    return views


class ReducingLauncher:
    """It is made and called as a `Launcher` is.

    Each call takes its partials from torch's allocator, and holds them until both kernels are
    queued. So no other call, stream or CUDA graph can share them.
    """

    def __init__(
        self,
        problem: GemmProblem,
        job: CompileJob,
        launch: Launch,
        runtime_values: Mapping[str, Any],
        bindings: Sequence[Binding],
        values: Sequence[Any],
    ) -> None:
        (binding,) = bindings
        views = _partials_views(problem, launch, binding)
        self._allocators = [
            partial(torch.empty, view.shape, dtype=torch.float32, device=binding.device)
            for view in views.values()
        ]
        bindings = [replace(binding, views=binding.views | views)]
        values = self._with_partials(values)
        assert isinstance(launch, ReducingLaunch)
        # The first function to pass its isolated run would otherwise vouch for the second.
        with trials.insisting() if trials.is_due(job) else contextlib.nullcontext():
            self._gemm = Launcher(problem, job, launch, runtime_values, bindings, values)
            self._finish = Launcher(problem, job, launch.finish, {}, bindings, values)
        self.is_untried = self._gemm.is_untried

    def _with_partials(self, values: Sequence[Any]) -> Sequence[Any]:
        return (*values, *[allocate() for allocate in self._allocators])

    def __call__(self, values: Sequence[Any]) -> None:
        values = self._with_partials(values)
        self._gemm(values)
        self._finish(values)
