"""The compiled knobs of the Hopper CuTe kernel."""

from dataclasses import dataclass
from typing import Literal

from cutlass_templates.errors import InvalidInputError

SCHEDULES = ("pingpong", "cooperative")
#: The order in which a product may be summed. "unsplit" is one pass along K, so that a row's bits
#: depend on nothing but that row. "repeatable" is the cost model's pick, so that no timing decides.
Order = Literal["any", "unsplit", "repeatable"]


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """One kernel. Stages, swizzle modes and register counts are derived from these.

    Args:
        tile_m, tile_n: The output tile of one CTA. With `swap_ab`, `tile_m` runs along N and
            `tile_n` along M.
        schedule: "pingpong" (two warpgroups take tiles in turn) or "cooperative" (they share one).
        cluster_m, cluster_n: 2 pairs CTAs along that side, and multicasts the operand they share.
        swap_ab: Compute the transposed product, so that a small M takes WGMMA's N, which may be 8.
        split_k: This many CTAs share a tile, each with a slice of K.
    """

    tile_m: int = 128
    tile_n: int = 128
    schedule: str = "pingpong"
    cluster_m: int = 1
    cluster_n: int = 1
    swap_ab: bool = False
    split_k: int = 1

    def __post_init__(self) -> None:
        if self.schedule not in SCHEDULES:
            raise InvalidInputError(
                f"unknown schedule {self.schedule!r}; use one of {', '.join(SCHEDULES)}"
            )
        for name in ("tile_m", "tile_n", "cluster_m", "cluster_n", "split_k"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise InvalidInputError(f"{name} must be a positive whole number, not {value!r}")
        if not isinstance(self.swap_ab, bool):
            raise InvalidInputError(f"swap_ab must be True or False, not {self.swap_ab!r}")

    def __str__(self) -> str:
        words = [f"{self.tile_m}x{self.tile_n}", self.schedule]
        if (self.cluster_m, self.cluster_n) != (1, 1):
            words.append(f"cluster {self.cluster_m}x{self.cluster_n}")
        if self.swap_ab:
            words.append("swapped")
        if self.split_k > 1:
            words.append(f"split-K {self.split_k}")
        return " ".join(words)
