"""Runs the cases of suite.csv beside stock, interleaved in one run.

    python benchmarks/gemm.py [GROUP_OR_CASE ...] [--json FILE]

Stock is the fastest of eager, torch.compile and max-autotune. `backend` is torch.compile on our
backend, and `direct` is ct.gemm. QuACK joins in when it is installed. Every result is checked
before it is timed. `chart.py` draws the JSON.
"""

import argparse
import csv
import json
import math
import statistics
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from quack_rival import quack_contender

import cutlass_templates as ct
from cutlass_templates.bench.inputs import timing_sets
from cutlass_templates.bench.profile import kernel_counts, ours_among
from cutlass_templates.bench.reference import evaluate
from cutlass_templates.bench.stock import Stages
from cutlass_templates.bench.timer import measure
from cutlass_templates.runtime import driver
from cutlass_templates.space.cost import Work

#: The benchmarker captures its own CUDA graph, for every contender alike.
MAX_AUTOTUNE = "max-autotune-no-cudagraphs"
STOCK = ("eager", "compile", "max-autotune")
#: The relative error that a few roundings to bf16 add up to.
MAX_ERROR = 1e-2
ROUNDS = 15
COLUMNS = (*STOCK, "quack", "backend", "direct")
#: NVIDIA's figure for dense bf16 on an H100 SXM, 989 TFLOP/s, for each of its 132 SMs.
FLOP_PER_SM_US = 989e6 / 132

#: The suite's epilogues as a model would write them.
AS_WRITTEN: dict[str, Callable[..., torch.Tensor]] = {
    "gelu_tanh(acc + bias[n])": lambda a, b, c: F.gelu(torch.addmm(c, a, b), approximate="tanh"),
    "gelu(acc + bias[n])": lambda a, b, c: F.gelu(torch.addmm(c, a, b)),
    "acc + bias[n] + residual[m,n]": lambda a, b, c, residual: torch.addmm(c, a, b) + residual,
    "silu(gate) * up": lambda a, gate, up: F.silu(a @ gate) * (a @ up),
    "relu(acc) ** 2": lambda a, b: F.relu(a @ b) ** 2,
    "acc * 0.125": lambda a, b: a @ b * 0.125,
}


def contenders(problem: ct.GemmProblem) -> dict[str, Callable[..., torch.Tensor]]:
    general = Stages(problem)
    written = AS_WRITTEN.get(problem.epilogue or "", lambda *inputs: general(*inputs)[0])
    names = [each.name for each in problem.graph.inputs]
    operands = 1 + len(problem.graph.products)

    def direct(*inputs: torch.Tensor) -> torch.Tensor:
        named = dict(zip(names, inputs[operands:], strict=True))
        return ct.gemm(inputs[0], inputs[1:operands], problem.epilogue, **named)

    def compiled(**options: Any) -> Callable[..., torch.Tensor]:
        # Dynamo keeps its cache on the code object, so each contender gets its own.
        own = types.FunctionType(
            written.__code__.replace(), written.__globals__, closure=written.__closure__
        )
        return torch.compile(own, dynamic=False, **options)

    return {
        "eager": written,
        "compile": compiled(),
        "max-autotune": compiled(mode=MAX_AUTOTUNE),
        "backend": compiled(backend="cutlass", mode=MAX_AUTOTUNE),
        "direct": direct,
    }


def fp32_result(problem: ct.GemmProblem, inputs: list[torch.Tensor]) -> torch.Tensor:
    leaves = {each.name: x for each, x in zip(problem.inputs, inputs, strict=True)}
    for name, weight in zip(problem.graph.products, inputs[1:], strict=False):
        leaves[name] = inputs[0].float() @ weight.float()
    return evaluate(problem.graph, leaves, torch.float32)[0]


def roofline_us(problem: ct.GemmProblem) -> float:
    """The arithmetic at its peak rate, or each tensor crossing DRAM once, whichever is longer."""
    device, work = driver.resolve(None), Work.of(problem, 0)
    flop = 2 * work.products * math.prod(problem.sizes().values())
    return max(
        flop / (FLOP_PER_SM_US * device.sm_count), work.dram_bytes / (1000 * device.dram_gb_per_s)
    )


