import pytest
import torch
from torch._inductor.utils import fresh_cache

import cutlass_templates as ct


@pytest.fixture(autouse=True)
def _shared_kernels(cache_dir, shared_cache, setting):
    """They share our cache. Inductor's start empty, since a hit would hide a fault in compiling."""
    setting("CACHE_DIR", shared_cache)
    setting("EFFORT", "none")
    torch.manual_seed(0)
    ct.report(clear=True)
    with fresh_cache():
        yield
    torch.compiler.reset()
