"""`CUTLASSBenchmarkRequest`: all it takes to build, run and time one kernel, in any process."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from cutlass_templates.bench import inputs as bench_inputs
from cutlass_templates.bench.timer import Timing, measure
from cutlass_templates.build.binaries import get_binary
from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.runtime import driver
from cutlass_templates.runtime.program import Program
from cutlass_templates.runtime.sized_program import RequireSizes, SizedProgram
from cutlass_templates.spec.launch import Launch
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.siblings import Siblings


@dataclass(frozen=True, repr=False)
class CUTLASSBenchmarkRequest:
    """Plain data with no handle on the GPU or on its template, so it can be pickled."""

    problem: GemmProblem
    _job: CompileJob
    _launch: Launch
    _runtime_values: tuple[tuple[str, Any], ...]
    _siblings: Siblings
    #: For a kernel that may be wrong at other sizes than the problem's. It is not pickled.
    _require_sizes: RequireSizes | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        """`cutlass_<sha8>`, which is also the kernel's name in a profiler."""
        return self._job.name

    @property
    def source(self) -> str:
        """The rendered source."""
        return self._job.source

    def precompile(self) -> Path | None:
        """Builds the binary unless it is cached, and returns its path. Needs no GPU."""
        return get_binary(self._job).path

    def benchmark(self, *inputs: Any) -> Timing:
        """Microseconds a call, on these inputs in the problem's order, or on random ones."""
        return self._benchmark(inputs)

    def _benchmark(
        self, inputs: Sequence[Any], outs: Sequence[torch.Tensor] | None = None
    ) -> Timing:
        if not inputs:
            device = torch.device("cuda", driver.current_index())
            inputs = bench_inputs.make_inputs(self.problem, device)
        self._program(inputs, outs)
        sets = bench_inputs.cold_sets(self.problem, inputs)
        return measure({self.name: lambda *each: self._program(each, outs)}, sets)[self.name]

    @cached_property
    def _program(self) -> Program:
        require = self._require_sizes
        kind = Program if require is None else partial(SizedProgram, require)
        values = dict(self._runtime_values)
        return kind(self.problem, self._job, self._launch, values, self._siblings)

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.compare}

    def __repr__(self) -> str:
        return f"CUTLASSBenchmarkRequest({self.name}, {self.problem})"
