"""A CuTe DSL kernel of your own, checked against torch and tuned at its first call.

It computes `y += alpha * x`. Run it twice: the second run finds the winner on disk.
"""

import cutlass
import torch
from cutlass import cute
from cutlass.cute.runtime import from_dlpack

import cutlass_templates as ct
from cutlass_templates import testing

COUNT = 2**22 + 5


@cute.kernel
def axpy_kernel(
    x: cute.Tensor, y: cute.Tensor, alpha: cutlass.Float32, per_thread: cutlass.Constexpr[int]
) -> None:
    threads = cute.arch.block_dim()[0]
    first = cute.arch.block_idx()[0] * threads * per_thread + cute.arch.thread_idx()[0]
    for step in cutlass.range_constexpr(per_thread):
        index = first + step * threads
        if index < cute.size(x):
            y[index] += alpha * x[index]


@cute.jit
def launch_axpy(
    x: cute.Tensor,
    y: cute.Tensor,
    alpha: cutlass.Float32,
    threads: cutlass.Constexpr[int],
    per_thread: cutlass.Constexpr[int],
) -> None:
    if cutlass.const_expr(threads > 1024):
        raise ct.CantImplementError("a CTA has at most 1024 threads")
    ctas = cute.ceil_div(cute.size(x), threads * per_thread)
    axpy_kernel(x, y, alpha, per_thread).launch(grid=(ctas, 1, 1), block=(threads, 1, 1))


def in_torch(x: torch.Tensor, y: torch.Tensor, alpha: float) -> None:
    y += alpha * x


axpy = testing.autotune_jit(
    {"threads": [32, 256, 2048], "per_thread": [1, 4]}, update_on_change=["x"], reference=in_torch
)(launch_axpy)


def main() -> None:
    if not torch.cuda.is_available():
        x = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (COUNT,))
        cute.compile(launch_axpy, x, x, 2.0, 256, 4, options="--gpu-arch sm_90a")
        print("No GPU, so the kernel is compiled but not run.")
        return

    x, y = torch.randn(2, COUNT, device="cuda").unbind()
    expected = y + 2 * x
    arguments = testing.JitArguments(from_dlpack(x), from_dlpack(y), 2.0)
    axpy(*arguments.args)  # tuning ran it many times, and y is updated once all the same
    print(f"It differs from torch by at most {(y - expected).abs().max():.1e}.")
    print(f"One call takes {testing.benchmark(axpy, kernel_arguments=arguments):.1f} us.")


if __name__ == "__main__":
    main()
