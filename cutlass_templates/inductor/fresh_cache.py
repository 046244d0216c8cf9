"""The template classes as the package exports them: with `fresh_cache()` clearing their cache."""

from cutlass_templates import compat
from cutlass_templates.codegen.families.collective import CollectiveGemmTemplate
from cutlass_templates.codegen.families.dsl import CuteDSLGemmTemplate
from cutlass_templates.codegen.families.hopper import CuteGemmTemplate
from cutlass_templates.codegen.template import CUTLASSTemplate

__all__ = ["CUTLASSTemplate", "CollectiveGemmTemplate", "CuteDSLGemmTemplate", "CuteGemmTemplate"]

if register := compat.clear_on_fresh_cache:  # direct use must not need it
    register(CUTLASSTemplate)
