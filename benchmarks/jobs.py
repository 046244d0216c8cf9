"""Runs real jobs through `ct.compare`, each in a process of its own.

    python benchmarks/jobs.py [JOB ...] [--layers N] [--parallel N] [--cold] [--json FILE]

It needs transformers, timm, peft, diffusers and torchao.
"""

import argparse
import json
import os
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from apart import in_new_process
from turns import take_turns
from zoo import JOBS

import cutlass_templates as ct
from cutlass_templates.inductor.report import saved_us

#: Our error may be this many times the greatest of the other contenders'.
MAX_ERROR_RATIO = 1.5
#: Where random draws leave only torch.compile's results to compare with, we must be this near.
MAX_DISTANCE = 0.05
HEADINGS = (
    "job",
    "baseline µs",
    "ours µs",
    "speed",
    "by the report",
    "memory",
    "error",
    "on our kernels",
)


def error_ratio(runs: dict[str, dict[str, Any]]) -> float:
    """Our error over that of the others, for the worse of the outputs and the gradients."""
    ratios = []
    for kind in ("error", "gradient_error"):
        if (ours := runs["cutlass"][kind]) is not None:
            others = [run[kind] for name, run in runs.items() if name != "cutlass"]
            allowed = MAX_DISTANCE / MAX_ERROR_RATIO if None in others else max(others)
            ratios.append(ours / allowed if ours else 0.0)
    return max(ratios)


def run_job(name: str, layers: int, folder: Path, is_cold: bool) -> dict[str, Any]:
    for owner in ("CUTLASS_TEMPLATES", "TORCHINDUCTOR", "TRITON") * is_cold:
        os.environ[f"{owner}_CACHE_DIR"] = str(folder / name / owner.lower())
    take_turns(folder / "turn")
    model, kwargs = JOBS[name].on_gpu(layers)
    with JOBS[name].autocast():
        result = ct.compare(model, **kwargs)
    print(f"\n{name}", result, result.report, sep="\n", flush=True)
    runs = {k: asdict(v) | {"spread_us": v.time_us.spread_us} for k, v in result.runs.items()}
    return {
        "speedup": result.speedup,
        "reported_saving_us": saved_us(result.report),
        "baseline": result.baseline,
        "error_ratio": error_ratio(runs),
        "runs": runs,
        "breakdown_us": dict(result.breakdown_us),
        "report": [asdict(entry) for entry in result.report],
        "notes": result.notes,
    }


def table_row(name: str, result: dict[str, Any]) -> tuple[str, ...]:
    ours, baseline = (result["runs"][each] for each in ("cutlass", result["baseline"]))
    share = result["breakdown_us"]["our kernels"] / sum(result["breakdown_us"].values())
    return (
        f"`{name}`",
        *(f"{run['time_us']:.0f}" for run in (baseline, ours)),
        f"{result['speedup']:.2f}x",
        f"{baseline['time_us'] / (baseline['time_us'] - result['reported_saving_us']):.2f}x",
        f"{ours['peak_bytes'] / baseline['peak_bytes']:.2f}",
        f"{result['error_ratio']:.2f}",
        f"{share:.0%}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS)}; the default is all")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--parallel", type=int, default=1, help="jobs that compile side by side")
    parser.add_argument("--cold", action="store_true", help="start each job from empty caches")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    if unknown := set(args.jobs) - JOBS.keys():
        parser.error(f"there is no job {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("there is no GPU to run on")

    setup = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {args.layers} layers"
    print(setup, flush=True)
    results, failed = {}, []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.parallel) as threads:
        rest = (args.layers, Path(folder), args.cold)
        jobs = {threads.submit(in_new_process, run_job, x, *rest): x for x in args.jobs or JOBS}
        for job in as_completed(jobs):
            if error := job.exception():
                traceback.print_exception(error)
                failed.append(jobs[job])
                continue
            results[jobs[job]] = job.result()
            if args.json:
                args.json.write_text(json.dumps({"setup": setup, "jobs": results}, indent=2))
    rows = [table_row(name, results[name]) for name in JOBS if name in results]
    for row in (HEADINGS, ("---",) * len(HEADINGS), *rows):
        print(f"| {' | '.join(row)} |")
    failed += [k for k, v in results.items() if not v["error_ratio"] <= MAX_ERROR_RATIO]
    if failed:
        sys.exit(f"failed, or too far from the reference: {', '.join(failed)}")


if __name__ == "__main__":
    main()
