"""What it costs to leave out Inductor's search of Triton GEMMs, on random shapes.

    python benchmarks/search.py [--seed N] [--cases N]

With the search, a GEMM would run the faster of our pick and max-autotune's.
"""

import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from random_shapes import arguments, summary

import cutlass_templates as ct
from cutlass_templates.bench.inputs import timing_sets
from cutlass_templates.bench.timer import measure
from cutlass_templates.compat import config
from cutlass_templates.inductor.autotune import ptxas, triton_search
from cutlass_templates.inductor.task import Task

MODE = "max-autotune-no-cudagraphs"
AS_WRITTEN: dict[str, Callable[..., torch.Tensor]] = {
    "acc": lambda a, b: a @ b,
    "gelu(acc + bias[n])": lambda a, b, bias: F.gelu(torch.addmm(bias, a, b)),
    "acc + residual[m,n]": lambda a, b, residual: a @ b + residual,
    "relu(acc)": lambda a, b: F.relu(a @ b),
}


def drawn(seed: int, device: torch.device) -> Iterator[ct.GemmProblem]:
    """Sizes are uniform in their logarithms. Only problems that lose the search are kept."""
    rng = random.Random(seed)
    while True:
        m, n, k = (2 ** rng.uniform(low, 13.5) for low in (1, 8, 8))
        layout, epilogue = rng.choice(["rc", "rc", "rr", "cr"]), rng.choice(list(AS_WRITTEN))
        m = int(m) if layout[0] == "r" else int(m) // 8 * 8
        problem = ct.GemmProblem(m, int(n) // 64 * 64, int(k) // 64 * 64, "bf16", layout, epilogue)
        with config.patch(max_autotune=True):
            is_kept = triton_search.is_needless(Task(problem), device)
        if is_kept:
            yield problem


def cost(problem: ct.GemmProblem, device: torch.device) -> float:
    written = AS_WRITTEN[problem.epilogue or "acc"]

    def compiled(**options: Any) -> Callable[..., torch.Tensor]:
        own = types.FunctionType(written.__code__.replace(), written.__globals__)
        return torch.compile(own, dynamic=False, mode=MODE, **options)

    sets = timing_sets(problem, device)
    contenders = {"searched": compiled(), "ours": compiled(backend="cutlass")}
    for each in contenders.values():
        each(*sets[0])
    times = measure(contenders, sets, rounds=21)
    print(f"{problem}: ours {times['ours']:.1f} us, max-autotune {times['searched']:.1f} us")
    return times["ours"] / min(times.values())


@torch.no_grad()
def main() -> None:
    args = arguments(__doc__)
    ptxas.share_with_workers()
    device = torch.device("cuda", 0)
    problems = drawn(args.seed, device)
    costs = [cost(next(problems), device) for _ in range(args.cases)]
    print(summary(costs))


if __name__ == "__main__":
    main()
