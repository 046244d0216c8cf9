"""The one benchmarker: CUDA events around work that is already queued, with contenders in turn."""

import contextlib
import math
import random
import statistics
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import torch
from cuda.bindings import driver as cu

from cutlass_templates import log
from cutlass_templates.bench.drift import levelled
from cutlass_templates.bench.gate import held_back
from cutlass_templates.bench.interruptions import uninterrupted
from cutlass_templates.errors import DeviceError, InvalidInputError
from cutlass_templates.runtime import driver

_Key = TypeVar("_Key")

L2_FILLS = 3  # inputs are cold once this many times the L2 has passed since their last use
MAX_SETS = 64
MAX_CALLS = 128
REPLAY_US = 1000  # long enough that the start of a graph, a few microseconds, does not show
WARMUP_MS = 100  # early samples run at boost clocks
BATCH_CALLS = 10  # enough that the two events, about two microseconds, hardly show
REPLAYS = 5
STEP_ROUNDS, STEP_MS = 41, 2000  # a model is timed for whichever of these is less
_EMPTY_PAIR_US = 5  # the most that two events take with nothing between them
_LEAST_CALL_US = 0.25  # far less than any kernel takes of its stream
NO_WORK = (
    "there is nothing to time: no work went to the stream. "
    "If a kernel was launched, it was on another stream."
)

_lock = threading.RLock()


@contextlib.contextmanager
def gpu_lock() -> Iterator[None]:
    """Two threads that timed at once would each measure the other.

    A backward pass stays on the holder's thread. On autograd's own, one that had to tune would wait
    for the lock, and the holder for it.
    """
    with _lock, torch.autograd.set_multithreading_enabled(False):
        yield


class Timing(float):
    """The median time of one call in microseconds, with the samples behind it."""

    samples_us: tuple[float, ...]

    def __new__(cls, samples_us: Sequence[float]) -> "Timing":
        broken = any(map(math.isnan, samples_us))
        self = super().__new__(cls, math.nan if broken else statistics.median(samples_us))
        self.samples_us = tuple(samples_us)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Timing, (self.samples_us,)

    @property
    def median_us(self) -> float:
        return float(self)

    @property
    def spread_us(self) -> float:
        """The interquartile range."""
        if len(self.samples_us) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.samples_us, n=4, method="inclusive")
        return high - low


def require_time(time: float) -> float:
    if not 0 < time < math.inf:
        raise DeviceError(f"the timer gave a time of {float(time)}, which no kernel takes")
    return time


def tensor_bytes(values: Sequence[Any]) -> int:
    return sum(x.numel() * x.element_size() for x in values if isinstance(x, torch.Tensor))


def set_count(set_bytes: int, l2_bytes: int) -> int:
    """How many sets of inputs to cycle through."""
    return min(MAX_SETS, math.ceil(L2_FILLS * l2_bytes / max(set_bytes, 1)))


@cache
def _capture_stream(index: int) -> torch.cuda.Stream:
    """One for the process, since cuBLAS keeps a workspace for each stream that it has seen.

    It is not from torch's pool, which would hand the same stream to the user too.
    """
    with driver.pushed_context(index):
        made = cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
    return torch.cuda.ExternalStream(int(driver.check(made, "make a stream")), index)


@contextlib.contextmanager
def _on_capture_stream(index: int) -> Iterator[torch.cuda.Stream]:
    stream, caller = _capture_stream(index), torch.cuda.current_stream(index)
    stream.wait_stream(caller)
    try:
        with torch.cuda.device(index), torch.cuda.stream(stream), torch.no_grad():
            yield stream
    finally:
        caller.wait_stream(stream)


def _cycle(run: Callable[..., Any], sets: Sequence[Sequence[Any]], calls: int) -> None:
    held: deque[Any] = deque(maxlen=len(sets) - 1)  # so that the outputs' addresses cycle too
    for call in range(calls):
        held.append(run(*sets[call % len(sets)]))


def _end_capture(graph: torch.cuda.CUDAGraph) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        graph.capture_end()


