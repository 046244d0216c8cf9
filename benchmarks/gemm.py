"""Runs the cases of suite.csv beside the baseline, interleaved in one run.

    python benchmarks/gemm.py [GROUP_OR_CASE ...] [--json FILE]

The baseline is the fastest of eager, torch.compile, max-autotune and `other`: addmm for fp64 and
the dense product for a sparse weight. `backend` is torch.compile on our backend, and `direct` is
ct.gemm or its sibling. QuACK joins in when it is installed. Every result is checked before it is
timed. `chart.py` draws the JSON.
"""

import argparse
import csv
import json
import math
import statistics
import types
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import formats
import torch
import torch.nn.functional as F
from apart import in_new_process
from quack_rival import quack_contender

import cutlass_templates as ct
from cutlass_templates.bench.evaluation import evaluate
from cutlass_templates.bench.inputs import timing_sets
from cutlass_templates.bench.library_calls import LibraryCalls, precision_of
from cutlass_templates.bench.profile import kernel_counts, ours_among
from cutlass_templates.bench.timer import measure, tensor_bytes
from cutlass_templates.runtime import driver
from cutlass_templates.spec.dtypes import FP8
from cutlass_templates.workload.row import from_fields

#: The benchmarker captures its own CUDA graph, for every contender alike.
MAX_AUTOTUNE = "max-autotune-no-cudagraphs"
BASELINES = ("eager", "compile", "max-autotune", "other")
#: The relative error that a few roundings to bf16 add up to.
MAX_ERROR = 1e-2
MAX_ERRORS = {"fp64": 1e-14, "tf32": 1e-3}
ROUNDS = 15
COLUMNS = (*BASELINES, "quack", "backend", "direct")
#: NVIDIA's figure for dense bf16 on an H100 SXM, 989 TFLOP/s, for each of its 132 SMs.
FLOP_PER_SM_US = 989e6 / 132
#: The peak rates of the other types, as multiples of that.
RATES = {"e4m3": 2, "int8": 2, "tf32": 0.5, "fp64": 67 / 989}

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
    general = LibraryCalls(problem)
    written = AS_WRITTEN.get(problem.epilogue or "", lambda *inputs: general(*inputs)[0])
    written = formats.AS_WRITTEN.get((problem.form, problem.epilogue), written)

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
        "direct": formats.direct(problem),
    }


def precise_result(problem: ct.GemmProblem, inputs: list[Any]) -> torch.Tensor:
    """In fp32, or in fp64 where that is the problem's type or fp32 is being rounded."""
    dtype = torch.float64 if problem.dtype in ("fp64", "tf32") else torch.float32
    leaves = {each.name: x for each, x in zip(problem.inputs, inputs, strict=True)}
    a = inputs[0].to(dtype)
    for name, weight in zip(problem.graph.products, inputs[1:], strict=False):
        weight = (weight.to_dense() if problem.sparse else weight).to(dtype)
        if problem.grouped:
            groups = a.tensor_split(leaves["offsets"].tolist()[:-1])
            leaves[name] = torch.cat([x @ w for x, w in zip(groups, weight, strict=True)])
        else:
            leaves[name] = a @ weight
    return evaluate(problem.graph, leaves, dtype)[0]


def roofline_us(problem: ct.GemmProblem, tensors: list[Any]) -> float:
    """The arithmetic at its peak rate, or each tensor crossing DRAM once, whichever is longer."""
    device, sizes = driver.resolve(None), problem.sizes()
    flop = 2 * len(problem.graph.products) * math.prod(sizes.values())
    flop /= sizes["batch"] if problem.grouped else 1
    rate = FLOP_PER_SM_US * RATES.get(problem.dtype, 1) * (2 if problem.sparse else 1)
    dram_us = tensor_bytes(tensors) / (1000 * device.dram_gb_per_s)
    return max(flop / (rate * device.sm_count), dram_us)


def problem_of(row: dict[str, str]) -> ct.GemmProblem:
    """The fp8 cases use fast accumulation, on both sides."""
    return replace(from_fields(row).problem(), fast_accum=row["dtype"] in FP8)


@torch.no_grad()
def run_case(row: dict[str, str]) -> dict[str, Any]:
    """In the benchmarker's grad mode, or Dynamo would compile the timed code apart."""
    problem = problem_of(row)
    with precision_of(problem):
        return _run_case(row, problem)


def _run_case(row: dict[str, str], problem: ct.GemmProblem) -> dict[str, Any]:
    sets = timing_sets(problem, torch.device("cuda", torch.cuda.current_device()))
    runs = formats.with_others(problem, contenders(problem), sets)
    if quack := quack_contender(problem, sets):
        runs["quack"] = quack
    expected = precise_result(problem, list(sets[0]))
    for name, run in runs.items():
        error = float((run(*sets[0]) - expected).norm() / expected.norm())
        if not error < MAX_ERRORS.get(problem.dtype, MAX_ERROR):
            raise SystemExit(f"{row['name']}: {name} is wrong, with a relative error of {error}")
    del expected
    ours = ours_among(kernel_counts(lambda: runs["backend"](*sets[0])))

    times = measure(runs, sets, rounds=ROUNDS)
    baseline = min(times[name] for name in BASELINES if name in times)
    return {
        "group": row["group"],
        "name": row["name"],
        "us": {name: round(us, 2) for name, us in times.items()},
        "spread_us": {name: round(us.spread_us, 2) for name, us in times.items()},
        "backend_ratio": baseline / times["backend"],
        "direct_ratio": baseline / times["direct"],
        "quack_ratio": baseline / times["quack"] if quack else None,
        "roofline_share": roofline_us(problem, [*sets[0], runs["direct"](*sets[0])])
        / times["backend"],
        "backend_ran": ", ".join(ours) or "baseline",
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
    ours = sum(each["backend_ran"] != "baseline" for each in cases)
    line = f"{group}: {mean(x['backend_ratio'] for x in cases):.2f}x the baseline"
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
    print(f"{setup}. Microseconds, then the baseline's time over ours.")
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
            result = in_new_process(run_case, row)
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