def run_case(row: dict[str, str]) -> dict[str, Any]:
    if row["op"] not in ("mm", "bmm"):
        raise ct.CantImplementError(f"there is no {row['op']} kernel")
    if row["dtype"] not in ("bf16", "fp16"):
        raise ct.CantImplementError(f"there is no {row['dtype']} kernel")
    sizes = {name: int(row[name]) for name in ("m", "n", "k", "batch")}
    problem = ct.GemmProblem(
        **sizes, **{k: row[k] for k in ("dtype", "layout", "epilogue", "out_dtype")}
    )
    torch.compiler.reset()
    sets = timing_sets(problem, torch.device("cuda", torch.cuda.current_device()))
    runs = contenders(problem)
    if quack := quack_contender(problem, sets):
        runs["quack"] = quack
    expected = fp32_result(problem, list(sets[0]))
    for name, run in runs.items():
        error = float((run(*sets[0]) - expected).norm() / expected.norm())
        if not error < MAX_ERROR:
            raise SystemExit(f"{row['name']}: {name} is wrong, with a relative error of {error}")
    del expected
    ours = ours_among(kernel_counts(lambda: runs["backend"](*sets[0])))

    times = measure(runs, sets, rounds=ROUNDS)
    stock = min(times[name] for name in STOCK)
    return {
        "group": row["group"],
        "name": row["name"],
        "us": {name: round(us, 2) for name, us in times.items()},
        "spread_us": {name: round(us.spread_us, 2) for name, us in times.items()},
        "backend_ratio": stock / times["backend"],
        "direct_ratio": stock / times["direct"],
        "quack_ratio": stock / times["quack"] if quack else None,
        "roofline_share": roofline_us(problem) / times["backend"],
        "backend_ran": ", ".join(ours) or "stock",
    }


def print_case(result: dict[str, Any]) -> None:
    times = (f"{result['us'][x]:.1f}" if x in result["us"] else "-" for x in COLUMNS)
    ratios = f"{result['backend_ratio']:9.2f}{result['direct_ratio']:7.2f}"
    print(
        f"{result['name']:<20}{''.join(f'{x:>13}' for x in times)}{ratios}"
        f"{result['roofline_share']:10.0%}  {result['backend_ran']}",
        flush=True,
    )


def print_group(group: str, cases: list[dict[str, Any]]) -> None:
    mean = statistics.geometric_mean
    ours = sum(each["backend_ran"] != "stock" for each in cases)
    line = f"{group}: {mean(x['backend_ratio'] for x in cases):.2f}x stock"
    if shared := [x["backend_ratio"] / x["quack_ratio"] for x in cases if x["quack_ratio"]]:
        line += f", {mean(shared):.2f}x QuACK on its {len(shared)}"
    print(f"{line}; {ours} of {len(cases)} case(s) ran on our kernels")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("only", nargs="*", help="groups or cases; the default is all")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    with Path(__file__).with_name("suite.csv").open() as file:
        rows = list(csv.DictReader(file))
    if unknown := set(args.only) - {row[key] for row in rows for key in ("group", "name")}:
        parser.error(f"the suite has no {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("there is no GPU to time on")

    setup = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    print(f"{setup}. Microseconds, then stock's time over ours.")
    print(
        f"{'case':<20}"
        + "".join(f"{x:>13}" for x in COLUMNS)
        + "  backend direct  roofline  backend ran"
    )
    results = []
    for row in rows:
        if args.only and not {row["group"], row["name"]} & set(args.only):
            continue
        try:
            result = run_case(row)
        except ct.CantImplementError as error:
            print(f"{row['name']:<20}skipped: {error}")
            continue
        results.append(result)
        print_case(result)
        if args.json:
            args.json.write_text(json.dumps({"setup": setup, "cases": results}, indent=2))
    for group in dict.fromkeys(each["group"] for each in results):
        print_group(group, [each for each in results if each["group"] == group])


if __name__ == "__main__":
    main()
