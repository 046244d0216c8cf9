"""The DSL kernel beside the C++ one, and `testing.benchmark` beside a kernel of known length.

    python benchmarks/dsl.py [CASE ...] [--effort fast]

Each family is tuned alone, which checks its winner. The winners are then timed in turn.
"""

import argparse
import csv
import ctypes
from pathlib import Path

import torch
from cuda.bindings import driver as cu

import cutlass_templates as ct
from cutlass_templates import testing
from cutlass_templates.bench.inputs import timing_sets
from cutlass_templates.bench.timer import measure
from cutlass_templates.codegen.families.dsl import CuteDSLGemmTemplate
from cutlass_templates.codegen.families.hopper import CuteGemmTemplate
from cutlass_templates.runtime import driver
from cutlass_templates.tune.gpu_benchmarker import contender

CASES = ("gpt2_up", "llama8b_qkv_8k")
FAMILIES = {"C++": CuteGemmTemplate, "DSL": CuteDSLGemmTemplate}
ROUNDS = 21
SPINS_US = (20, 100, 1000)

SPIN = """
.version 7.0
.target sm_75
.address_size 64
.visible .entry spin(.param .u64 length_ns) {
  .reg .u64 end, now;
  .reg .pred early;
  ld.param.u64 end, [length_ns];
  mov.u64 now, %globaltimer;
  add.u64 end, end, now;
AGAIN:
  mov.u64 now, %globaltimer;
  setp.lt.u64 early, now, end;
  @early bra AGAIN;
  ret;
}
"""


def spin(length_us: int) -> None:
    """Keeps the current stream busy for that long, by the GPU's own clock."""
    function = driver.ptx_function(SPIN, "spin", torch.cuda.current_device())
    stream = torch.cuda.current_stream().cuda_stream
    arguments = ((1000 * length_us,), (ctypes.c_uint64,))
    driver.check(cu.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, arguments, 0), "spin")


def problem_of(name: str) -> ct.GemmProblem:
    with Path(__file__).with_name("suite.csv").open() as file:
        rows = {row["name"]: row for row in csv.DictReader(file)}
    if name not in rows:
        raise SystemExit(f"suite.csv has no case {name!r}")
    m, n, k, batch = (int(rows[name][size]) for size in ("m", "n", "k", "batch"))
    dtype, layout, epilogue = (rows[name][field] for field in ("dtype", "layout", "epilogue"))
    return ct.GemmProblem(m, n, k, dtype, layout, epilogue, batch=batch)


def compare_families(name: str, effort: str) -> None:
    problem = problem_of(name)
    winners = {
        family: ct.autotune(template(problem), effort=effort, verbose=False).winner
        for family, template in FAMILIES.items()
    }
    sets = timing_sets(problem, torch.device("cuda", torch.cuda.current_device()))
    us = measure({family: contender(x) for family, x in winners.items()}, sets, rounds=ROUNDS)
    times = ", ".join(f"{us[family]:.1f} us ({x.config})" for family, x in winners.items())
    print(f"{name}: the DSL runs at {us['C++'] / us['DSL']:.3f}x the C++ kernel; {times}")


def time_spins() -> None:
    for length_us in SPINS_US:
        options = {"kernel_arguments": testing.JitArguments(length_us), "iterations": 30}
        plain = testing.benchmark(spin, **options)
        graph = testing.benchmark(spin, stream=torch.cuda.Stream(), use_cuda_graphs=True, **options)
        print(f"a spin of {length_us} us reads {plain:.2f} us, and {graph:.2f} us in a graph")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--effort", default="fast")
    options = parser.parse_args()
    time_spins()
    for name in options.cases:
        compare_families(name, options.effort)


if __name__ == "__main__":
    main()