def _capture(
    run: Callable[..., Any], sets: Sequence[Sequence[Any]], calls: int, pool: Any
) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    try:
        graph.capture_begin(pool, capture_error_mode="thread_local")
        _cycle(run, sets, calls)
        stream = torch.cuda.current_stream().cuda_stream
        captured = driver.check(cu.cuStreamGetCaptureInfo(stream), "inspect a capture")[2]
        nodes = driver.check(cu.cuGraphGetNodes(captured), "count a graph's nodes")[1]
        _end_capture(graph)
    except BaseException:  # Ctrl-C may come between any two of these steps
        if torch.cuda.is_current_stream_capturing():
            with contextlib.suppress(RuntimeError):
                _end_capture(graph)
        raise
    if not nodes:
        raise InvalidInputError(NO_WORK)
    return graph


class _Uncaptured:
    """Stands in for a graph. The stream waits until all is queued, so no host time is counted."""

    def __init__(
        self, run: Callable[..., Any], sets: Sequence[Sequence[Any]], calls: int, _pool: Any
    ) -> None:
        self.replay = partial(_cycle, run, sets, calls)


def _timed_held(queue: Callable[[], Any]) -> Callable[[], float]:
    """The stream starts only once all the work is queued, so no host time is counted."""
    with held_back():
        return _timed(queue)


def _in_rounds(
    keys: Iterable[_Key], rounds: int, sample: Callable[[_Key], Callable[[], float]]
) -> dict[_Key, list[Callable[[], float]]]:
    """In an order that changes each round. Nothing waits, so the host stays ahead of the GPU."""
    order, shuffler = list(keys), random.Random(0)
    pending: dict[_Key, list[Callable[[], float]]] = {key: [] for key in order}
    for _ in range(rounds):
        for key in order:
            pending[key].append(sample(key))
        shuffler.shuffle(order)
    return pending


