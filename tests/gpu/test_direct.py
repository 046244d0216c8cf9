import pickle
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates import log
from tests.gpu.helpers import assert_exact, exact, ints, our_launches


def test_gemm_runs_one_kernel_of_ours():
    a, b = ints(256, 128), ints(264, 128).T
    assert_exact(ct.gemm(a, b), exact(a, b))
    assert our_launches(lambda: ct.gemm(a, b)) == 1


def test_views_are_exact_and_padding_is_untouched():
    buffers = [ints(1024, 1024) for _ in range(3)]
    before = buffers[2].clone()
    a, b, out = (each[256:768, 256:768] for each in buffers)
    assert ct.gemm(a, b, out=out) is out
    before[256:768, 256:768] = exact(a, b)
    assert torch.equal(buffers[2], before)


@pytest.mark.parametrize(
    "make_a",
    [
        lambda: ints(256, 130)[:, :128],
        lambda: ints(128, 256).T,
        lambda: ints(256 * 128 + 1)[1:].view(256, 128),
        lambda: ints(256, 256)[:, ::2],
        lambda: ints(1, 128).expand(256, 128),
    ],
    ids=["pitch 130", "transposed", "one value late", "every other", "expanded"],
)
def test_any_strides_on_one_cache(make_a):
    b = ints(264, 128).T
    ct.gemm(ints(256, 128), b)
    a = make_a()
    assert_exact(ct.gemm(a, b), exact(a, b))
    assert our_launches(lambda: ct.gemm(a, b)) == 1


def test_an_output_row_that_ends_off_16_bytes_keeps_its_neighbours():
    a, b, frame = ints(256, 128), ints(261, 128).T, ints(256, 272)
    expected = frame.clone()
    expected[:, :261] = exact(a, b)
    ct.gemm(a, b, out=frame[:, :261])
    assert torch.equal(frame, expected)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(0, 264, 128), (256, 0, 128), (256, 264, 0), (256, 264, 513)]
)
def test_awkward_sizes(m, n, k):
    a, b, bias = ints(m, k), ints(n, k).T, ints(n)
    assert_exact(ct.gemm(a, b, "acc + bias[n]", bias=bias), exact(a, b) + bias)


def test_aliased_arguments():
    q, k = ints(256, 2, 128).unbind(1)
    assert_exact(ct.gemm(q, k.T), exact(q, k.T))
    a, b = ints(256, 256), ints(256, 256).T
    expected = exact(a, b) + a
    assert_exact(ct.gemm(a, b, "acc + c[m,n]", c=a, out=a), expected)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((4, 64, 128), (128, 264)), ((64, 128), (4, 128, 264)), ((2, 2, 64, 128), (2, 1, 128, 264))],
)
def test_leading_dimensions_broadcast_as_in_matmul(a_shape, b_shape):
    a, b, bias = ints(*a_shape), ints(*b_shape).mT.contiguous().mT, ints(264)
    assert_exact(ct.gemm(a, b, "acc + bias[n]", bias=bias), exact(a, b) + bias)


def test_a_function_follows_its_closure():
    a, b, bias = ints(256, 128), ints(264, 128).T, ints(264)
    for scale in (2, 3):
        found = ct.gemm(a, b, lambda acc, bias: torch.relu(acc + bias) * scale, bias=bias)  # noqa: B023
        assert_exact(found, torch.relu(exact(a, b) + bias) * scale)


def test_a_number_is_read_on_each_call():
    a, b = ints(256, 128), ints(264, 128).T
    for alpha in (0.5, 2, -0.25):
        assert_exact(ct.gemm(a, b, "alpha * acc", alpha=alpha), alpha * exact(a, b))


def test_a_gated_pair():
    a, gate, up = ints(256, 128), ints(264, 128).T, ints(264, 128).T
    found = ct.gemm(a, (gate, up), epilogue="silu(gate) * up")
    torch.testing.assert_close(found, (F.silu(exact(a, gate)) * exact(a, up)).bfloat16())


def test_backward_is_an_error_and_not_a_missing_gradient():
    a, b = ints(256, 128), ints(264, 128).T.requires_grad_()
    with pytest.raises(ct.CantImplementError, match="no gradient"):
        ct.gemm(a, b).sum().backward()


def test_threads_and_streams_at_once():
    b = ints(264, 128).T
    ct.gemm(ints(256, 128), b)
    jobs = [([ints(256, 128) for _ in range(100)], [], torch.cuda.Stream()) for _ in range(4)]
    torch.cuda.synchronize()

    def work(inputs, results, stream):
        results += [ct.gemm(a, b, stream=stream) for a in inputs]

    threads = [threading.Thread(target=work, args=job) for job in jobs]
    [each.start() for each in threads]
    [each.join() for each in threads]
    torch.cuda.synchronize()
    for inputs, results, _ in jobs:
        assert_exact(torch.stack(results), exact(torch.stack(inputs), b))


def test_a_first_call_inside_a_capture_tunes_nothing(setting, tmp_path):
    setting("EFFORT", "fast")
    a, b = ints(256, 136), ints(264, 136).T
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ct.gemm(a, b)
    a.copy_(ints(256, 136))
    graph.replay()
    assert_exact(out, exact(a, b))
    assert log.counters["tuned"] == log.counters["benchmarked"] == 0


def test_gemm_inside_a_compiled_function():
    a, b = ints(256, 128), ints(264, 128).T
    assert_exact(torch.compile(lambda: ct.gemm(a, b) + 1, backend="eager")(), exact(a, b) + 1)


def test_a_request_runs_in_another_process():
    caller = ct.CuteGemmTemplate(ct.GemmProblem(256, 264, 128)).generate()
    assert caller.benchmark() > 0
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).benchmark().median_us)"
    done = subprocess.run(
        [sys.executable, "-c", code],
        input=pickle.dumps(caller.request),
        stdout=subprocess.PIPE,
        check=True,
    )
    assert float(done.stdout) > 0


def test_inputs_can_be_reordered():
    problem = ct.GemmProblem(256, 264, 128, epilogue="acc + bias[n]")
    caller = ct.CuteGemmTemplate(problem, input_reorder=(2, 0, 1)).generate()
    a, b, bias = ints(256, 128), ints(264, 128).T, ints(264)
    assert_exact(caller(bias, a, b), exact(a, b) + bias)
