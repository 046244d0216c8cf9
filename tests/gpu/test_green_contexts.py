"""Launches inside a partition of the GPU."""

import pytest
import torch
from torch.cuda.green_contexts import GreenContext

import cutlass_templates as ct
from cutlass_templates.runtime import driver
from cutlass_templates.tune import api
from tests import kernel_cases
from tests.gpu.helpers import assert_exact, exact, ints, our_launches

SPLIT_16 = kernel_cases.config(128, 128, "cooperative", split_k=16)


class Partition:
    """Eight SMs, entered as the current context or through one of their streams."""

    def __init__(self, how):
        self._how, self._green = how, GreenContext.create(num_sms=8, device_id=0)

    def run(self, function, *args):
        torch.cuda.synchronize()
        if self._how == "stream":
            with torch.cuda.stream(self._green.Stream()):
                return self._inside(function, args)
        self._green.set_context()
        try:
            return self._inside(function, args)
        finally:
            self._green.pop_context()

    @staticmethod
    def _inside(function, args):
        assert driver.partition_sm_count(torch.cuda.current_stream().cuda_stream) == 8
        result = function(*args)
        torch.cuda.current_stream().synchronize()
        return result


@pytest.fixture(params=["context", "stream"], scope="module")
def partition(request):
    torch.zeros(1, device="cuda")
    return Partition(request.param)


def operands():
    return ints(256, 65536), ints(256, 65536).T


def test_a_kernel_is_launched_in_the_callers_context(partition, monkeypatch):
    a, b = operands()
    kernel = ct.CuteGemmTemplate(ct.GemmProblem(256, 256, 65536)).generate(kernel_cases.SPLIT)
    kernel(a, b)
    monkeypatch.setattr(driver, "pushed_context", None)
    assert_exact(partition.run(kernel, a, b), exact(a, b))


def test_a_kernel_that_would_wait_forever_is_refused(partition):
    kernel = ct.CuteGemmTemplate(ct.GemmProblem(256, 256, 65536)).generate(SPLIT_16)
    with pytest.raises(ct.CantImplementError, match="needs 16 SMs, and the green context has 8"):
        partition.run(kernel, *operands())


@pytest.fixture
def splitting(monkeypatch):
    def tuned(template, *rest, real=api.tuned):
        is_allowed = SPLIT_16 in template.configs()
        return template.generate(SPLIT_16) if is_allowed else real(template, *rest)

    monkeypatch.setattr(api, "tuned", tuned)


def test_a_direct_call_that_was_tuned_on_the_whole_gpu_does_without_split_k(partition, splitting):
    a, b = operands()
    assert_exact(ct.gemm(a, b), exact(a, b))
    assert_exact(partition.run(ct.gemm, a, b), exact(a, b))


def test_a_compiled_call_runs_eagerly_there_and_only_there(splitting, setting, logged):
    """Inductor's code makes the primary context current, so only a stream can keep it inside."""
    setting("FORCE", 1)
    a, b = operands()
    compiled = torch.compile(lambda a, b: a @ b, backend="cutlass")
    compiled(a, b)
    assert_exact(Partition("stream").run(compiled, a, b), exact(a, b))
    assert "a compiled GEMM runs eagerly, since its split-K needs 16 SMs" in logged.text
    assert our_launches(lambda: compiled(a, b)) == 1
