"""GEMMs that share an operand, and so a launch."""

import pytest
import torch
import torch.nn.functional as F

from cutlass_templates.spec.siblings import Siblings
from tests.host.stand_in import ints, rewritten

X = ints(2, 8, 24)
Q, K, V = ints(64, 24), ints(16, 24), ints(32, 24)


def joined(gpu):
    return [each.siblings for each in gpu.launches if each.siblings.sizes]


def test_projections_of_unequal_widths_are_one_launch(gpu):
    def function(x, q, k, v):
        first = F.linear(x, q).view(2, 8, 4, 16).transpose(1, 2).sum(1)
        return first, F.linear(x, k), F.linear(x, v)

    rewritten(function, X, Q, K, V)
    assert [each.siblings for each in gpu.launches] == [Siblings("n", (64, 16, 32))]


def test_each_sibling_keeps_its_own_bias_and_outputs(gpu):
    def function(x, q, k, q_bias, k_bias):
        return [(y := F.linear(x, *each), y.relu()) for each in ((q, q_bias), (k, k_bias))]

    rewritten(function, X, Q, K, ints(64), ints(16))
    assert joined(gpu) == [Siblings("n", (64, 16))]
    assert len(gpu.problems[0].outputs) == 2


def test_only_equal_epilogues_are_joined(gpu):
    rewritten(lambda x, q, k, v: (F.linear(x, q) * 0.5, F.linear(x, k), F.linear(x, v)), X, Q, K, V)
    assert joined(gpu) == [Siblings("n", (16, 32))]
    assert len(gpu.launches) == 2


def test_weight_gradients_are_joined_along_m(gpu):
    x, dq, dk = ints(40, 24), ints(40, 32), ints(40, 16)
    rewritten(lambda x, dq, dk: (dq.T @ x, dk.T @ x), x, dq, dk)
    assert joined(gpu) == [Siblings("m", (32, 16))]


def test_a_fifth_sibling_starts_another_launch(gpu):
    rewritten(
        lambda x, *each: [F.linear(x, w) for w in each],
        X,
        *(ints(16, 24, seed=i) for i in range(6)),
    )
    assert [len(each.sizes) for each in joined(gpu)] == [4, 2]


def mutating(a, q, k):
    a = a.clone()
    first = a @ q.T
    torch.ops.aten.copy_.default(a, k)
    return first, a @ k.T


@pytest.mark.parametrize(
    "function",
    [
        lambda a, q, k: (y := a @ q.T, a @ (k * y[:, :24]).T),
        lambda a, q, k: (y := (a @ q.T).relu(), (a @ k.T + y[:, :16]).relu()),
        mutating,
    ],
    ids=["through a weight", "through an epilogue", "across a mutation"],
)
def test_a_gemm_that_must_follow_another_is_not_its_sibling(gpu, function):
    rewritten(function, X.view(16, 24), Q, K)
    assert not joined(gpu)


def test_siblings_that_lose_go_their_own_ways(gpu):
    tried = []

    def ours_us(task, against):
        tried.append(task.siblings.count)
        return 11.0 if task.siblings.sizes else 1.0

    gpu.ours_us = ours_us
    rewritten(lambda x, *each: [F.linear(x, w).relu() for w in each], X, Q, K, V)
    assert (tried, len(gpu.launches), joined(gpu)) == ([3, 1, 1, 1], 3, [])
