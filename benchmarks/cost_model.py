"""Measures how well the cost model ranks configs, and fits its constants.

    python benchmarks/cost_model.py sweep FILE [--seconds N]    on a GPU: time random shapes
    python benchmarks/cost_model.py score FILE                  anywhere: the model's regret
    python benchmarks/cost_model.py fit FILE                    anywhere: new constants

The fit sees two shapes in three. The score is taken on the third, and none is from the suite.
"""

import argparse
import json
import math
import random
import statistics
import time
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import numpy as np
import scipy.optimize
import torch

import cutlass_templates as ct
from cutlass_templates.bench.inputs import timing_sets
from cutlass_templates.bench.timer import measure
from cutlass_templates.build import pool
from cutlass_templates.codegen.printer import instruction_count
from cutlass_templates.space import cost, sm90
from cutlass_templates.spec.device import Device
from cutlass_templates.tune.judge import contender
from cutlass_templates.tune.loop import CANDIDATES

LIGHT = "acc * row[m] + col[n]"
HEAVY = ("gelu(acc + bias[n])", "acc + bias[n] + residual[m,n]")
#: The heavy epilogues are there to fit the epilogue's terms, which a few tiles are enough for.
HEAVY_CONFIGS = [
    *(ct.GemmConfig(tile_m=128, tile_n=n, cluster_m=2) for n in (96, 128, 160, 192)),
    *(ct.GemmConfig(tile_m=64, tile_n=n, cluster_m=2) for n in (128, 256)),
    *(ct.GemmConfig(tile_n=n, schedule="cooperative", cluster_m=2) for n in (128, 256)),
]
BEST_RANKED, OTHERS = 36, 20
MAX_PRODUCTS = 1.5e11

#: The ranges of (batch, m, n, k), drawn in turn: decode, small, medium, large, deep and batched.
FAMILIES = [
    ((1, 1), (1, 64), (512, 16384), (512, 12000)),
    ((1, 1), (64, 512), (512, 16384), (512, 12000)),
    ((1, 1), (512, 4096), (512, 16384), (512, 12000)),
    ((1, 1), (2048, 20000), (512, 16384), (512, 6000)),
    ((1, 1), (256, 1536), (256, 1536), (2048, 32768)),
    ((1, 1), (1024, 16384), (512, 8192), (256, 3072)),
    ((8, 256), (128, 1024), (64, 1024), (64, 512)),
]
HEAVY_FAMILY = 5

Shape = tuple[cost.Work, cost.Model, cost.Column]


def random_problem(rng: random.Random, index: int) -> ct.GemmProblem:
    def draw(low: int, high: int) -> int:
        step = 1 if low < 64 else min(low, 128)
        return round(math.exp(rng.uniform(math.log(low), math.log(high))) / step) * step

    family = index % len(FAMILIES)
    while math.prod(sizes := [draw(*each) for each in FAMILIES[family]]) > MAX_PRODUCTS:
        pass
    epilogue = HEAVY[index % len(HEAVY)] if family == HEAVY_FAMILY else LIGHT
    return ct.GemmProblem(*sizes[1:], epilogue=epilogue, batch=sizes[0])


def sweep(seconds: float) -> dict[str, Any]:
    callers: dict[str | None, dict[ct.GemmConfig, Any]] = {}
    for epilogue in (LIGHT, *HEAVY):
        template = ct.CuteGemmTemplate(
            ct.GemmProblem(64, 64, 64, epilogue=epilogue).with_free_sizes()
        )
        configs = template.configs() if epilogue == LIGHT else HEAVY_CONFIGS
        callers[epilogue] = {config: template.generate(config) for config in configs}
    for build in [pool.submit(x.request._job) for each in callers.values() for x in each.values()]:
        build.result()

    rng = random.Random(0)
    shapes: list[dict[str, Any]] = []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        problem = random_problem(rng, len(shapes))
        built = callers[problem.epilogue]
        ranked = [config for config in ct.CuteGemmTemplate(problem).configs() if config in built]
        rest = ranked[BEST_RANKED : 3 * BEST_RANKED]
        chosen = ranked[:BEST_RANKED] + rng.sample(rest, min(OTHERS, len(rest)))
        sets = timing_sets(problem, torch.device("cuda", torch.cuda.current_device()))
        times = measure({x: contender(built[x]) for x in chosen}, sets, rounds=3, warmup_ms=60)
        shapes.append(
            {"problem": problem.to_json(), "us": [[asdict(x), us] for x, us in times.items()]}
        )
    return {"device": asdict(template.device), "shapes": shapes}


def load(path: Path) -> tuple[Device, list[Shape]]:
    data = json.loads(path.read_text())
    device = Device(**data["device"])
    shapes = []
    for each in data["shapes"]:
        problem = ct.GemmProblem(**each["problem"])
        kernels = [sm90.derive(problem, ct.GemmConfig(**x), device) for x, _ in each["us"]]
        work = cost.Work.of(problem, instruction_count(problem))
        shapes.append((work, cost.Model(kernels, device), np.array([us for _, us in each["us"]])))
    return device, shapes


def fit(shapes: list[Shape]) -> cost.Constants:
    start = astuple(cost.FITTED)

    def constants(steps: Any) -> cost.Constants:
        return cost.Constants(*(x * math.exp(step) for x, step in zip(start, steps, strict=True)))

    def residuals(steps: Any) -> list[float]:
        trial = constants(steps)
        result = [0.03 * step for step in steps]  # holds what the data say little about
        for work, model, times in shapes:
            weights = (times.min() / times) ** 3  # the order matters most at the top
            errors = np.log(model.estimates_us(work, trial) / times)
            result += list(weights * (errors - 0.7 * np.average(errors, weights=weights)))
        return result

    found = scipy.optimize.least_squares(
        residuals, [0.0] * len(start), loss="soft_l1", f_scale=0.05, max_nfev=60
    )
    return constants(found.x)


def score(device: Device, shapes: list[Shape], constants: cost.Constants) -> None:
    print(f"{device.name}, {len(shapes)} shapes. The pick's time over the best that was timed:")
    for effort, count in (CANDIDATES | {"none": 1}).items():
        regrets = []
        for work, model, times in shapes:
            order = np.argsort(model.estimates_us(work, constants))
            regrets.append(times[order[:count]].min() / times.min())
        mean = statistics.geometric_mean(regrets)
        print(f"  {effort:<8} geometric mean {mean:.3f}, worst {max(regrets):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["sweep", "score", "fit"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    args = parser.parse_args()
    if args.action == "sweep":
        args.file.write_text(json.dumps(sweep(args.seconds)))
    device, shapes = load(args.file)
    constants = cost.FITTED
    if args.action == "fit":
        constants = fit([shape for i, shape in enumerate(shapes) if i % 3])
        print(*(f"{name}: float = {x:.3g}" for name, x in asdict(constants).items()), sep="\n")
    score(device, shapes[::3], constants)


if __name__ == "__main__":
    main()
