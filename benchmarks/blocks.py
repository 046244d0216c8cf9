"""Times the epilogues of a transformer block beside QuACK's, which must be installed.

    python benchmarks/blocks.py [KERNEL ...]

Ours is `ct.gemm` at the default effort, and QuACK's time is that of its best config among
QUACK_TILES. The two results are compared before they are timed.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

import cutlass_templates as ct
from cutlass_templates.bench.timer import measure

HEAD, EPS, SETS = 128, 1e-6, 3
MAX_DISTANCE = 1e-2
#: tile_m, tile_n, cluster_m, cluster_n, pingpong
QUACK_TILES = [
    (192, 128, 1, 2, True),
    (128, 128, 1, 2, True),
    (128, 192, 2, 1, True),
    (256, 128, 1, 2, False),
    (128, 256, 2, 1, False),
]
ROPE = f"""
x = acc * rsqrt(sum(acc * acc, n // {HEAD}) / {HEAD} + {EPS}) * gain[n]
turned = swap(x, 1, {HEAD}) * sin[m, n % {HEAD}]
x * cos[m, n % {HEAD}] + where(n % 2 < 1, -turned, turned)
"""
Tile = tuple[int, int, int, int, bool]


class Kernel(NamedTuple):
    #: M, N and K in Qwen3-0.6B and in Llama-3-8B.
    sizes: Sequence[tuple[int, int, int]]
    #: The inputs after A and B, from M and N.
    draw: Callable[[int, int], list[torch.Tensor]]
    ours: Callable[..., torch.Tensor]
    quack: Callable[..., torch.Tensor]


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda").bfloat16()


def quack_config(tile: Tile) -> Any:
    from quack.gemm_config import GemmConfig

    names = ("tile_m", "tile_n", "cluster_m", "cluster_n", "pingpong")
    return GemmConfig(**dict(zip(names, tile, strict=True)), is_dynamic_persistent=False)


def our_rms(a: Any, b: Any, residual: Any, gain: Any) -> Any:
    epilogue = "x = acc + residual[m, n]; x * gain[n], x, sum(x * x, n)"
    return ct.gemm(a, b, epilogue, residual=residual, gain=gain)[0]


def quack_rms(tile: Tile, a: Any, b: Any, residual: Any, gain: Any) -> Any:
    from quack.gemm_interface import gemm_rms

    hidden = torch.empty_like(residual)
    return gemm_rms(a, b, residual, gain, premult_out=hidden, config=quack_config(tile))[0]


def our_norm_act(a: Any, b: Any, factor: Any) -> Any:
    """QuACK's one weight interleaves the gate's columns with the others."""
    return ct.gemm(a, (b[:, ::2], b[:, 1::2]), "silu(gate * r[m]) * (up * r[m])", r=factor)


def quack_norm_act(tile: Tile, a: Any, b: Any, factor: Any) -> Any:
    from quack.gemm_interface import gemm_norm_act

    return gemm_norm_act(a, b, factor, activation="swiglu", config=quack_config(tile))[1]


def rope_inputs(m: int, n: int) -> list[torch.Tensor]:
    """QuACK's one table interleaves the cosines with the sines."""
    angles = 6 * torch.rand(m, HEAD // 2, device="cuda")
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
    both = torch.stack([cos, sin], -1).flatten(1)
    return [randn(n), cos.repeat_interleave(2, 1), sin.repeat_interleave(2, 1), both]


def our_rope(a: Any, b: Any, gain: Any, cos: Any, sin: Any, _both: Any) -> Any:
    return ct.gemm(a, b, ROPE, gain=gain, cos=cos, sin=sin)


def quack_rope(tile: Tile, a: Any, b: Any, gain: Any, _cos: Any, _sin: Any, both: Any) -> Any:
    from quack.epilogue.library import qk_rope_epi

    names = ("tile_M", "tile_N", "cluster_M", "cluster_N", "pingpong")
    out, given = a.new_empty(1, len(a), len(gain)), {"cs": both, "qk": HEAD, "w": gain[None]}
    qk_rope_epi.gemm(a[None], b.T[None], out, epi_args=given, **dict(zip(names, tile, strict=True)))
    return out[0]


KERNELS = {
    "gemm_rms": Kernel(
        [(8192, 1024, 2048), (4096, 4096, 4096)],
        lambda m, n: [randn(m, n), randn(n)],
        our_rms,
        quack_rms,
    ),
    "gemm_norm_act": Kernel(
        [(8192, 6144, 1024), (4096, 28672, 4096)],
        lambda m, n: [randn(m).float()],
        our_norm_act,
        quack_norm_act,
    ),
    "qk_rope_epi": Kernel(
        [(8192, 3072, 1024), (4096, 5120, 4096)], rope_inputs, our_rope, quack_rope
    ),
}


def run(name: str, m: int, n: int, k: int) -> str:
    kernel = KERNELS[name]
    sets = [[randn(m, k), (randn(n, k) * k**-0.5).T, *kernel.draw(m, n)] for _ in range(SETS)]
    tiles = [x for x in QUACK_TILES if name != "qk_rope_epi" or x[1] % HEAD == 0]
    theirs = {tile: partial(kernel.quack, tile) for tile in tiles}
    found = kernel.ours(*sets[0]).float()
    for tile, rival in theirs.items():
        if not (distance := (rival(*sets[0]) - found).norm() / found.norm()) < MAX_DISTANCE:
            raise SystemExit(f"{name}: QuACK's result with {tile} is {distance} from ours")
    times = measure({"ours": kernel.ours, **theirs}, sets, rounds=15)
    ours_us, quack_us = times.pop("ours"), min(times.values())
    figures = f"{quack_us:.1f} | {ours_us:.1f} | {quack_us / ours_us:.2f}x"
    return f"| `{name}` | {m} x {n} x {k} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kernels", nargs="*", help=f"of {', '.join(KERNELS)}; the default is all")
    names = parser.parse_args().kernels or KERNELS
    if unknown := set(names) - KERNELS.keys():
        parser.error(f"there is no kernel {', '.join(sorted(unknown))}")
    print(
        torch.cuda.get_device_name(),
        "| kernel | M x N x K | QuACK µs | ours µs | speed |",
        sep="\n",
    )
    for name in names:
        for sizes in KERNELS[name].sizes:
            print(run(name, *sizes), flush=True)


if __name__ == "__main__":
    main()
