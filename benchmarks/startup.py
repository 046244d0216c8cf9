"""Times Qwen3-0.6B from `torch.compile` to its first result, each time in a new process.

    python benchmarks/startup.py [SIDE ...] [--mode MODE] [--train] [--warm-starts N] [--layers N]

baseline  Inductor with empty caches, then with the caches that this left
backend   the same on our backend
frozen    a cache that was recorded, warmed, exported and imported elsewhere, with no nvcc

Inference has no head. A training step has the loss, and is followed by one of a second length.
It needs `transformers`. Our package is first imported by torch.compile, so that time is counted.
Inductor gets the ptxas that our backend would choose, without which torch 2.11 is twice as slow.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from zoo import QWEN3, language_model, tokens

SIDES = ("baseline", "backend", "frozen")
SMALL_JOB = ("--shape", 2, 256, "--layers", 1, "--mode", "default")


def _step(model: Any, run: Any, ids: torch.Tensor) -> torch.Tensor:
    """The last hidden states, or in training the gradient of the embedding."""
    torch.compiler.cudagraph_mark_step_begin()
    with torch.set_grad_enabled(model.training):
        if not model.training:
            return run(ids)[0].clone()
        model.zero_grad()
        run(ids, labels=ids).loss.backward()
    return model.get_input_embeddings().weight.grad.clone()


def first_call(args: argparse.Namespace) -> dict[str, Any]:
    batch, length = args.shape
    with torch.device("cuda"):
        model = language_model(partial(QWEN3, use_cache=False), args.layers)
        model = model.train() if args.train else model.model
        batches = {"seconds": tokens(model, batch, length)}
        if args.train:
            batches["second_length_seconds"] = tokens(model, batch, length * 3 // 4)
    results: dict[str, Any] = {"distance_from_eager": 0.0}
    compiled = None
    for name, ids in batches.items():
        expected = _step(model, model, ids).float()
        torch.cuda.synchronize()
        start = time.perf_counter()
        if compiled is None:
            compiled = torch.compile(model, backend=args.child, mode=args.mode)
        found = _step(model, compiled, ids)
        torch.cuda.synchronize()
        results[name] = round(time.perf_counter() - start, 2)
        distance = round(float((found - expected).norm() / expected.norm()), 5)
        results["distance_from_eager"] = max(results["distance_from_eager"], distance)

    from cutlass_templates import log
    from cutlass_templates.bench.profile import kernel_counts, ours_among
    from cutlass_templates.bench.timer import measure_steps

    work, step = dict(log.counters), partial(_step, model, compiled, ids)
    for _ in range(3):  # a CUDA graph is recorded at the second call
        step()
    return results | {
        "step_us": round(measure_steps({"": step}, lambda: None, are_graphs=False)[""]),
        "our_launches": ours_among(kernel_counts(step)).total(),
        "our_work": work,
    }


class Machine:
    """Caches of its own, for us, Inductor and Triton, and settings of its own."""

    def __init__(self, folder: Path, job: Sequence[object], **settings: object) -> None:
        self._job = job
        self._env = os.environ | {f"CUTLASS_TEMPLATES_{k}": str(v) for k, v in settings.items()}
        for owner in ("CUTLASS_TEMPLATES", "TORCHINDUCTOR", "TRITON"):
            self._env[f"{owner}_CACHE_DIR"] = str(folder / owner.lower())

    def _python(self, *arguments: object) -> str:
        command = [sys.executable, *map(str, arguments)]
        output = subprocess.check_output(command, env=self._env, text=True)
        return output.strip().rpartition("\n")[2]

    def command(self, *arguments: object) -> str:
        return self._python("-m", "cutlass_templates.cli.main", *arguments)

    def start(self, backend: str) -> dict[str, Any]:
        return json.loads(self._python(__file__, *self._job, "--child", backend))


def shipped(folder: Path, job: Sequence[object]) -> Machine:
    workload, bundle = folder / "model.jsonl", folder / "model.bundle"
    Machine(folder / "recorder", job, RECORD=workload).start("cutlass")
    builder = Machine(folder / "builder", job)
    builder.command("warm", workload, "--json")
    builder.command("cache", "export", bundle)
    server = Machine(folder / "server", job, FROZEN=1, STRICT=1, NVCC=folder / "no-nvcc")
    server.command("cache", "import", bundle)
    return server


def compare(folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    job = ["--shape", *args.shape, "--layers", args.layers, "--mode", args.mode]
    job += ["--train"] * args.train
    machines = {
        side: shipped(folder, job) if side == "frozen" else Machine(folder / side, job)
        for side in args.sides or SIDES
    }
    # A host's first start also reads nvcc and CUDA's libraries from its disk.
    Machine(folder / "untimed", SMALL_JOB).start("cutlass")
    laps: list[dict[str, Any]] = [{} for _ in range(1 + args.warm_starts)]
    for lap in laps:
        for side, machine in machines.items():
            lap[side] = machine.start("inductor" if side == "baseline" else "cutlass")
            print(side, lap[side], file=sys.stderr, flush=True)
    results = {}
    for state, own in (("cold", laps[:1]), ("warm", laps[1:])):
        seconds = {x: statistics.median(lap[x]["seconds"] for lap in own) for x in machines if own}
        for side, each in seconds.items():
            results[f"{side}, {state}"] = own[-1][side] | {"seconds": each}
            if "baseline" in seconds:
                results[f"{side}, {state}"]["ratio"] = round(each / seconds["baseline"], 2)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sides", nargs="*", help=f"of {', '.join(SIDES)}; the default is all")
    parser.add_argument("--mode", choices=("max-autotune", "default"), default="max-autotune")
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--warm-starts", type=int, default=3)
    parser.add_argument("--shape", type=int, nargs=2, default=(8, 1024), help="batch and tokens")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.sides) - set(SIDES):
        parser.error(f"there is no side {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("there is no GPU to run on")
    if args.child:
        print(json.dumps(first_call(args)))
        return

    from cutlass_templates.inductor.autotune import ptxas

    ptxas.share_with_workers()  # through the environment, which each start inherits
    with tempfile.TemporaryDirectory() as folder:
        results = compare(Path(folder), args)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(*(f"{name}: {result}" for name, result in results.items()), sep="\n")
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
