"""The compiled knobs of the CuTe DSL kernel."""

from dataclasses import asdict, dataclass, fields
from functools import cache

from cutlass_templates.spec.config import GemmConfig


@dataclass(frozen=True, kw_only=True)
class CuteDSLGemmConfig:
    """One kernel. The fields mean what they do in `GemmConfig`, and there is no split-K."""

    tile_m: int = 128
    tile_n: int = 128
    schedule: str = "pingpong"
    cluster_m: int = 1
    cluster_n: int = 1
    swap_ab: bool = False

    def __post_init__(self) -> None:
        to_cute(self)  # which checks the values

    def __str__(self) -> str:
        return f"DSL {to_cute(self)}"


def to_cute(config: CuteDSLGemmConfig) -> GemmConfig:
    return GemmConfig(**asdict(config))


@cache
def from_cute(config: GemmConfig) -> CuteDSLGemmConfig | None:
    """None if it turns a knob that the DSL kernel lacks."""
    twin = CuteDSLGemmConfig(**{x.name: getattr(config, x.name) for x in fields(CuteDSLGemmConfig)})
    return twin if to_cute(twin) == config else None
