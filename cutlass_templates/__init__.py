"""Tuned CuTe GEMM kernels for PyTorch.

Names load on first use, so importing the package imports neither torch, CUDA nor the DSL.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from cutlass_templates import interop as interop
    from cutlass_templates import testing as testing
    from cutlass_templates.bench.request import CUTLASSBenchmarkRequest
    from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
    from cutlass_templates.codegen.families.collective import CollectiveGemmTemplate
    from cutlass_templates.codegen.families.dsl import CuteDSLGemmTemplate
    from cutlass_templates.codegen.families.hopper import CuteGemmTemplate
    from cutlass_templates.codegen.families.registered import register_template
    from cutlass_templates.codegen.template import CUTLASSTemplate
    from cutlass_templates.comparison.compare_model import compare
    from cutlass_templates.direct.call import gemm
    from cutlass_templates.direct.variants import fp8_gemm, grouped_gemm
    from cutlass_templates.errors import (
        BuildError,
        CantImplementError,
        CutlassTemplatesError,
        DeviceError,
        InvalidInputError,
    )
    from cutlass_templates.inductor.backend import inductor_options
    from cutlass_templates.inductor.loss.call import linear_cross_entropy
    from cutlass_templates.inductor.lowering.dispatch import register_ops
    from cutlass_templates.inductor.report import report
    from cutlass_templates.runtime.hardware import HardwareInfo
    from cutlass_templates.runtime.quantized_weight import QuantizedWeight
    from cutlass_templates.runtime.sparse import SparseWeight
    from cutlass_templates.spec.collective import CollectiveConfig
    from cutlass_templates.spec.config import GemmConfig
    from cutlass_templates.spec.dsl_config import CuteDSLGemmConfig
    from cutlass_templates.spec.launch import ArgInfo, Launch, SizeArg, TensorArg, TensorMapArg
    from cutlass_templates.spec.problem import GemmProblem
    from cutlass_templates.tune.api import autotune
    from cutlass_templates.workload.recorder import record

__all__ = [
    "ArgInfo",
    "BuildError",
    "CUTLASSBenchmarkRequest",
    "CUTLASSTemplate",
    "CUTLASSTemplateCaller",
    "CantImplementError",
    "CollectiveConfig",
    "CollectiveGemmTemplate",
    "CuteDSLGemmConfig",
    "CuteDSLGemmTemplate",
    "CuteGemmTemplate",
    "CutlassTemplatesError",
    "DeviceError",
    "GemmConfig",
    "GemmProblem",
    "HardwareInfo",
    "InvalidInputError",
    "Launch",
    "QuantizedWeight",
    "SizeArg",
    "SparseWeight",
    "TensorArg",
    "TensorMapArg",
    "autotune",
    "compare",
    "fp8_gemm",
    "gemm",
    "grouped_gemm",
    "inductor_options",
    "linear_cross_entropy",
    "record",
    "register_ops",
    "register_template",
    "report",
]

_HOMES = {
    "bench.request": ["CUTLASSBenchmarkRequest"],
    "codegen.caller": ["CUTLASSTemplateCaller"],
    "codegen.families.registered": ["register_template"],
    "comparison.compare_model": ["compare"],
    "direct.call": ["gemm"],
    "direct.variants": ["fp8_gemm", "grouped_gemm"],
    "errors": [name for name in __all__ if name.endswith("Error")],
    "inductor.backend": ["inductor_options"],
    "inductor.loss.call": ["linear_cross_entropy"],
    "inductor.report": ["report"],
    "inductor.lowering.dispatch": ["register_ops"],
    "inductor.fresh_cache": [
        "CUTLASSTemplate",
        "CollectiveGemmTemplate",
        "CuteDSLGemmTemplate",
        "CuteGemmTemplate",
    ],
    "runtime.hardware": ["HardwareInfo"],
    "runtime.quantized_weight": ["QuantizedWeight"],
    "runtime.sparse": ["SparseWeight"],
    "spec.collective": ["CollectiveConfig"],
    "spec.config": ["GemmConfig"],
    "spec.dsl_config": ["CuteDSLGemmConfig"],
    "spec.launch": ["ArgInfo", "Launch", "SizeArg", "TensorArg", "TensorMapArg"],
    "spec.problem": ["GemmProblem"],
    "tune.api": ["autotune"],
    "workload.recorder": ["record"],
}


def __getattr__(name: str) -> Any:
    if name in ("interop", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
