import gc
import subprocess
import sys
import time

import pytest
import torch
from cuda.bindings import driver as cu
from cutlass.cute.runtime import from_dlpack

import cutlass_templates as ct
from cutlass_templates import log, testing
from cutlass_templates.testing import JitArguments
from examples import tune_dsl_kernel as example

BOTH_MODES = pytest.mark.parametrize("use_cuda_graphs", [False, True])


@pytest.fixture(autouse=True)
def _own_cache(_shared_kernels, setting, cache_dir):
    setting("CACHE_DIR", cache_dir)


def counter():
    return torch.zeros(1, device="cuda")


@pytest.mark.parametrize(("warmup", "iterations"), [(0, 1), (3, 27), (10, 100)])
def test_benchmark_makes_just_the_calls_and_cycles_the_workspaces(warmup, iterations):
    made = []

    def workspace():
        made.append(counter())
        return JitArguments(made[-1], other=1)

    us = testing.benchmark(
        torch.Tensor.add_,
        warmup_iterations=warmup,
        iterations=iterations,
        workspace_generator=workspace,
        workspace_count=4,
    )
    assert [x.item() for x in made] == [len(range(i, warmup + iterations, 4)) for i in range(4)]
    assert isinstance(us, float)
    assert 0 < min(us.samples_us) <= us.median_us <= max(us.samples_us)


@BOTH_MODES
@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.cuda_stream, cu.CUstream])
def test_torchs_work_goes_to_the_given_stream(form, use_cuda_graphs):
    side, x, seen = torch.cuda.Stream(), counter(), set()
    stream = cu.CUstream(side.cuda_stream) if form is cu.CUstream else form(side)

    def work():
        seen.add(torch.cuda.current_stream().cuda_stream)
        x.add_(1)

    assert testing.benchmark(work, stream=stream, use_cuda_graphs=use_cuda_graphs) > 0
    assert seen == {side.cuda_stream}
    assert x.item() >= 110


@pytest.mark.parametrize(("is_default", "graphs"), [(True, False), (False, False), (False, True)])
def test_a_kernel_on_another_stream_is_detected(is_default, graphs):
    other, x = torch.cuda.Stream(), counter()

    def astray(*_):
        with torch.cuda.stream(other):
            x.add_(1)

    options = {"stream": None if is_default else torch.cuda.Stream(), "use_cuda_graphs": graphs}
    with pytest.raises(ct.InvalidInputError, match="on another stream"):
        testing.benchmark(astray, **options)
    with pytest.raises(ct.InvalidInputError, match="arguments name the stream"):
        testing.benchmark(astray, kernel_arguments=JitArguments(other), **options)


@pytest.mark.parametrize("stream", [None, 0, cu.CUstream(0), cu.CUstream(1)], ids=str)
def test_the_default_stream_is_never_captured(stream):
    with pytest.raises(ct.InvalidInputError, match="default stream"):
        testing.benchmark(counter().zero_, stream=stream, use_cuda_graphs=True)


@BOTH_MODES
def test_no_graph_or_event_outlives_a_benchmark(use_cuda_graphs):
    def alive():
        gc.collect()
        return sum(type(x) in (torch.cuda.Event, torch.cuda.CUDAGraph) for x in gc.get_objects())

    x, calls = counter(), iter(range(15))
    options = {"stream": torch.cuda.Stream(), "use_cuda_graphs": use_cuda_graphs}
    before = alive(), torch.cuda.memory_allocated()
    with pytest.raises(StopIteration):
        testing.benchmark(lambda: x + next(calls), **options)
    testing.benchmark(lambda: x + 1, **options)
    assert (alive(), torch.cuda.memory_allocated()) == before


def test_a_function_that_waits_for_the_gpu_is_not_stuck():
    x = counter()
    assert testing.benchmark(lambda: x.add_(1).item(), iterations=10) > 0
    assert x.item() == 20


def test_the_hosts_delay_does_not_decide():
    def work(cycles):
        time.sleep(1e-3 * (cycles == 10**4))
        torch.cuda._sleep(cycles)

    assert testing.tune(work, {"cycles": [2 * 10**5, 10**4]}, iterations=30) == {"cycles": 10**4}


