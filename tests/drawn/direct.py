"""Seeded calls of `ct.gemm`: leading dimensions that broadcast, in any order in memory."""

import random

import torch

import cutlass_templates as ct

EPILOGUE = "acc * row[m] + col[n] - whole[m,n] * scalar"


def check(seed, ints):
    """Few sizes are drawn, so that dimensions are often equal and could be taken for each other."""
    rng = random.Random(seed)
    lead = rng.choices([1, 2, 3, 3], k=rng.randint(0, 3))
    m, n, k = rng.choice([1, 3, 3, 24]), rng.choice([1, 3, 24]), rng.choice([3, 8])

    def framed(shape, order):
        pads = [rng.choice([0, 0, 1]) for _ in shape]
        frame = ints(*(shape[i] + pads[i] for i in order))
        frame = frame.permute([order.index(i) for i in range(len(shape))])
        return frame, frame[tuple(slice(pad, None) for pad in pads)]

    def drawn(*last, share=0.5):
        own = [size if rng.random() < 0.7 else 1 for size in lead] if rng.random() < share else []
        own = own[rng.choice([0, 0, 1]) :]
        order = [*rng.sample(range(len(own)), len(own)), len(own), len(own) + 1]
        return framed([*own, *last], order)[1]

    a, b = drawn(m, k, share=0.9), drawn(n, k).mT
    product = a.double() @ b.double()
    lead = product.shape[:-2]
    shapes = {"row": (m, 1), "col": (1, n), "whole": (m, n), "scalar": (1, 1)}
    inputs = {name: drawn(*shape, share=0.3) for name, shape in shapes.items()}
    expected = product * inputs["row"] + inputs["col"] - inputs["whole"] * inputs["scalar"]
    for name in ("row", "col", "scalar"):
        if inputs[name].dim() == 2 and rng.random() < 0.6:
            inputs[name] = inputs[name].flatten()

    frame, out = framed(product.shape, rng.sample(range(product.dim()), product.dim()))
    frame.fill_(99)
    found = ct.gemm(a, b, EPILOGUE, out=rng.choice([None, out]), **inputs)
    assert found.shape == expected.shape and torch.equal(found.double(), expected), f"seed {seed}"
    out.fill_(99)
    assert (frame == 99).all(), f"seed {seed}"
