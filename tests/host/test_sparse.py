import itertools

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.runtime.sparse import SparseWeight
from tests.host.stand_in import StandIn, ints

PATTERNS = [bits for bits in itertools.product((0, 1), repeat=4) if sum(bits) <= 2]


def weight(k, n, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    picks = torch.randint(len(PATTERNS), (n, k // 4), generator=generator)
    values = torch.randint(1, 9, (n, k), generator=generator)
    return (values * torch.tensor(PATTERNS)[picks].view(n, k)).to(dtype).T


@pytest.mark.parametrize(("k", "n"), [(16, 1), (208, 67), (256, 128)])
def test_packing_loses_nothing(k, n):
    b = weight(k, n, torch.half)
    b[b == 8] = torch.nan
    for layout in (b, b.contiguous()):
        torch.testing.assert_close(
            SparseWeight(layout).to_dense(), b, rtol=0, atol=0, equal_nan=True
        )


def test_a_weight_that_is_not_sparse_is_refused_with_the_place():
    b = weight(32, 8)
    b[9:12, 5] = 1
    with pytest.raises(ct.InvalidInputError, match=r"b\[8:12, 5\] has more than two"):
        SparseWeight(b)


@pytest.mark.parametrize(
    ("b", "error", "cause"),
    [
        (torch.zeros(16, 8), ct.CantImplementError, "bf16 or fp16"),
        (weight(24, 8), ct.CantImplementError, "multiple of 16"),
        (weight(16, 8)[None], ct.InvalidInputError, "2 dimensions"),
    ],
)
def test_other_weights_are_refused(b, error, cause):
    with pytest.raises(error, match=cause):
        SparseWeight(b)


@pytest.mark.usefixtures("fake_nvcc")
def test_gemm_tells_a_sparse_weight_from_a_dense_one(monkeypatch, setting):
    gpu = StandIn(monkeypatch, real_stores=True)
    setting("EFFORT", "none")
    a, bias = ints(2, 5, 32), ints(24)
    for b in (weight(32, 24), -weight(32, 24)):
        for given in (b, SparseWeight(b)):
            assert torch.equal(ct.gemm(a, given, "acc + bias[n]", bias=bias), a @ b + bias)
    assert [each.sparse for each in gpu.problems] == [False, True] * 2
    with pytest.raises(ct.InvalidInputError, match="cannot be multiplied"):
        ct.gemm(a, SparseWeight(weight(48, 24)), "acc + bias[n]", bias=bias)
    with pytest.raises(ct.CantImplementError, match="gated pair"):
        ct.gemm(a, (given, given), "gate * up")
