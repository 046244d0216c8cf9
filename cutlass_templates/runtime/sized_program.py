"""`SizedProgram`: a kernel that runs at new sizes only after its template has agreed."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from cutlass_templates.runtime.program import Outputs, Plan, Program

#: Takes batch, m, n and k by name. Raises OtherSizesError if the kernel may be wrong there.
RequireSizes = Callable[[Mapping[str, int]], None]


class SizedProgram(Program):
    def __init__(self, require_sizes: RequireSizes, *args: Any) -> None:
        super().__init__(*args)
        self._require_sizes = require_sizes
        self._args = args

    def plan(self, inputs: Sequence[Any], outs: Outputs) -> Plan:
        plan = super().plan(inputs, outs)
        if not self.problem.is_concrete:
            sizes = {name: plan._bindings[0].sizes[name] for name in ("batch", "m", "n", "k")}
            if all(sizes.values()):
                self._require_sizes(sizes)
        return plan

    @cached_property
    def loading_b_early(self) -> Program:
        """A user's template may have changed what its kernel reads before the wait."""
        return self

    @cached_property
    def conditional(self) -> Program:
        return self

    @cached_property
    def for_any_size(self) -> Program:
        return SizedProgram(self._require_sizes, self.problem.with_free_sizes(), *self._args[1:])
