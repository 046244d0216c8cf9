"""Under max-autotune, Inductor's workers build the candidates of its coordinate descent."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile


def test_this_process_builds_none_of_the_candidates(monkeypatch):
    import triton

    if config.compile_threads == 1:
        pytest.skip("Inductor has no workers")
    AsyncCompile.wait_pool_ready()
    # That builds a reduction's extra config in this process, before any descent begins.
    monkeypatch.setattr(config, "dynamic_scale_rblock", False)
    hits = []
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit)
    )

    def step(x, gain):
        return F.rms_norm(x, gain.shape, gain), x.t().contiguous().exp(), x.sum(0)

    inputs = torch.randn(4096, 3000, device="cuda"), torch.randn(3000, device="cuda")
    counters.clear()
    compiled = torch.compile(step, backend="cutlass", mode="max-autotune-no-cudagraphs")
    torch.testing.assert_close(compiled(*inputs), step(*inputs), rtol=1e-4, atol=1e-3)
    assert len(hits) >= counters["inductor"]["coordesc_tuning_bench"] > 6
    assert all(hits)
