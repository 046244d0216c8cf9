"""Times fp64 D = alpha A B + C on CuPy arrays with NVBench, for A of N x R and B of R x N.

It needs `cupy` and `cuda-bench`, and takes NVBench's own options, such as `-b ours -a R=64`.
Everything is built and tuned before it is timed. `both_timers` holds our own benchmarker to
NVBench: its column "Our timer" should agree with NVBench's "GPU Time".
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import cupy
import torch
from cuda import bench

import cutlass_templates as ct
from cutlass_templates.bench.timer import REPLAY_US, measure, set_count, tensor_bytes
from cutlass_templates.runtime import driver

AXES = {"R": [16, 64, 256], "N": [256, 512, 1024, 2048]}
ALPHA = 0.01
EPILOGUE = "alpha * acc + c[m,n]"

#: From A, B, C, D and alpha to a function that queues the work on a CuPy stream.
Contender = Callable[[Any, Any, Any, Any, float], Callable[[Any], object]]


def ours(a: Any, b: Any, c: Any, d: Any, alpha: float) -> Callable[[Any], object]:
    return lambda stream: ct.gemm(a, b, EPILOGUE, alpha=alpha, c=c, out=d, stream=stream)


def cublas(a: Any, b: Any, c: Any, d: Any, alpha: float) -> Callable[[Any], object]:
    """cuBLAS adds to its output, so a D apart from C costs it a copy."""
    a, b, c, d = map(torch.from_dlpack, (a, b, c, d))

    def run(stream: Any) -> None:
        with driver.on_stream(stream.ptr, a.device):
            torch.addmm(c, a, b, alpha=alpha, out=d)

    return run


def cutlass_cppgen(a: Any, b: Any, c: Any, d: Any, alpha: float) -> Callable[[Any], object]:
    import cutlass_cppgen as cppgen
    from cuda.bindings.driver import CUstream

    plan = cppgen.op.Gemm(element=cppgen.DataType.f64, layout=cppgen.LayoutType.RowMajor)
    return lambda stream: plan.run(
        a, b, c, d, alpha=alpha, beta=1.0, sync=False, stream=CUstream(stream.ptr)
    )


def setup(state: bench.State) -> tuple[Any, list[Any], float]:
    """NVBench's stream, then A, B, C and D, then alpha."""
    r, n = state.get_int64("R"), state.get_int64("N")
    with cupy.cuda.ExternalStream(state.get_stream().addressof()) as stream:
        random = cupy.random.default_rng(0)
        a, b, c = (random.standard_normal(shape) for shape in ((n, r), (r, n), (n, n)))
        return stream, [a, b, c, cupy.full_like(c, cupy.nan)], state.get_float64("alpha")


def benchmark_of(contender: Contender) -> Callable[[bench.State], None]:
    def run(state: bench.State) -> None:
        stream, (a, b, c, d), alpha = setup(state)
        with stream:
            try:
                launch = contender(a, b, c, d, alpha)
                launch(stream)
            except Exception as error:
                if contender is not cutlass_cppgen:
                    raise
                state.skip(f"it does not run here: {type(error).__name__}: {error}"[:200])
                return
            cupy.testing.assert_allclose(d, alpha * (a @ b) + c, rtol=0, atol=1e-12)
            state.add_global_memory_reads(a.nbytes + b.nbytes + c.nbytes)
            state.add_global_memory_writes(d.nbytes)
            state.exec(lambda _: launch(stream), batched=False)  # a batch would time Python

    return run


def both_timers(state: bench.State) -> None:
    """NVBench times a graph of calls that cycle through cold inputs, as our own timer does."""
    stream, arrays, alpha = setup(state)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        tensors = [torch.from_dlpack(each) for each in arrays]
        count = set_count(tensor_bytes(tensors), driver.resolve(None).l2_bytes)
        sets = [[each.clone() for each in tensors] for _ in range(count)]

        def call(a: Any, b: Any, c: Any, d: Any) -> None:
            ct.gemm(a, b, EPILOGUE, alpha=alpha, c=c, out=d)

        own_us = measure({"ours": call}, sets)["ours"]
        calls = count * math.ceil(REPLAY_US / (own_us * count))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for i in range(calls):
                call(*sets[i % count])
        state.add_summary("Calls", calls)
        state.add_summary("Our timer, us", round(calls * own_us, 1))
        state.exec(lambda _: graph.replay(), batched=False)


def main() -> None:
    benchmarks = {each.__name__: benchmark_of(each) for each in (ours, cublas, cutlass_cppgen)}
    for name, function in {**benchmarks, "both_timers": both_timers}.items():
        registered = bench.register(function)
        registered.set_name(name)
        for axis, values in AXES.items():
            registered.add_int64_axis(axis, values)
        registered.add_float64_axis("alpha", [ALPHA])
    bench.run_all_benchmarks(sys.argv)


if __name__ == "__main__":
    main()
