"""cuDNN's and Flash's attention on K and V that are no longer repeated."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import cutlass_templates as ct
from tests.attention_models import REPEATS
from tests.drawn.programs import distance
from tests.gpu.helpers import randn


@pytest.mark.parametrize("repeat", ["expand", "tokens first"])
@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize("kernel", ["CUDNN_ATTENTION", "FLASH_ATTENTION"])
def test_each_query_meets_its_own_head_at_every_size(setting, kernel, queries, repeat):
    def attend(q, k, v, mask):
        k, v = (REPEATS[repeat](x, 4) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask)

    setting("FORCE", 1)
    compiled = torch.compile(attend, backend="cutlass")
    for batch, keys in ((2, 256), (3, 200), (5, 333)):
        q, k, v = randn(batch, 8, queries, 64), *(randn(batch, 2, keys, 64) for _ in "kv")
        mask = torch.rand(batch, 1, queries, keys, device="cuda") > 0.3
        mask = mask if kernel == "CUDNN_ATTENTION" else None
        expected = attend(q.double(), k.double(), v.double(), mask)
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            found, eager = compiled(q, k, v, mask), attend(q, k, v, mask)
        assert distance(found, expected) < 1.25 * distance(eager, expected)
    assert ct.report() and all(entry.dropped for entry in ct.report())


def test_it_is_timed_and_a_cache_is_read_after_it_is_written():
    def step(q, keys, values, position, new):
        keys.index_copy_(2, position, new)
        k, v = (REPEATS["expand"](x, 4) for x in (keys, values))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v)

    inputs = [randn(4, 8, 1, 128), randn(4, 2, 512, 128), randn(4, 2, 512, 128)]
    inputs += [torch.tensor([3], device="cuda"), inputs[0][:, ::4].clone()]
    own = [each.clone() for each in inputs]
    assert distance(torch.compile(step, backend="cutlass")(*own), step(*inputs)) < 0.01
    assert torch.equal(own[1], inputs[1])
    (entry,) = ct.report()
    assert entry.stock_us or "no faster" in entry.notes[0]