def test_workspace_count_follows_this_gpus_l2():
    l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
    assert testing.get_workspace_count(l2_bytes // 2, 10, 100) == 6


def test_a_fast_wrong_config_cannot_win_and_the_arguments_are_kept():
    def double(x, out, share):
        count = int(len(x) * share)
        torch.mul(x[:count], 2, out=out[:count])
        x.add_(1)

    def reference(x, out):
        out.copy_(2 * x)
        x += 1

    x = torch.arange(2**22, device="cuda").float()
    out = 2 * x  # already right, so only poison shows a config that skips it
    best = testing.tune(double, {"share": [0, 0.5, 1]}, JitArguments(x, out), reference=reference)
    assert best == {"share": 1}
    assert torch.equal(x, torch.arange(2**22, device="cuda").float())
    assert torch.equal(out, 2 * x)


def test_cupys_arrays_are_checked_kept_and_told_apart():
    cupy = pytest.importorskip("cupy")

    def add(x, amount):
        x += amount

    for size in (8, 16):
        arguments = JitArguments(x := cupy.zeros(size))
        best = testing.tune(add, {"amount": [1, 2]}, arguments, reference=lambda x: x.add_(2))
        assert (best, x.get().any()) == ({"amount": 2}, False)
    assert log.counters["tuned"] == 2


def test_a_triton_kernel_is_tuned(logged):
    import triton
    import triton.language as tl

    globals()["tl"] = tl  # Triton looks a kernel's names up in its module

    @triton.jit
    def increment(pointer, block: tl.constexpr):
        places = pointer + tl.program_id(0) * block + tl.arange(0, block)
        tl.store(places, tl.load(places) + 1)

    @testing.autotune_jit({"block": [2, 1000, 1024]}, reference=lambda x: x.add_(1))
    def launch(x, block):
        increment[(len(x) // block,)](x, block)
        return block

    x = torch.zeros(2**22, device="cuda")
    assert launch(x) == 1024
    assert (x == 1).all()
    assert "skips {'block': 1000}: CompilationError" in logged.text


def test_a_dsl_kernel_is_tuned_again_for_a_new_shape_alone(logged):
    axpy = testing.autotune_jit(
        {"threads": [128, 2048], "per_thread": [2]}, ["x"], reference=example.in_torch
    )(example.launch_axpy)
    for count, alpha, tunings in ((1000, 2.0, 1), (1000, 3.0, 1), (5001, 4.0, 2), (1000, 5.0, 2)):
        x, y = torch.ones(count, device="cuda"), torch.ones(count, device="cuda")
        axpy(from_dlpack(x), from_dlpack(y), alpha)
        assert (y == 1 + alpha).all()
        assert log.counters["tuned"] == tunings
    assert "at most 1024 threads" in logged.text


def run_python(*args):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, timeout=300)


def test_the_examples_second_run_does_no_tuning(setting):
    setting("LOG", "info")
    first = run_python(example.__file__)
    setting("FROZEN", 1)
    second = run_python(example.__file__)
    for run, tunes in ((first, True), (second, False)):
        assert "by at most 0.0e+00" in run.stdout, run.stderr
        assert ("tuned launch_axpy" in run.stderr) == tunes
    print(first.stderr, second.stdout)


ASSERTING = """
import cutlass, torch
from cutlass import cute
from cutlass_templates import testing

@cute.kernel
def kernel(limit: cutlass.Int32):
    testing.assert_(cute.arch.thread_idx()[0] < limit, "100% of {threads} must fit")

@cute.jit
def launch(limit: cutlass.Int32):
    kernel(limit).launch(grid=(1, 1, 1), block=(4, 1, 1))

torch.zeros(1, device="cuda")
for limit in (4, 3):
    launch(limit)
    torch.cuda.synchronize()
    print("passed with", limit, flush=True)
"""


def test_a_false_assertion_ends_the_kernel_with_its_message(tmp_path):
    (tmp_path / "asserting.py").write_text(ASSERTING)
    run = run_python(tmp_path / "asserting.py")
    assert run.returncode
    assert "passed with 4" in run.stdout, run.stderr
    assert "passed with 3" not in run.stdout
    assert (run.stdout + run.stderr).count("100% of") == 1, run.stdout + run.stderr
