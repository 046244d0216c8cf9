"""What it costs to try no other order of tiles where the operands fit L2, on random shapes.

    python benchmarks/tile_orders.py [--seed N] [--cases N]

Each figure is the tuner's pick over the fastest of its finalists in any order.
"""

import argparse
import random
import statistics
from collections.abc import Iterator

import torch

import cutlass_templates as ct
from cutlass_templates.codegen.families.hopper import TILE_ORDERS
from cutlass_templates.tune.gpu_benchmarker import GpuBenchmarker
from cutlass_templates.tune.ranking import FINAL_ROUNDS, FINALISTS

EPILOGUES = ("acc", "gelu(acc + bias[n])", "acc + residual[m,n]")
#: More results than this are more than a wave of any tile.
MIN_VALUES = 2**23


def drawn(seed: int) -> Iterator[ct.CuteGemmTemplate]:
    """Sizes are uniform in their logarithms. Only problems that lose the other orders are kept."""
    rng = random.Random(seed)
    while True:
        m, n, k = (int(2 ** rng.uniform(low, 15)) // 64 * 64 for low in (9, 9, 7))
        layout, epilogue = rng.choice(["rc", "rc", "rr", "cr"]), rng.choice(EPILOGUES)
        template = ct.CuteGemmTemplate(ct.GemmProblem(m, n, k, "bf16", layout, epilogue))
        if m * n > MIN_VALUES and not template.runtime_variants(template.configs()[0]):
            yield template


def cost(template: ct.CuteGemmTemplate) -> float:
    result = ct.autotune(template, verbose=False)
    finalists = [each.config for each in result.candidates[:FINALISTS]]
    others = [template.generate(config, **order) for config in finalists for order in TILE_ORDERS]
    benchmarker = GpuBenchmarker(template.problem, torch.device("cuda", 0))
    times = benchmarker.time([result.winner, *others], FINAL_ROUNDS)
    print(f"{template.problem}: {(ratio := times[result.winner] / min(times.values())):.3f}")
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=16)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU to run on")
    templates = drawn(args.seed)
    costs = [cost(next(templates)) for _ in range(args.cases)]
    print(f"geometric mean {statistics.geometric_mean(costs):.3f}, worst {max(costs):.3f}")


if __name__ == "__main__":
    main()
