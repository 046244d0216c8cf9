"""Times Qwen3-0.6B, with no head, from `torch.compile` to its first result in a new process.

    python benchmarks/startup.py [--shape BATCH TOKENS] [--layers N] [--json FILE]

baseline max-autotune with empty caches, then with the caches that this left
backend  the same on our backend
frozen   a cache that was recorded, warmed, exported and imported elsewhere, with no nvcc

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

WARM_STARTS = 3


@torch.no_grad()
def first_call(shape: Sequence[int], layers: int, backend: str) -> dict[str, Any]:
    with torch.device("cuda"):
        model = language_model(partial(QWEN3, use_cache=False), layers).model
        x = tokens(model, *shape)
    expected = model(x)[0].float()
    torch.cuda.synchronize()
    start = time.perf_counter()
    compiled = torch.compile(model, backend=backend, mode="max-autotune")
    found = compiled(x)[0].float()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start

    from cutlass_templates import log
    from cutlass_templates.bench.profile import kernel_counts, ours_among

    return {
        "seconds": round(seconds, 2),
        "distance_from_eager": round(float((found - expected).norm() / expected.norm()), 5),
        "our_launches": ours_among(kernel_counts(lambda: compiled(x))).total(),
        "our_work": dict(log.counters),
    }


class Machine:
    """Caches of its own, for us, Inductor and Triton, and settings of its own."""

    def __init__(self, folder: Path, shape: Sequence[int], layers: int, **settings: object) -> None:
        self._model = ["--shape", *map(str, shape), "--layers", str(layers)]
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
        return json.loads(self._python(__file__, *self._model, "--child", backend))


def shipped(folder: Path, shape: Sequence[int], layers: int) -> Machine:
    workload, bundle = folder / "model.jsonl", folder / "model.bundle"
    Machine(folder / "recorder", shape, layers, RECORD=workload).start("cutlass")
    builder = Machine(folder / "builder", shape, layers)
    builder.command("warm", workload, "--json")
    builder.command("cache", "export", bundle)
    return server(folder, shape, layers, bundle)


def server(folder: Path, shape: Sequence[int], layers: int, bundle: Path) -> Machine:
    settings = {"FROZEN": 1, "STRICT": 1, "NVCC": folder / "no-nvcc"}
    machine = Machine(folder / "server", shape, layers, **settings)
    machine.command("cache", "import", bundle)
    return machine


def compare(folder: Path, shape: Sequence[int], layers: int) -> dict[str, Any]:
    machines = {
        "baseline": (Machine(folder / "baseline", shape, layers), "inductor"),
        "backend": (Machine(folder / "backend", shape, layers), "cutlass"),
        "frozen": (shipped(folder, shape, layers), "cutlass"),
    }
    laps = [
        {name: machine.start(backend) for name, (machine, backend) in machines.items()}
        for _ in range(1 + WARM_STARTS)
    ]
    results = {}
    for state, own in (("cold", laps[:1]), ("warm", laps[1:])):
        seconds = {x: statistics.median(lap[x]["seconds"] for lap in own) for x in machines}
        for name in machines:
            times = {
                "seconds": seconds[name],
                "ratio": round(seconds[name] / seconds["baseline"], 2),
            }
            results[f"{name}, {state}"] = own[-1][name] | times
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--shape", type=int, nargs=2, default=(8, 1024), help="batch and tokens")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU to run on")
    if args.child:
        print(json.dumps(first_call(args.shape, args.layers, args.child)))
        return

    from cutlass_templates.inductor.autotune import ptxas

    ptxas.share_with_workers()  # through the environment, which each start inherits
    with tempfile.TemporaryDirectory() as folder:
        results = compare(Path(folder), args.shape, args.layers)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(*(f"{name}: {result}" for name, result in results.items()), sep="\n")
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
