"""Our own kernel families."""

from cutlass_templates.build.dsl import find_dsl
from cutlass_templates.build.toolchain import find_toolchain
from cutlass_templates.codegen.families import collective, dsl, gemv, hopper, quantized
from cutlass_templates.codegen.families.family import Family
from cutlass_templates.space import collective as collective_space
from cutlass_templates.space import gemv as gemv_space
from cutlass_templates.space import quantized as quantized_space
from cutlass_templates.space import sm90
from cutlass_templates.spec.collective import CollectiveConfig
from cutlass_templates.spec.config import GemmConfig
from cutlass_templates.spec.device import CAPABILITIES
from cutlass_templates.spec.dsl_config import CuteDSLGemmConfig
from cutlass_templates.spec.features import Feature
from cutlass_templates.spec.gemv_config import GemvConfig
from cutlass_templates.spec.quantized_config import QuantizedConfig

HOPPER = Family(
    name="cute",
    template=hopper.cute_template,
    config_type=GemmConfig,
    find_compiler=find_toolchain,
    capabilities=(90,),
    dtypes=tuple(sm90.OPERAND_DTYPES),
    features=hopper.CuteGemmTemplate._features,
    check_types=sm90.check_types,
)
_COLLECTIVE = Family(
    name="collective",
    template=collective.collective_template,
    config_type=CollectiveConfig,
    find_compiler=find_toolchain,
    capabilities=CAPABILITIES,
    dtypes=tuple(collective_space.OPERAND_DTYPES),
    features=collective.CollectiveGemmTemplate._features,
    check_types=collective_space.check_types,
    quotas=collective.quotas,
)
_DSL = Family(
    name="dsl",
    template=dsl.dsl_template,
    config_type=CuteDSLGemmConfig,
    find_compiler=find_dsl,
    capabilities=(90,),
    quotas=dsl.quotas,
)
_GEMV = Family(
    name="gemv",
    template=gemv.GemvTemplate,
    config_type=GemvConfig,
    find_compiler=find_toolchain,
    capabilities=(90,),
    dtypes=gemv_space.DTYPES,
    features=gemv.GemvTemplate._features,
    check_types=gemv_space.check_types,
    quotas=gemv.quotas,
    goes_first=True,
)
QUANTIZED = Family(
    name="quantized",
    template=quantized.QuantizedTemplate,
    config_type=QuantizedConfig,
    find_compiler=find_toolchain,
    capabilities=(90,),
    dtypes=quantized_space.DTYPES,
    features=quantized.QuantizedTemplate._features,
    speciality=Feature.QUANTIZED,
    check_types=quantized_space.check_types,
)
#: Ours, in order of preference. The first that supports a problem names its folder of winners.
FAMILIES = {family.name: family for family in (HOPPER, _COLLECTIVE, _DSL, _GEMV, QUANTIZED)}
