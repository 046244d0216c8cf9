"""Measures what we cost apart from the kernels themselves.

    python benchmarks/overheads.py [PART ...] [--json FILE]

nvcc       CPU-seconds to build one kernel. It needs no GPU.
quantized  the same, for a quantised weight.
batches    nvcc's time for kernels that are built in batches, over that for each alone. No GPU.
tuning     seconds to tune one GEMM, with an empty cache.
memory     GPU memory that compiling a large GEMM takes, over that of its operands and result.
host       microseconds of host time for a warm call, beside eager and the baseline.
"""

import argparse
import gc
import json
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.bench.profile import kernel_counts, ours_among
from cutlass_templates.build import batch
from cutlass_templates.build.nvcc import compile_cubin
from cutlass_templates.build.toolchain import find_toolchain
from cutlass_templates.codegen.families.registry import candidate_families
from cutlass_templates.spec.device import named_device

PROBLEMS = [
    ct.GemmProblem(4096, 5120, 2048),
    ct.GemmProblem(4096, 5120, 2048, epilogue="gelu(acc + bias[n]) + residual[m,n]"),
    ct.GemmProblem(24, 5120, 2048, epilogue="silu(gate) * up"),
    ct.GemmProblem(4096, 32001, 1024),
    ct.GemmProblem(1, 5120, 2048),
]
QUANTIZED_PROBLEMS = [
    ct.GemmProblem(m, n, 4096, epilogue=epilogue, _quantized=form)
    for m, n, epilogue in ((1, 1024, None), (48, 5120, "silu(gate) * up"), (2048, 5120, None))
    for form in ("uint4b8-tiled-g128-offsets", "int8-channel", "e2m1-g32-e8m0")
]
LARGE_SIZES = [(8192, 32000, 1024), (16, 128256, 4096)]
HOST_CALLS, HOST_ROUNDS = 200, 25


def used_s() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def nvcc(problems: Sequence[ct.GemmProblem] = PROBLEMS) -> dict[str, float]:
    toolchain, seconds = find_toolchain(), []
    for problem in problems:
        template = candidate_families(problem, named_device("h100"))
        for config in template.configs()[:3]:
            before = used_s()
            compile_cubin(template.generate(config).request._job, toolchain)
            seconds.append(used_s() - before)
    return {"median_cpu_s": statistics.median(seconds), "worst_cpu_s": max(seconds)}


def quantized() -> dict[str, float]:
    return nvcc(QUANTIZED_PROBLEMS)


def batches() -> dict[str, float]:
    toolchain, alone_s, together_s = find_toolchain(), 0.0, 0.0
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, CUTLASS_TEMPLATES_CACHE_DIR=cache),
    ):
        for problem in PROBLEMS:
            template = candidate_families(problem, named_device("h100"))
            jobs = [template.generate(x).request._job for x in template.configs()[: batch.MAX_JOBS]]
            start = used_s()
            built = dict(batch.build([x for x in jobs if batch.kind(x) == batch.kind(jobs[0])]))
            middle = used_s()
            for job in built:
                compile_cubin(job, toolchain)
            together_s, alone_s = together_s + middle - start, alone_s + used_s() - middle
    return {"alone_cpu_s": alone_s, "together_cpu_s": together_s, "ratio": together_s / alone_s}


def tuning() -> dict[str, float]:
    torch.ones(8, 8, device="cuda").double().square().sum().item()
    result: dict[str, float] = {"cores": len(os.sched_getaffinity(0))}
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, CUTLASS_TEMPLATES_CACHE_DIR=cache),
    ):
        for problem in PROBLEMS:
            start = time.perf_counter()
            ct.autotune(problem, verbose=False)
            result[str(problem)] = time.perf_counter() - start
    return result


@torch.no_grad()
def memory() -> dict[str, float]:
    result = {}
    for m, n, k in LARGE_SIZES:
        x, weight = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
        gc.collect()  # what is freed during the compilation would lower its peak
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, CUTLASS_TEMPLATES_CACHE_DIR=cache),
        ):
            y = torch.compile(lambda a, w: F.linear(a, w), backend="cutlass", dynamic=False)(
                x, weight
            )
        added_bytes = torch.cuda.max_memory_allocated() - before
        result[f"{m}x{n}x{k}"] = added_bytes / (x.nbytes + weight.nbytes + y.nbytes)
    return result


@torch.no_grad()
def host() -> dict[str, float]:
    """The GEMM is so small that the GPU keeps up, and the calls never wait for it."""
    x, weight = (torch.randn(m, 256, device="cuda", dtype=torch.bfloat16) for m in (16, 256))
    transposed = weight.T
    ours = torch.compile(lambda a, w: F.linear(a, w).relu(), backend="cutlass")
    baseline = torch.compile(lambda a, w: F.linear(a, w).relu())
    calls = {
        "F.linear": lambda: F.linear(x, weight),
        "ct.gemm": lambda: ct.gemm(x, transposed),
        "compiled, baseline": lambda: baseline(x, weight),
        "compiled, ours": lambda: ours(x, weight),
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(HOST_ROUNDS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            before = time.perf_counter()
            for _ in range(HOST_CALLS):
                call()
            samples[name].append(1e6 * (time.perf_counter() - before) / HOST_CALLS)
    launches = ours_among(kernel_counts(calls["compiled, ours"])).total()
    return {k: statistics.median(v) for k, v in samples.items()} | {"our launches": launches}


WITHOUT_GPU = {"nvcc": nvcc, "quantized": quantized, "batches": batches}
PARTS = WITHOUT_GPU | {"tuning": tuning, "memory": memory, "host": host}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="the default is all")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    if set(args.parts or PARTS) - WITHOUT_GPU.keys() and not torch.cuda.is_available():
        parser.error(
            f"there is no GPU, and only these parts run without one: {', '.join(WITHOUT_GPU)}"
        )

    results = {}
    for name in args.parts or PARTS:
        results[name] = PARTS[name]()
        print(name, *(f"  {k}: {v:.3g}" for k, v in results[name].items()), sep="\n", flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
