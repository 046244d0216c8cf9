"""The kernel for one row. The differential test has its sizes, strides and epilogues."""

import itertools

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.codegen.families.registry import candidate_families
from cutlass_templates.spec.device import named_device
from tests.gpu.helpers import assert_exact, build_all, our_launches


def callers(size, cache):
    """The first six candidates, which are of both families."""
    template = candidate_families(ct.GemmProblem(1, size, size), named_device("h100"))
    made = [template.generate(config) for config in template.configs()[:6]]
    build_all(made, cache)
    return made


@pytest.mark.parametrize("size", [128, 4096])
def test_a_long_chain_that_reuses_two_buffers_reads_nothing_stale(size, shared_cache):
    order, steps = torch.randperm(size, device="cuda"), 60
    weight = torch.eye(size, device="cuda", dtype=torch.bfloat16)[order].T
    buffers = weight.new_zeros(2, 1, size)
    kernels = callers(size, shared_cache)

    def chain():
        for step, kernel in zip(range(steps), itertools.cycle(kernels)):
            kernel(buffers[step % 2], weight, out=buffers[1 - step % 2])

    assert our_launches(chain) == steps
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain()
    for _ in range(100):
        expected = buffers[0].normal_().clone()
        graph.replay()
        for _ in range(steps):
            expected = expected[:, order]
        assert_exact(buffers[0], expected)


def test_results_repeat_bit_for_bit(shared_cache):
    a, weight = (torch.randn(m, 4096, device="cuda", dtype=torch.bfloat16) for m in (1, 4096))
    for caller in callers(4096, shared_cache):
        first = caller(a, weight.T)
        assert all(torch.equal(caller(a, weight.T), first) for _ in range(20))
