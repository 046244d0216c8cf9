"""Runs real models on our backend beside stock max-autotune, interleaved in one run.

    python benchmarks/models.py [MODEL ...] [--layers N | --full-depth] [--check] [--json FILE]

A training step is a forward and a backward pass. It needs `transformers` and `timm`.
"""

import argparse
import copy
import json
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from apart import in_new_process
from zoo import CASES, Case

import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.bench.profile import kernel_counts, kernel_times_us, ours_among
from cutlass_templates.bench.timer import measure

#: The benchmarker captures its own CUDA graph, for both sides alike.
TIMED_MODE = "max-autotune-no-cudagraphs"
#: Each result of ours may be this much further from an fp32 run than the rival's is, or else no
#: further than eager's. With one token, stock never rounds the inputs of its products.
MAX_ERROR_RATIO = 1.5
ROUNDS = 31

Step = Callable[[torch.Tensor], Sequence[torch.Tensor]]


class Subject:
    """One model and its input."""

    def __init__(self, case: Case, layers: int) -> None:
        self.model, self.x = case.on_gpu(layers)
        with torch.no_grad():
            self._gradient = torch.randn_like(self.model(self.x)) if case.is_training else None

    def step(self, model: torch.nn.Module) -> Step:
        """Gives the output and, in training, every parameter's gradient."""

        def run(x: torch.Tensor) -> Sequence[torch.Tensor]:
            with torch.set_grad_enabled(self._gradient is not None):
                y = model(x)
            if self._gradient is None:
                return [y]
            gradients = torch.autograd.grad(y, [*model.parameters()], self._gradient.to(y.dtype))
            return [y.detach(), *gradients]

        return run

    def compiled(self, backend: str, mode: str = TIMED_MODE) -> Step:
        return self.step(torch.compile(self.model, backend=backend, mode=mode))

    def in_fp32(self) -> Sequence[torch.Tensor]:
        x = self.x.float() if self.x.is_floating_point() else self.x
        return self.step(copy.deepcopy(self.model).float())(x)


def compare(subject: Subject, runs: dict[str, Step]) -> dict[str, Any]:
    """Makes the first calls of a rival and of ours, and holds their results against fp32."""
    true = subject.in_fp32()

    def distances(run: Step) -> torch.Tensor:
        pairs = zip(run(subject.x), true, strict=True)
        return torch.stack([(x - y).norm() / y.norm() for x, y in pairs])

    errors, first_call_s = {}, {}
    for label, run in runs.items():
        start = time.perf_counter()
        run(subject.x)
        first_call_s[label] = round(time.perf_counter() - start, 1)
        for _ in range(2):  # Inductor records a CUDA graph in the second call, then replays it
            errors[label] = distances(run)
    ours = errors["backend"]
    (theirs,) = (each for label, each in errors.items() if label != "backend")
    eager = distances(subject.step(subject.model))
    return {
        "output_error": {label: round(float(each[0]), 5) for label, each in errors.items()},
        "worst_error_ratio": round(float((ours / theirs).max()), 3),
        "error_over_eager": round(float((ours / eager).max()), 3),
        "is_right": bool((ours <= torch.maximum(MAX_ERROR_RATIO * theirs, eager)).all()),
        "our_kernels": dict(ours_among(kernel_counts(lambda: runs["backend"](subject.x)))),
        "first_call_s": first_call_s,
        "our_work": dict(log.counters),
    }


def check(subject: Subject) -> dict[str, Any]:
    """The call that users write, with Inductor's own CUDA graphs, against eager."""
    ours = subject.compiled("cutlass", "max-autotune")
    result = compare(subject, {"eager": subject.step(subject.model), "backend": ours})
    return result | {"kernels": dict(kernel_counts(lambda: ours(subject.x)))}


def race(subject: Subject) -> dict[str, Any]:
    """Stock compiles first, so that none of our builds loads the host while it tunes."""
    runs = {"stock": subject.compiled("inductor"), "backend": subject.compiled("cutlass")}
    result = compare(subject, runs)
    times = measure(runs, [(subject.x,)], rounds=ROUNDS)
    return {
        "ratio": round(times["stock"] / times["backend"], 3),
        "us": {label: round(us, 1) for label, us in times.items()},
        "spread_us": {label: round(us.spread_us, 1) for label, us in times.items()},
        **result,
        "kernels": {label: kernel_times_us(partial(run, subject.x)) for label, run in runs.items()},
    }


def run_model(name: str, layers: int, method: Callable[[Subject], Any]) -> dict[str, Any]:
    result = method(Subject(CASES[name], layers))
    lines = (f"  {key}: {value}" for key, value in result.items() if key != "kernels")
    print(f"\n{name}, {layers} layers", *lines, ct.report(), sep="\n", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", help=f"of {', '.join(CASES)}; the default is all")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--full-depth", action="store_true", help="use each model's real depth")
    parser.add_argument("--check", action="store_true", help="compare with eager; time nothing")
    parser.add_argument("--json", type=Path, help="also write the results, and profiles, here")
    args = parser.parse_args()
    if unknown := set(args.models) - CASES.keys():
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("there is no GPU to run on")

    setup = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    print(setup, flush=True)
    results = {}
    for name in args.models or CASES:
        layers = CASES[name].full_depth if args.full_depth else args.layers
        results[name] = in_new_process(run_model, name, layers, check if args.check else race)
        if args.json:
            args.json.write_text(json.dumps({"setup": setup, "models": results}, indent=2))
    if wrong := [k for k, v in results.items() if not v["is_right"]]:
        sys.exit(f"too far from fp32: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
