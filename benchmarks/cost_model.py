"""Measures how well the cost model ranks configs, and fits its constants.

    python benchmarks/cost_model.py sweep FILE [--seconds N]    on a GPU: time random shapes
    python benchmarks/cost_model.py test FILE --seed N          on a GPU: score on new shapes
    python benchmarks/cost_model.py score FILE                  anywhere: the model's regret
    python benchmarks/cost_model.py fit FILE                    anywhere: new constants

The fit sees two shapes in three of a sweep. The score is taken on the third, or on all those of a
test. For these, every config is timed but those with a huge workspace. No shape is from the suite.
"""

import argparse
import json
import math
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy.optimize
import torch

import cutlass_templates as ct
from cutlass_templates.bench.inputs import timing_sets
from cutlass_templates.bench.timer import measure
from cutlass_templates.build import pool
from cutlass_templates.codegen.printers.cpp import instruction_count
from cutlass_templates.space import cost, sm90
from cutlass_templates.spec.device import Device
from cutlass_templates.tune.gpu_benchmarker import contender
from cutlass_templates.tune.loop import CANDIDATES

LIGHT = "acc * row[m] + col[n]"
HEAVY = ("gelu(acc + bias[n])", "acc + bias[n] + residual[m,n]", "silu(gate) * up")
#: The heavy epilogues are there to fit the epilogue's terms, which a few tiles are enough for.
HEAVY_CONFIGS = [
    ct.GemmConfig(tile_m=tile_m, tile_n=tile_n, schedule=schedule, cluster_m=2)
    for schedule, tile_m, widths in (
        ("pingpong", 128, (64, 96, 128, 160, 192)),
        ("pingpong", 64, (128, 256)),
        ("cooperative", 128, (128, 256)),
    )
    for tile_n in widths
]
#: A shape for the fit times the best-ranked configs, and a sample of the rest.
BEST_RANKED, OTHERS = 64, 24
#: The fastest of a first round are timed again with care, and so are the model's own picks.
FINALISTS = 30
#: The fit treats estimates this close as a toss-up.
PICK_SPREAD = 0.015
MAX_PRODUCTS = 2.5e11
MAX_WORKSPACE_BYTES = 2**27

#: The ranges of (batch, m, n, k), drawn in turn: decode, small, medium, large, deep, shallow,
#: tall and batched.
FAMILIES = [
    ((1, 1), (1, 64), (512, 16384), (512, 12000)),
    ((1, 1), (64, 512), (512, 16384), (512, 12000)),
    ((1, 1), (512, 4096), (512, 16384), (512, 12000)),
    ((1, 1), (2048, 20000), (512, 16384), (512, 6000)),
    ((1, 1), (256, 1536), (256, 1536), (2048, 32768)),
    ((1, 1), (1024, 16384), (512, 8192), (256, 3072)),
    ((1, 1), (2048, 20000), (512, 4096), (512, 6000)),
    ((8, 256), (128, 1024), (64, 1024), (64, 512)),
]
HEAVY_FAMILY = 5


@dataclass(frozen=True)
class Shape:
    work: cost.Work
    model: cost.Model
    times_us: cost.Column
    is_held_out: bool


