"""The compiled knobs of the collective family, and the one kind of argument that is its own."""

from dataclasses import dataclass, fields

from cutlass_templates.errors import InvalidInputError
from cutlass_templates.spec.launch import TensorArg

KERNELS = ("multistage", "pingpong", "cooperative", "tcgen05", "dmma")


@dataclass(frozen=True, kw_only=True)
class CollectiveConfig:
    """One kernel. Warp tiles and the stages of a builder's kernel are derived from these.

    Args:
        kernel: "multistage" runs on every GPU. CUTLASS's builders give "pingpong" and
            "cooperative" for Hopper, and "tcgen05" for SM100. "dmma" is for fp64 on Hopper.
        tile_m, tile_n, tile_k: One step of one tile. With a sparse B, `tile_m` runs along N and
            `tile_n` along M.
        cluster_m, cluster_n: For a builder's kernel, 2 pairs CTAs along that side.
        stages: Of a multistage or a dmma kernel.
        warps: Of a multistage kernel.
        alignment_bytes: What the rows of A and B start on. Below 16 it needs a multistage kernel.
    """

    kernel: str = "multistage"
    tile_m: int = 128
    tile_n: int = 128
    tile_k: int = 32
    cluster_m: int = 1
    cluster_n: int = 1
    stages: int = 3
    warps: int = 4
    alignment_bytes: int = 16

    def __post_init__(self) -> None:
        if self.kernel not in KERNELS:
            raise InvalidInputError(
                f"unknown kernel {self.kernel!r}; use one of {', '.join(KERNELS)}"
            )
        for name in (each.name for each in fields(self)[1:]):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise InvalidInputError(f"{name} must be a positive whole number, not {value!r}")

    @property
    def is_multistage(self) -> bool:
        return self.kernel == "multistage"

    @property
    def is_dmma(self) -> bool:
        return self.kernel == "dmma"

    def __str__(self) -> str:
        tile = f"{self.tile_m}x{self.tile_n}x{self.tile_k}"
        if self.is_dmma:
            return f"DMMA {tile} {self.stages} stages"
        words = [f"CUTLASS {self.kernel} {tile}"]
        if self.is_multistage:
            words.append(f"{self.warps} warps {self.stages} stages")
        if (self.cluster_m, self.cluster_n) != (1, 1):
            words.append(f"cluster {self.cluster_m}x{self.cluster_n}")
        if self.alignment_bytes < 16:
            words.append(f"{self.alignment_bytes}-byte loads")
        return " ".join(words)


@dataclass(frozen=True)
class AlignedArg(TensorArg):
    """A `ct::Tensor` whose rows are contiguous, and start on so many bytes."""

    alignment_bytes: int = 16
    #: Whether they must end there too. Those of an operand are then rows of K values.
    has_whole_rows: bool = False
