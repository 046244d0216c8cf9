"""What the default search's shortcuts cost large GEMMs, on random shapes.

    python benchmarks/shortcuts.py [--seed N] [--cases N]

It leaves out some tiles with no cluster, and other orders of tiles where the operands fit L2. For
each kind, the fastest that was left out is found, and then timed again beside the tuner's pick.
A figure is the pick's time over the faster of the two.
"""

import random
from concurrent.futures import wait

import torch
from random_shapes import arguments, summary

import cutlass_templates as ct
from cutlass_templates.build import pool
from cutlass_templates.codegen.families.family import CANDIDATES
from cutlass_templates.codegen.families.hopper import TILE_ORDERS
from cutlass_templates.tune import api
from cutlass_templates.tune.gpu_benchmarker import GpuBenchmarker
from cutlass_templates.tune.ranking import FINAL_ROUNDS, FINALISTS, SCREENING_ROUNDS

EPILOGUES = ("acc", "gelu(acc + bias[n])", "acc + residual[m,n]")
#: More results than this are more than a wave of any tile.
MIN_VALUES = 2**23
MAX_PRODUCTS = 5e11
CUDA = torch.device("cuda", 0)


def tries_orders(template: ct.CUTLASSTemplate) -> bool:
    return bool(template.runtime_variants(template.configs()[0]))


def drawn(rng: random.Random, with_orders: bool) -> ct.CUTLASSTemplate:
    """Sizes are uniform in their logarithms."""
    while True:
        m, n, k = (int(2 ** rng.uniform(low, 15)) // 64 * 64 for low in (10, 10, 7))
        layout, epilogue = rng.choice(["rc", "rc", "rr", "cr"]), rng.choice(EPILOGUES)
        template = api.template_for(ct.GemmProblem(m, n, k, "bf16", layout, epilogue), CUDA)
        is_large = m * n > MIN_VALUES and m * n * k < MAX_PRODUCTS
        if is_large and tries_orders(template) == with_orders:
            return template


def costs(template: ct.CUTLASSTemplate) -> dict[str, float]:
    result = ct.autotune(template, verbose=False)
    tried = [each.config for each in result.candidates]
    put_off = [x for x in template.configs()[: CANDIDATES["default"]] if x not in tried]
    left_out = {"no cluster": [*map(template.generate, put_off)]} if put_off else {}
    if not tries_orders(template):
        finalists = tried[:FINALISTS]
        left_out["orders"] = [template.generate(x, **y) for x in finalists for y in TILE_ORDERS]
    if not left_out:
        return {}
    benchmarker = GpuBenchmarker(template.problem, CUDA)
    first = benchmarker.time([x for each in left_out.values() for x in each], SCREENING_ROUNDS)
    best = {kind: min(each, key=first.__getitem__) for kind, each in left_out.items()}
    times = benchmarker.time([result.winner, *best.values()], FINAL_ROUNDS)
    found = {kind: max(1.0, times[result.winner] / times[each]) for kind, each in best.items()}
    print(template.problem, *(f"{kind} {x:.3f}" for kind, x in found.items()), sep="; ")
    return found


def main() -> None:
    args = arguments(__doc__)
    rng = random.Random(args.seed)
    templates = [drawn(rng, with_orders=bool(i % 2)) for i in range(args.cases)]
    builds = [
        pool.submit(each.generate(config).request._job)
        for each in templates
        for config in each.configs()[: CANDIDATES["default"]]
    ]
    wait(builds)  # so that nothing is timed on a busy host
    found = [*map(costs, templates)]
    for kind in sorted({kind for each in found for kind in each}):
        own = [each[kind] for each in found if kind in each]
        print(f"{kind}, {len(own)} cases: {summary(own)}")


if __name__ == "__main__":
    main()
