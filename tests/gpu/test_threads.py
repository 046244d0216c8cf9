"""Several threads, streams and graphs at once, for each family."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.direct import plans
from tests.gpu.families import CALLERS
from tests.gpu.helpers import assert_exact, exact, ints

THREADS = 4


@pytest.fixture
def untuned(setting, shared_cache, cache_dir):
    setting("CACHE_DIR", cache_dir)
    setting("BASE_CACHE_DIRS", shared_cache)
    setting("EFFORT", "fast")
    plans._plans.clear()
    plans._programs.clear()


def together(work):
    """Runs `work(i)` on new threads that start at once, each with a stream of its own."""
    barrier = threading.Barrier(THREADS)

    def run(i):
        with torch.cuda.stream(torch.cuda.Stream()):
            barrier.wait()
            return work(i)

    torch.cuda.synchronize()
    with ThreadPoolExecutor(THREADS) as threads:
        results = list(threads.map(run, range(THREADS)))
    torch.cuda.synchronize()
    return results


@pytest.mark.parametrize("family", CALLERS)
def test_threads_share_a_caller_from_its_first_call_on(family):
    caller, a, b = CALLERS[family](), ints(THREADS, 100, 200, 512), ints(THREADS, 1, 512, 264)
    found = together(lambda i: torch.stack([caller(each, b[i, 0]) for each in a[i]]))
    assert_exact(torch.stack(found), exact(a, b))


@pytest.mark.parametrize("family", CALLERS)
def test_a_launch_may_be_a_threads_first_use_of_cuda(family):
    caller, a, b = CALLERS[family](), ints(200, 512), ints(512, 264)
    for _ in range(2):  # the second finds its plan made
        out = torch.full((200, 264), torch.nan, dtype=a.dtype, device="cuda")
        with ThreadPoolExecutor(1) as thread:
            thread.submit(caller, a, b, out=out).result()
        assert_exact(out, exact(a, b))


@pytest.mark.parametrize("family", CALLERS)
def test_two_graphs_of_one_caller_replay_at_once_with_fresh_inputs(family):
    caller, a, b = CALLERS[family](), ints(2, 200, 1024), ints(1024, 264)
    streams, graphs, outs = [torch.cuda.Stream() for _ in a], [], []
    for stream, own in zip(streams, a, strict=True):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], stream=stream):
            outs.append(caller(own, b))
    for _ in range(20):
        a.copy_(ints(*a.shape))
        torch.cuda.synchronize()
        for _ in range(50):
            for stream, graph in zip(streams, graphs, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
        torch.cuda.synchronize()
        assert_exact(torch.stack(outs), exact(a, b))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("family", CALLERS)
def test_tensors_on_a_gpu_that_is_not_the_current_one(family):
    a, b = ints(200, 512).to(1), ints(512, 264).to(1)
    assert_exact(CALLERS[family]()(a, b), exact(a, b))
    assert torch.cuda.current_device() == 0


def test_first_calls_from_several_threads_tune_each_problem_once(untuned):
    a, weights = ints(256, 144), [ints(264, 144).T, ints(272, 144).T]
    found = together(lambda i: ct.gemm(a, weights[i % 2]))
    for i, out in enumerate(found):
        assert_exact(out, exact(a, weights[i % 2]))
    assert log.counters["tuned"] == 2


def test_a_thread_may_synchronise_and_draw_while_another_tunes(untuned):
    a, b = ints(256, 144), ints(264, 144).T
    with ThreadPoolExecutor(1) as thread:
        tuning = thread.submit(ct.gemm, a, b)
        while not tuning.done():
            torch.randn(8, device="cuda")
            torch.cuda.synchronize()
    assert_exact(tuning.result(), exact(a, b))
    assert log.counters["benchmarked"] > 0


def test_a_thread_may_capture_while_another_tunes(untuned):
    caller, a, b = CALLERS["cute"](), ints(256, 144), ints(144, 264)
    graph, weight = torch.cuda.CUDAGraph(), ints(264, 144).T
    with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph):
        first = caller(a, b)
        tuned = thread.submit(ct.gemm, a, weight).result()
        second = caller(a, b)
    assert_exact(tuned, exact(a, weight))
    assert log.counters["benchmarked"] > 0
    a.copy_(ints(256, 144))
    graph.replay()
    assert_exact(torch.stack([first, second]), exact(a, b).expand(2, -1, -1))