def random_problem(rng: random.Random, index: int, is_held_out: bool) -> ct.GemmProblem:
    def draw(low: int, high: int) -> int:
        step = 1 if low < 64 else min(low, 128)
        return round(math.exp(rng.uniform(math.log(low), math.log(high))) / step) * step

    lap, family = divmod(index, len(FAMILIES))
    while math.prod(sizes := [draw(*each) for each in FAMILIES[family]]) > MAX_PRODUCTS:
        pass
    is_heavy = family == HEAVY_FAMILY and not is_held_out
    epilogue = HEAVY[lap // 3 % len(HEAVY)] if is_heavy else LIGHT
    return ct.GemmProblem(*sizes[1:], epilogue=epilogue, batch=sizes[0])


def prebuild(epilogues: Sequence[str]) -> None:
    builds = []
    for epilogue in epilogues:
        template = ct.CuteGemmTemplate(ct.GemmProblem(64, 64, 64, epilogue=epilogue), "h100")
        configs = [x for x in template.configs() if epilogue == LIGHT or x in HEAVY_CONFIGS]
        builds += [pool.submit(template.generate(x).request._job) for x in configs]
    for build in builds:
        build.result()


def fits_memory(template: ct.CuteGemmTemplate, config: ct.GemmConfig) -> bool:
    """Split-K would need gigabytes for a problem that has many waves of tiles to begin with."""
    kernel, sizes = template._kernel(config), template.problem.sizes()
    tiles = sizes["batch"] * sizes["m"] * sizes["n"] / (config.tile_m * config.tile_n)
    return tiles * config.split_k * kernel.workspace_bytes <= MAX_WORKSPACE_BYTES


def time_configs(template: ct.CuteGemmTemplate, configs: list[Any]) -> dict[Any, float]:
    sets = timing_sets(template.problem, torch.device("cuda", torch.cuda.current_device()))
    runs = {config: contender(template.generate(config)) for config in configs}
    first = measure(runs, sets, rounds=1, warmup_ms=0)
    finalists = [*sorted(first, key=first.get)[:FINALISTS], *configs[: CANDIDATES["default"]]]
    final = measure({x: runs[x] for x in finalists}, sets, rounds=7)
    scale = statistics.median(us / first[config] for config, us in final.items())
    return {config: final.get(config, us * scale) for config, us in first.items()}


def sweep(seconds: float, seed: int, is_test: bool) -> dict[str, Any]:
    prebuild([LIGHT] if is_test else [LIGHT, *HEAVY])
    rng = random.Random(seed)
    shapes: list[dict[str, Any]] = []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        is_held_out = is_test or len(shapes) % 3 == 0
        problem = random_problem(rng, len(shapes), is_held_out)
        template = ct.CuteGemmTemplate(problem)
        configs = [config for config in template.configs() if fits_memory(template, config)]
        if problem.epilogue != LIGHT:
            configs = [config for config in configs if config in HEAVY_CONFIGS]
        elif not is_held_out:
            configs[BEST_RANKED:] = rng.sample(configs[BEST_RANKED : 2 * BEST_RANKED], OTHERS)
        times = [[asdict(x), us] for x, us in time_configs(template, configs).items()]
        shapes.append({"problem": problem.to_json(), "is_held_out": is_held_out, "us": times})
    return {"device": asdict(template.device), "shapes": shapes}


def load(path: Path) -> tuple[Device, list[Shape]]:
    data = json.loads(path.read_text())
    device = Device(**data["device"])
    shapes = []
    for each in data["shapes"]:
        problem = ct.GemmProblem(**each["problem"])
        kernels = [sm90.derive(problem, ct.GemmConfig(**x), device) for x, _ in each["us"]]
        work = cost.Work.of(problem, instruction_count(problem))
        times = np.array([us for _, us in each["us"]])
        shapes.append(Shape(work, cost.Model(kernels, device), times, each["is_held_out"]))
    return device, shapes


def joined(shapes: list[Shape], device: Device) -> Shape:
    """All their timings as one, with an array in place of each size, which is quick to estimate."""
    counts = [len(shape.times_us) for shape in shapes]
    columns = zip(*(astuple(shape.work) for shape in shapes), strict=True)
    work = cost.Work(*(np.repeat(np.array(each, float).ravel(), counts) for each in columns))
    model = cost.Model([kernel for shape in shapes for kernel in shape.model.kernels], device)
    times = np.concatenate([shape.times_us for shape in shapes])
    return Shape(replace(work, m=(work.m,), n=(work.n,), is_grouped=False), model, times, False)


def fit(shapes: list[Shape], device: Device) -> cost.Constants:
    """First fits the times, then lets the cost of picking wrongly move the constants on."""
    start, whole = np.array(astuple(cost.FITTED)), joined(shapes, device)
    owner = np.repeat(range(len(shapes)), [len(shape.times_us) for shape in shapes])
    regrets = np.log(whole.times_us / np.array([x.times_us.min() for x in shapes])[owner])
    weights = np.exp(-4 * regrets)  # the order matters most at the top

    def mean(values: Any, shares: Any) -> Any:
        return np.bincount(owner, values * shares) / np.bincount(owner, shares)

    def estimates(steps: Any) -> Any:
        return np.log(whole.model.estimates_us(whole.work, cost.Constants(*start * np.exp(steps))))

    def residuals(steps: Any) -> Any:
        errors = estimates(steps) - np.log(whole.times_us)
        errors -= 0.9 * mean(errors, weights)[owner]  # each shape ran at its own clock
        return np.concatenate([weights * errors, 0.1 * steps])  # holds what the data leave open

    def loss(steps: Any) -> float:
        found = estimates(steps)
        chances = np.exp((mean(found, weights)[owner] - found) / PICK_SPREAD)
        return mean(regrets, chances).sum() + 0.3 * np.square(residuals(steps)).sum()

    first = scipy.optimize.least_squares(residuals, 0 * start, loss="soft_l1", f_scale=0.05).x
    steps = scipy.optimize.minimize(loss, first, method="L-BFGS-B", options={"maxiter": 80}).x
    return cost.Constants(*map(float, start * np.exp(steps)))


def score(device: Device, shapes: list[Shape], constants: cost.Constants) -> None:
    print(f"{device.name}, {len(shapes)} shapes. The pick's time over the best config's:")
    for effort, count in (CANDIDATES | {"none": 1}).items():
        regrets = []
        for shape in shapes:
            order = np.argsort(shape.model.estimates_us(shape.work, constants))
            regrets.append(shape.times_us[order[:count]].min() / shape.times_us.min())
        mean = statistics.geometric_mean(regrets)
        print(f"  {effort:<8} geometric mean {mean:.3f}, worst {max(regrets):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["sweep", "test", "score", "fit"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0, help="the constants were fitted on 0")
    args = parser.parse_args()
    if args.action in ("sweep", "test"):
        args.file.write_text(json.dumps(sweep(args.seconds, args.seed, args.action == "test")))
    device, shapes = load(args.file)
    constants = cost.FITTED
    if args.action == "fit":
        constants = fit([shape for shape in shapes if not shape.is_held_out], device)
        print(*(f"{name}: float = {x:.3g}" for name, x in asdict(constants).items()), sep="\n")
    score(device, [shape for shape in shapes if shape.is_held_out], constants)


if __name__ == "__main__":
    main()
