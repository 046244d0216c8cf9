"""Under max-autotune, Inductor's workers build the candidates of its coordinate descent."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import config, metrics
from torch._inductor.async_compile import AsyncCompile

MODE = "max-autotune-no-cudagraphs"


@pytest.fixture
def hits(monkeypatch):
    """For each kernel that this process asks Triton for, whether it was in the cache."""
    import triton

    if config.compile_threads == 1:
        pytest.skip("Inductor has no workers")
    AsyncCompile.wait_pool_ready()
    found = []
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda cache_hit, **_: found.append(cache_hit)
    )
    counters.clear()
    # That builds a reduction's extra config in this process, before any descent begins.
    with config.patch(dynamic_scale_rblock=False):
        yield found


def test_this_process_builds_none_of_the_candidates(hits):
    def step(x, gain):
        return F.rms_norm(x, gain.shape, gain), x.t().contiguous().exp(), x.sum(0)

    inputs = torch.randn(4096, 3000, device="cuda"), torch.randn(3000, device="cuda")
    compiled = torch.compile(step, backend="cutlass", mode=MODE)
    torch.testing.assert_close(compiled(*inputs), step(*inputs), rtol=1e-4, atol=1e-3)
    assert len(hits) >= counters["inductor"]["coordesc_tuning_bench"] > 6
    assert all(hits)


def test_nor_those_of_each_split_size_of_a_mixed_order_reduction(hits):
    def sums(x):
        return x.sum(0), x.sum(1)

    x, before = torch.randn(16384, 768, device="cuda"), metrics.codegen_mix_order_reduction
    compiled = torch.compile(sums, backend="cutlass", mode=MODE)
    torch.testing.assert_close(compiled(x), sums(x), rtol=1e-4, atol=1e-3)
    assert metrics.codegen_mix_order_reduction > before
    assert sum(hits) >= counters["inductor"]["coordesc_tuning_bench"] > 12
