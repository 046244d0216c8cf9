"""The configs of the Hopper kernel that the tuner may try."""

import itertools
from collections.abc import Iterator
from functools import partial

from cutlass_templates.spec.config import GemmConfig

_SPLITS = (2, 3, 4, 6, 8)


def _search_space() -> Iterator[GemmConfig]:
    widths = {
        ("pingpong", 64): (64, 128, 192, 256),
        ("pingpong", 128): range(64, 209, 16),
        ("pingpong", 192): (64, 96, 128),
        ("cooperative", 64): range(16, 129, 16),
        ("cooperative", 128): range(32, 257, 16),
        ("cooperative", 192): (128, 160, 192),
        ("cooperative", 256): (96, 128, 160, 192, 208),
    }
    for (schedule, tile_m), choices in widths.items():
        for tile_n, (down, across) in itertools.product(choices, ((1, 1), (2, 1), (1, 2))):
            yield GemmConfig(
                tile_m=tile_m, tile_n=tile_n, schedule=schedule, cluster_m=down, cluster_n=across
            )
    cooperative = partial(GemmConfig, schedule="cooperative")
    split_tiles = ((64, 64), (64, 128), (128, 64), (128, 128), (128, 192), (128, 256), (192, 192))
    for (tile_m, tile_n), split_k in itertools.product(split_tiles, _SPLITS):
        yield cooperative(tile_m=tile_m, tile_n=tile_n, split_k=split_k)
    for (tile_m, tile_n), split_k in itertools.product(split_tiles[3:6], (2, 3, 4, 5, 7, 10)):
        yield cooperative(tile_m=tile_m, tile_n=tile_n, split_k=split_k, cluster_m=2)
    for split_k in (2, 3, 4, 6, 8):
        yield cooperative(tile_m=128, tile_n=128, split_k=split_k, cluster_n=2)
    for (tile_m, tile_n), split_k in itertools.product(split_tiles[1:4], (11, 16)):
        yield cooperative(tile_m=tile_m, tile_n=tile_n, split_k=split_k)
    for tile_n, split_k in itertools.product((8, 16, 32, 64), (1, *_SPLITS)):
        yield cooperative(tile_m=64, tile_n=tile_n, swap_ab=True, split_k=split_k)


SEARCH_SPACE = tuple(_search_space())
