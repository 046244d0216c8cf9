"""Times jobs on this code and on another checkout of it, in turn in one process.

    git worktree add earlier REVISION
    python benchmarks/regression.py earlier [JOB ...] [--layers N] [--parallel N]

Each side of each job is first compiled in a process of its own. The timings then start from the
caches that those filled, with the host and the GPU to themselves.
"""

import argparse
import importlib
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import earlier
import torch
from apart import in_new_process
from turns import take_turns
from zoo import JOBS

from cutlass_templates.bench import profile, timer
from cutlass_templates.comparison.subject import Subject

#: For each side, its package.
SIDES = {"earlier": earlier.NAME, "now": "cutlass_templates"}
MIN_SPEED = 0.98
HEADINGS = ("job", "earlier µs", "now µs", "speed", "our launches earlier", "now")


def subject_of(name: str, layers: int) -> Subject:
    model, kwargs = JOBS[name].on_gpu(layers)
    return Subject(model, (), kwargs)


def compiled_step(subject: Subject, package: str) -> Callable[[], Any]:
    backend = importlib.import_module(f"{package}.inductor.backend").backend
    step = subject.step(backend=backend, mode="max-autotune-no-cudagraphs")
    with subject.from_the_start():
        step()
    return step


def fill_caches(name: str, layers: int, side: str, folder: Path) -> None:
    take_turns(folder / "turn")
    vars(importlib.import_module(f"{SIDES[side]}.bench.timer"))["_lock"] = timer._lock
    with JOBS[name].autocast():
        compiled_step(subject_of(name, layers), SIDES[side])


def time_sides(name: str, layers: int) -> tuple[dict[str, float], dict[str, int]]:
    """For each side, its time and how many kernels of its own a step launches."""
    with JOBS[name].autocast(), torch._dynamo.config.patch(recompile_limit=256):
        subject = subject_of(name, layers)
        steps = {side: compiled_step(subject, package) for side, package in SIDES.items()}
        replays = timer.capture_steps(steps, subject.restore_tensors)
    times = timer.measure_steps(replays, subject.restore_tensors, are_graphs=True)
    launches = {}
    for side, replay in replays.items():
        subject.restore_tensors()
        launches[side] = profile.ours_among(profile.kernel_counts(replay)).total()
    return {side: float(us) for side, us in times.items()}, launches


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checkout", type=Path, help="of another revision")
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS)}; the default is all")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--parallel", type=int, default=2, help="compilations side by side")
    args = parser.parse_args()
    if unknown := set(args.jobs) - JOBS.keys():
        parser.error(f"there is no job {', '.join(sorted(unknown))}")
    if not (args.checkout / "cutlass_templates").is_dir():
        parser.error(f"{args.checkout} has no cutlass_templates folder")
    if not torch.cuda.is_available():
        parser.error("there is no GPU to run on")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {args.layers} layers")
    for row in (HEADINGS, ("---",) * len(HEADINGS)):
        print(f"| {' | '.join(row)} |", flush=True)
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        earlier.install(args.checkout, Path(folder))
        sys.path.append(folder)  # a spawned process starts with this one's
        names = args.jobs or list(JOBS)
        with ThreadPoolExecutor(args.parallel) as threads:
            compilations = [
                threads.submit(in_new_process, fill_caches, name, args.layers, side, Path(folder))
                for name in names
                for side in SIDES
            ]
        for each in compilations:
            each.result()
        for name in names:
            us, launches = in_new_process(time_sides, name, args.layers)
            speed = us["earlier"] / us["now"]
            row = (f"`{name}`", *(f"{us[x]:.0f}" for x in SIDES), f"{speed:.2f}x")
            print(f"| {' | '.join([*row, *(str(launches[x]) for x in SIDES)])} |", flush=True)
            failed += [name] * (speed < MIN_SPEED)
    if failed:
        sys.exit(f"slower than before: {', '.join(failed)}")


if __name__ == "__main__":
    main()
