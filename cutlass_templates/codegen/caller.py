"""`CUTLASSTemplateCaller`: one generated kernel, ready to build, call and time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cutlass_templates.bench.request import CUTLASSBenchmarkRequest
from cutlass_templates.bench.timer import Timing
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime import driver, tensors


def as_outputs(out: Any) -> Sequence[torch.Tensor] | None:
    return out if out is None or isinstance(out, list | tuple) else (out,)


@dataclass(frozen=True, eq=False, repr=False)
class CUTLASSTemplateCaller:
    """One kernel, as `generate()` or `autotune` gives it: ready to build, call and time."""

    request: CUTLASSBenchmarkRequest
    config: Any
    #: The run-time knobs that it launches with, by name.
    runtime_args: Mapping[str, Any]
    _input_reorder: tuple[int, ...] | None = None

    @property
    def name(self) -> str:
        """`cutlass_<sha8>`, which is also the kernel's name in a profiler."""
        return self.request.name

    @property
    def source(self) -> str:
        """The rendered source."""
        return self.request.source

    def precompile(self) -> Path | None:
        """Builds the binary unless it is cached, and returns its path. Needs no GPU."""
        return self.request.precompile()

    def __call__(self, *args: Any, out: Any = None, stream: Any = None, **named: Any) -> Any:
        """Runs the kernel on a, b and the epilogue's inputs, which may be given by name.

        Returns the output, or a tuple when the epilogue has several.
        """
        inputs = self._inputs(args, named)
        if stream is None:
            results = self.request._program(inputs, as_outputs(out))
        else:
            with driver.on_stream(stream, tensors.require_tensor("a", inputs[0]).device):
                results = self.request._program(inputs, as_outputs(out))
        return results[0] if len(results) == 1 else tuple(results)

    def benchmark(self, *args: Any, out: Any = None, **named: Any) -> Timing:
        """Microseconds a call, on these arguments or, given none, on random ones."""
        inputs = self._inputs(args, named) if args or named else ()
        return self.request._benchmark(inputs, as_outputs(out))

    def _inputs(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """The values in the problem's order."""
        wanted = self.request.problem.inputs
        values = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else (arg,))]
        order = self._input_reorder or range(len(wanted))
        if len(values) > len(wanted):
            names = ", ".join(wanted[i].name for i in order)
            raise InvalidInputError(f"expected {len(wanted)} values ({names}), not {len(values)}")
        given = {wanted[i].name: value for i, value in zip(order, values, strict=False)}
        for name in named:
            if name in given or all(name != each.name for each in wanted):
                raise InvalidInputError(f"`{name}` is given twice, or is no input of this kernel")
        given.update(named)
        if missing := [each.name for each in wanted if each.name not in given]:
            raise InvalidInputError(f"no value is given for `{missing[0]}`")
        return [given[each.name] for each in wanted]

    def __repr__(self) -> str:
        return f"CUTLASSTemplateCaller({self.name}, {self.config})"
