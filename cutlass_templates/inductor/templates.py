"""The template classes as the package exports them: with `fresh_cache()` clearing their cache."""

from torch._inductor import utils

from cutlass_templates.codegen.collective_gemm import CollectiveGemmTemplate
from cutlass_templates.codegen.cute_gemm import CuteGemmTemplate
from cutlass_templates.codegen.dsl_gemm import CuteDSLGemmTemplate
from cutlass_templates.codegen.template import CUTLASSTemplate

__all__ = ["CUTLASSTemplate", "CollectiveGemmTemplate", "CuteDSLGemmTemplate", "CuteGemmTemplate"]

if register := getattr(utils, "clear_on_fresh_cache", None):  # direct use must not need it
    register(CUTLASSTemplate)
