"""Timing, tuning and testing for kernels of your own: the DSL's, Triton's or torch's."""

from cutlass_templates.errors import CantImplementError
from cutlass_templates.interop.conversion import convert
from cutlass_templates.testing.arguments import JitArguments
from cutlass_templates.testing.checks import assert_, sample_pytest
from cutlass_templates.testing.jit import autotune_jit
from cutlass_templates.testing.timing import benchmark, get_workspace_count
from cutlass_templates.testing.tuning import tune

__all__ = [
    "CantImplementError",
    "JitArguments",
    "assert_",
    "autotune_jit",
    "benchmark",
    "convert",
    "get_workspace_count",
    "sample_pytest",
    "tune",
]
