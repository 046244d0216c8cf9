"""`benchmark`: the benchmarker, for any function that launches GPU work."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cutlass_templates.bench import timer
from cutlass_templates.bench.timer import Timing
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime import driver
from cutlass_templates.runtime.hardware import HardwareInfo
from cutlass_templates.spec.launch import ceil_div
from cutlass_templates.testing.arguments import (
    JitArguments,
    require_arguments,
    require_count,
    streams_in,
    tensors_in,
)


def device_for(arguments: JitArguments, stream: Any = None) -> torch.device:
    """That of the stream or of the first torch tensor on a GPU, or else the current one."""
    current = torch.device("cuda", driver.current_index())
    if isinstance(stream, torch.cuda.Stream):
        return stream.device
    on_gpu = (x.device for x in tensors_in(arguments) if isinstance(x, torch.Tensor) and x.is_cuda)
    return next(on_gpu, current)


@contextlib.contextmanager
def launching_on(stream: Any, arguments: JitArguments) -> Iterator[None]:
    """Makes the stream torch's current one, with the GPU idle before and after."""
    device = device_for(arguments, stream)
    with torch.cuda.device(device):
        handle = driver.stream_handle(torch.cuda.current_stream() if stream is None else stream)
        timer.refuse_capture()
        with driver.on_stream(stream if handle is None else handle, device):
            timer.refuse_capture()
            given, named = torch.cuda.current_stream().cuda_stream, streams_in(arguments)
            if named and given not in named:
                raise InvalidInputError(
                    f"the kernel's arguments name the stream {named[0]:#x}, but it is to be timed "
                    f"on another, {given:#x}. Pass the kernel's stream as `stream`."
                )
            torch.cuda.synchronize()
            try:
                yield
            except BaseException:
                with contextlib.suppress(RuntimeError):  # a fault would hide its own report
                    torch.cuda.synchronize()
                raise
            torch.cuda.synchronize()


def require_iterations(warmup_iterations: int, iterations: int) -> None:
    require_count("warmup_iterations", warmup_iterations, 0)
    require_count("iterations", iterations, 1)


def benchmark(
    callable: Callable[..., Any],
    *,
    warmup_iterations: int = 10,
    iterations: int = 100,
    stream: Any = None,
    kernel_arguments: JitArguments | None = None,
    workspace_generator: Callable[[], JitArguments] | None = None,
    workspace_count: int = 1,
    use_cuda_graphs: bool = False,
) -> Timing:
    """The GPU's time for one call, in microseconds.

    It is a float, the median, which also has `spread_us` and `samples_us`.

    Args:
        callable: Launches the work on `stream`.
        stream: A torch stream, a `CUstream` or a handle. The default is torch's current stream.
        kernel_arguments: The arguments of every call.
        workspace_generator: Makes the arguments instead. The calls cycle through
            `workspace_count` sets of them, so that each finds L2 cold.
        use_cuda_graphs: Time a graph of the calls. The default stream cannot be captured.
    """
    require_iterations(warmup_iterations, iterations)
    require_count("workspace_count", workspace_count, 1)
    if workspace_generator is not None:
        name = "what workspace_generator returns"
        sets = [require_arguments(name, workspace_generator()) for _ in range(workspace_count)]
    elif workspace_count > 1:
        raise InvalidInputError("a workspace_count above 1 needs a workspace_generator")
    else:
        given = JitArguments() if kernel_arguments is None else kernel_arguments
        sets = [require_arguments("kernel_arguments", given)]
    turns = itertools.cycle(sets)

    def call() -> None:
        arguments = next(turns)
        callable(*arguments.args, **arguments.kwargs)

    with launching_on(stream, sets[0]):
        if not use_cuda_graphs:
            if not (found := timer.measure_calls({call: call}, warmup_iterations, iterations)):
                raise InvalidInputError(timer.NO_WORK)
            return found[call]
        if not torch.cuda.current_stream().cuda_stream:
            raise InvalidInputError(
                "a CUDA graph cannot be captured on the default stream; pass another as `stream`"
            )
        return timer.measure_graph(call, warmup_iterations, iterations)


def get_workspace_count(one_workspace_bytes: int, warmup_iterations: int, iterations: int) -> int:
    """Enough workspaces to fill the current GPU's L2 three times, and no more than the calls."""
    require_count("one_workspace_bytes", one_workspace_bytes, 0)
    require_count("warmup_iterations", warmup_iterations, 0)
    require_count("iterations", iterations, 0)
    l2_bytes = HardwareInfo(driver.current_index()).get_l2_cache_size_in_bytes()
    enough = ceil_div(timer.L2_FILLS * l2_bytes, max(1, one_workspace_bytes))
    return max(1, min(enough, warmup_iterations + iterations))
