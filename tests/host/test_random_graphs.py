"""Seeded random models: several GEMMs that share operands, are cut, joined and read each other."""

import operator
import random

import pytest
import torch
import torch.nn.functional as F

from tests.host.stand_in import ints, rewritten

ROWS, WIDTH = 32, 32


def random_model(seed):
    """Values stay whole numbers that bf16 holds, so a fused result equals eager's exactly."""
    rng = random.Random(seed)

    def model(x, w, v, both, bias, row, wide_bias):
        rng.seed(seed)
        values = [x]

        def pick():
            return rng.choice(values[-3:] if rng.random() < 0.7 else values)

        def operand():
            return x if rng.random() < 0.6 else pick().clamp(-1, 1)

        def cut():
            whole = F.linear(operand(), both, rng.choice([None, wide_bias]))
            first, second = whole.chunk(2, -1)[:: rng.choice([1, -1])]
            values.append(first.clamp(-2, 2) * second.clamp(-3, 3))
            return whole.flip(-1)[..., :WIDTH] if rng.random() < 0.4 else pick().relu()

        binary = [operator.add, operator.sub, torch.maximum, lambda p, q: torch.where(p > 0, q, p)]
        steps = [
            *[lambda: F.linear(operand(), rng.choice([w, v]), rng.choice([None, bias]))] * 3,
            lambda: (operand().flatten(0, 1).T @ x.flatten(0, 1)).view_as(x),
            *[lambda: rng.choice(binary)(pick().clamp(-60, 60), pick().clamp(-60, 60))] * 2,
            lambda: pick().relu() * rng.choice([bias, row, -1]),
            lambda: pick().flip(rng.randrange(3)),
            lambda: pick().amax(-1, keepdim=True) * x,
            lambda: torch.cat([pick(), pick()], -1).flip(-1)[..., 8 : 8 + WIDTH],
            cut,
        ]
        for _ in range(10):
            values.append(rng.choice(steps)())
        return [values[-1], *rng.sample(values[1:], 4)]

    return model


def inputs():
    shapes = [(2, ROWS // 2, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH), (2 * WIDTH, WIDTH)]
    shapes += [(WIDTH,), (2, ROWS // 2, 1), (2 * WIDTH,)]
    return [ints(*shape, seed=100 * i) for i, shape in enumerate(shapes)]


@pytest.mark.parametrize("first", range(0, 80, 20))
def test_the_pass_changes_no_value_whoever_wins(gpu, first):
    for seed in range(first, first + 20):
        races = random.Random(seed)
        gpu.ours_us = lambda *_, races=races: races.choice([1.0, 1.0, 1.0, 20.0])
        model = random_model(seed)
        found = rewritten(model, *inputs())(*inputs())
        torch.testing.assert_close(found, model(*inputs()), rtol=0, atol=0, msg=f"seed {seed}")
    assert any(each.siblings.sizes for each in gpu.launches)
    assert any(len(each.graph.products) == 2 for each in gpu.problems)
