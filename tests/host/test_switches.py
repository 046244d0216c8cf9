"""torch's switches for split-K and for deterministic algorithms."""

import pytest
import torch
from torch._inductor import config

import cutlass_templates as ct
from cutlass_templates.codegen.families import registry
from cutlass_templates.spec.device import named_device
from tests.host.stand_in import Benchmarker, StandIn, ints, rewritten
from tests.switches import deterministic, without_split_k

H100 = named_device("h100")
pytestmark = pytest.mark.usefixtures("fake_nvcc")


def splits(m, dtype="bf16"):
    configs = registry.candidate_families(ct.GemmProblem(m, 256, 8192, dtype), H100).configs()
    return {getattr(each, "split_k", "another family") for each in configs}


@pytest.mark.parametrize("m", [1, 16, 4096])
def test_only_kernels_that_give_the_same_bits_compete(m):
    assert len(splits(m)) > 3
    with without_split_k():
        assert (splits(m), len(splits(m, "fp16")) > 3) == ({1}, True)
    with deterministic():
        assert len(splits(m)) == 1


def test_a_warm_direct_call_follows_the_switch(monkeypatch):
    gpu = StandIn(monkeypatch, real_stores=True)
    monkeypatch.setattr(Benchmarker, "time_us", staticmethod(lambda x: 9.0 / x.config.split_k))
    a, b = ints(16, 8192), ints(256, 8192).T
    ct.gemm(a, b)
    with without_split_k():
        ct.gemm(a, b)
    ct.gemm(a, b)
    assert ["split-K" in each.job.source[:400] for each in gpu.launches] == [True, False, True]


@pytest.mark.parametrize(
    "switch", [without_split_k, deterministic, lambda: config.patch(deterministic=True)]
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_no_timing_chooses_between_us_and_the_baseline(gpu, switch, dynamic):
    def function(a, b):
        return a @ b, (b.T @ a.T).relu()

    gpu.ours_us = None  # a race would fail
    with switch():
        torch.compile(function, backend="cutlass", dynamic=dynamic)(ints(24, 16), ints(16, 32))
    assert len(gpu.launches) == 2


def test_a_format_that_would_need_a_comparison_is_left_under_deterministic_algorithms(gpu):
    with deterministic():
        rewritten(lambda a: (a @ a).relu(), ints(256, 256, dtype=torch.float))
    assert not gpu.launches
    assert "deterministic algorithms allow no timing" in str(ct.report()).replace("\n       ", "")


def test_the_graph_cache_and_inductors_options_follow_the_switch():
    usual = ct.inductor_options()
    uuid = usual["post_grad_custom_post_pass"].uuid
    before = uuid()
    with without_split_k():
        assert uuid() != before
        changed = ct.inductor_options().items() - usual.items()
        assert ct.inductor_options(options={"shape_padding": True})["shape_padding"]
    assert changed == {("shape_padding", False), ("coordinate_descent_tuning", False)}
