"""The compiled knobs of the kernel for quantised weights."""

from dataclasses import asdict, dataclass

from cutlass_templates.errors import InvalidInputError


@dataclass(frozen=True, kw_only=True)
class QuantizedConfig:
    """Stages and registers are derived from these."""

    #: The rows of A and the columns of B in one CTA's tile, and the depth of a stage of B.
    tile_m: int
    tile_n: int
    tile_k: int = 128
    #: They share the tile's columns, and under sliced-K its stages.
    warpgroups: int = 2
    #: So many CTAs share a tile, each with a part of K.
    split_k: int = 1
    #: So many share an SM's registers and shared memory.
    ctas_per_sm: int = 1
    #: So many warpgroups share a column, and take the stages in turn.
    sliced_k: int = 1

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if type(value) is not int or value < 1:
                raise InvalidInputError(f"{name} must be a positive whole number, not {value!r}")

    def __str__(self) -> str:
        tile = f"{self.tile_m}x{self.tile_n}x{self.tile_k}"
        split = f" split-K {self.split_k}" * (self.split_k > 1)
        split += f" sliced-K {self.sliced_k}" * (self.sliced_k > 1)
        return f"quantised {tile} {self.warpgroups} warpgroups {self.ctas_per_sm}/SM{split}"
