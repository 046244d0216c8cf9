import pytest
import torch


@pytest.fixture(autouse=True)
def _shared_kernels(cache_dir, shared_cache, setting):
    """These tests are about kernels, not about the cache, so they share one."""
    setting("CACHE_DIR", shared_cache)
    setting("EFFORT", "none")
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