def _timed(queue: Callable[[], Any]) -> Callable[[], float]:
    """Queues some work. The result waits for it, and gives its microseconds."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    queue()
    end.record()

    def elapsed_us() -> float:
        end.synchronize()
        return 1000 * float(start.elapsed_time(end))

    return elapsed_us


def refuse_capture(index: int | None = None) -> None:
    if driver.is_capturing(index):
        raise InvalidInputError("nothing can be timed while a CUDA graph is being captured")


def measure(
    contenders: Mapping[_Key, Callable[..., Any]],
    sets: Sequence[Sequence[Any]],
    *,
    rounds: int = 9,
    warmup_ms: float = WARMUP_MS,
    may_capture: bool = True,
) -> dict[_Key, Timing]:
    """Times `contender(*inputs)` for each contender, on the same sets of inputs.

    Each is captured in a graph that cycles through the sets, so no host time is counted. The
    graphs are replayed in turn, in an order that changes each round, so that none always runs
    in the heat of another. Sets too small to overflow L2 are flushed from it before each replay.
    """
    index = next(x.device.index for x in sets[0] if isinstance(x, torch.Tensor) and x.is_cuda)
    refuse_capture(index)
    record = _capture if may_capture else _Uncaptured
    l2_bytes = driver.describe(index).l2_bytes
    log.counters["benchmarked"] += len(contenders)

    with gpu_lock(), _on_capture_stream(index):
        pool = torch.cuda.graph_pool_handle()
        probes = {}
        for key, run in contenders.items():
            result = run(*sets[0])  # loads, tunes and allocates outside the capture
            result_bytes = tensor_bytes(result if isinstance(result, list | tuple) else [result])
            del result
            probes[key] = record(run, sets, len(sets), pool)
        cycle_bytes = len(sets) * (tensor_bytes(sets[0]) + result_bytes)

        flush = None
        if cycle_bytes < 2 * l2_bytes:
            flush = torch.empty(L2_FILLS * l2_bytes // 4, dtype=torch.float32, device=index)
        graphs, calls = {}, {}
        replay_us = 0.0
        for key, probe in probes.items():
            probe.replay()  # a graph's first launch also uploads it
            cycle_us = min(_timed_held(probe.replay)() for _ in range(2))  # one may be interrupted
            most = 1 if flush is not None else max(1, MAX_CALLS // len(sets))
            cycles = min(most, math.ceil(REPLAY_US / require_time(cycle_us)))
            calls[key] = cycles * len(sets)
            graphs[key] = record(contenders[key], sets, calls[key], pool) if cycles > 1 else probe
            replay_us += cycles * cycle_us

        def sample(key: _Key) -> Callable[[], float]:
            if flush is not None:
                flush.sum()  # reading evicts, and leaves no dirty lines to write back
            return _timed_held(graphs[key].replay)

        def retake(key: _Key) -> float:
            """Alone in its queue, a replay starts early in one of our time slices."""
            return sample(key)() / calls[key]

        for _ in range(max(1, min(100, round(1000 * warmup_ms / replay_us)))):
            for graph in graphs.values():
                graph.replay()
        pending = _in_rounds(graphs, rounds, sample)
        samples = {key: [us() / calls[key] for us in each] for key, each in pending.items()}
        return {key: Timing(us) for key, us in levelled(uninterrupted(samples, retake)).items()}


def _repeat(call: Callable[[], Any], count: int) -> None:
    for _ in range(count):
        call()


def _held_us(queue: Callable[[], Any]) -> float:
    return _timed_held(queue)()


def measure_calls(
    contenders: Mapping[_Key, Callable[[], Any]], warmup_calls: int, calls: int
) -> dict[_Key, Timing]:
    """Times functions that cannot be captured, in turn, on the current stream.

    A sample is the mean of a batch of about BATCH_CALLS calls. One that gave the stream no work
    is left out of the result.
    """
    refuse_capture()
    log.counters["benchmarked"] += len(contenders)
    batches = max(1, calls // BATCH_CALLS)
    samples: dict[_Key, list[float]] = {key: [] for key in contenders}
    with gpu_lock():
        empty_us = min(_EMPTY_PAIR_US, *(_held_us(lambda: None) for _ in range(3)))
        for call in contenders.values():
            _repeat(call, warmup_calls)
        order = list(contenders)
        for batch in range(batches):
            count = (calls + batch) // batches
            for key in order:
                samples[key].append(_held_us(partial(_repeat, contenders[key], count)) / count)
            order = order[1:] + order[:1]
    idle_us = empty_us / (calls // batches) + _LEAST_CALL_US
    return {key: us for key, each in samples.items() if (us := Timing(each)) > idle_us}


def capture_steps(
    steps: Mapping[_Key, Callable[[], Any]], reset: Callable[[], None]
) -> dict[_Key, Callable[[], Any]]:
    """For each step of a model, the replay of its CUDA graph. `reset` undoes what a step writes."""
    refuse_capture()
    replays: dict[_Key, Callable[[], Any]] = {}
    with gpu_lock(), _on_capture_stream(driver.current_index()):
        pool = torch.cuda.graph_pool_handle()
        for key, step in steps.items():
            reset()
            step()  # libraries set up for a new stream outside the capture
            replays[key] = _capture(step, [()], 1, pool).replay
    return replays


def measure_steps(
    steps: Mapping[_Key, Callable[[], Any]], reset: Callable[[], None], *, are_graphs: bool
) -> dict[_Key, Timing]:
    """Times a model's steps in turn, each after `reset`. The host counts unless they are graphs."""
    if not steps:
        return {}

    def sample(key: _Key) -> Callable[[], float]:
        reset()
        if are_graphs:
            return _timed_held(steps[key])
        torch.cuda.current_stream().synchronize()
        return _timed(steps[key])

    with gpu_lock():
        round_us = require_time(sum(sample(key)() for key in steps))
        warmups = min(MAX_CALLS, math.ceil(1000 * WARMUP_MS / round_us))
        rounds = min(STEP_ROUNDS, max(REPLAYS, round(1000 * STEP_MS / round_us)))
        pending = _in_rounds(steps, warmups + rounds, sample)
        samples = {key: [us() for us in each[warmups:]] for key, each in pending.items()}
        samples = uninterrupted(samples, lambda key: sample(key)())
    return {key: Timing(us) for key, us in levelled(samples).items()}


def measure_graph(call: Callable[[], Any], warmup_calls: int, calls: int) -> Timing:
    """Times a graph of that many calls, which is captured on the current stream."""
    refuse_capture()
    log.counters["benchmarked"] += 1
    with gpu_lock():
        _repeat(call, max(1, warmup_calls))  # loads, tunes and allocates outside the capture
        graph = _capture(call, [()], calls, None)
        graph.replay()
        return Timing([_held_us(graph.replay) / calls for _ in range(REPLAYS)])
