from concurrent.futures import wait

import pytest
import torch

from cutlass_templates.bench.profile import kernel_counts, ours_among
from cutlass_templates.build import pool


def ints(*shape, dtype=torch.bfloat16):
    """Values from {-1, 0, 1}, whose products fp32 sums with no rounding."""
    return torch.randint(-1, 2, shape, device="cuda").to(dtype)


def randn(*shape):
    return torch.randn(shape, device="cuda").bfloat16()


def exact(a, b):
    return a.double() @ b.double()


def assert_exact(found, expected):
    torch.testing.assert_close(found, expected.to(found.dtype), rtol=0, atol=0)


def our_launches(run):
    return ours_among(kernel_counts(run)).total()


def build_all(callers, cache):
    """In parallel. A build that fails raises again in the test that calls its kernel."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUTLASS_TEMPLATES_CACHE_DIR", cache)
        wait([pool.submit(each.request._job) for each in callers])
