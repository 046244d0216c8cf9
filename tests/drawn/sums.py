"""Seeded sums of products: trees of additions, scales, casts and reshapes, with other terms.

Every value in one is a small whole number, so each order of the sum gives the same bits.
"""

import random

import torch

M, N = 12, 16
_SHAPES = ((M, N), (2, M // 2, N), (M, 2, N // 2))


def _values(rng, *shape):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    return torch.randint(-1, 2, shape, generator=generator).bfloat16()


def _product(rng, take):
    k = rng.choice([8, 16])
    a, b = take(M, k), take(k, N)
    if rng.random() < 0.7:
        return f"({a} @ {b})"
    factors = rng.choice(["", "", ", beta=2", ", alpha=-1", ", beta=0"])
    return f"torch.addmm({take(*rng.choice([(N,), (M, N), (M, 1)]))}, {a}, {b}{factors})"


def _tree(rng, take, products, shape):
    """Text for a tensor of that shape."""
    own = rng.choice([shape, *_SHAPES])
    if products == 1:
        text, own = _product(rng, take), _SHAPES[0]
    elif rng.random() < 0.15:
        first = _tree(rng, take, products - 1, own := _SHAPES[0])
        text = f"torch.addmm({first}.bfloat16(), {take(M, 8)}, {take(8, N)})"
    else:
        left = rng.randint(1, products - 1)
        sides = (_tree(rng, take, count, own) for count in (left, products - left))
        forms = ["({} + {})"] * 5 + ["({} - {})", "torch.add({}, {}, alpha=2)"]
        text = rng.choice(forms).format(*sides)
    if rng.random() < 0.3:
        other = take(*rng.choice([own, own[-1:], (*own[:-1], 1)]))
        text = rng.choice(["({0} + {1})", "({1} + {0})", "({0} - {1})"]).format(text, other)
    text = rng.choice(["{}"] * 8 + ["{}.float()", "(-{})", "({} * 2)"]).format(text)
    return text if own == shape else f"{text}.view{shape}"


def draw(seed):
    """The text of a function, the function, and its inputs."""
    rng, inputs = random.Random(seed), []

    def take(*shape):
        inputs.append(_values(rng, *shape))
        return f"x[{len(inputs) - 1}]"

    text = _tree(rng, take, rng.randint(2, 4), rng.choice(_SHAPES))
    text = rng.choice(["{}", "{}.relu()", "(y := {}), y.abs()"]).format(text)
    return text, eval(f"lambda *x: ({text})"), inputs
