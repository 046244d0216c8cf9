"""Models in which GEMM backends tend to go wrong. Each is exact, wherever it is rounded."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import cutlass_templates as ct


class Case(NamedTuple):
    function: Callable
    #: Makes the inputs, from a function such as `ints`.
    inputs: Callable
    launches: int = 1
    #: Why it is left to the baseline.
    reason: str | None = None


def _shaped(*shapes):
    return lambda ints: [ints(*shape) for shape in shapes]


def _window(x):
    return x[256:768, 256:768]


def _late(x):
    """The same values, from an address one value past an aligned one."""
    return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)


def _into_a_frame(a, b, frame):
    _window(frame).copy_(_window(a) @ _window(b).T)
    return frame


def _in_place(x, w):
    x += x @ w.T
    return x


def _scores(packed):
    q, k = packed.unbind(1)
    return q @ k.T


def _both_ways(a, b):
    y = a @ b.T
    return y + y.T


def _used_twice(a, b):
    y = a @ b.T
    z = y.relu()
    return y, z * z


def _scaled(alpha, beta):
    return lambda c, a, b: torch.addmm(c, a, b.T, alpha=alpha, beta=beta).relu()


def _residual(x, w, bias, residual):
    return F.linear(x, w, bias) + residual


def _vectors(a, b, row, col):
    return (a @ b.T) * row + col


SQUARE = ((256, 32), (256, 32))
CASES = {
    "windows": Case(_into_a_frame, _shaped(*[(1024, 1024)] * 3)),
    "windows_as_inputs": Case(
        _residual,
        lambda ints: [
            *(_window(ints(1024, 1024)[:, :320]) for _ in "ab"),
            ints(512, 3)[:, 1],
            _window(ints(1024, 1024)),
        ],
    ),
    "pitch_130": Case(F.linear, lambda ints: [ints(256, 130)[:, :128], ints(264, 128)]),
    "transposed": Case(F.linear, lambda ints: [ints(128, 256).T, ints(264, 128)]),
    "every_other": Case(F.linear, lambda ints: [ints(256, 64)[:, ::2], ints(264, 32)]),
    "columns_of_a_cat": Case(
        lambda a, b, c: torch.cat([c, a @ b.T, c], 1), _shaped(*SQUARE, (256, 3))
    ),
    "late": Case(_residual, lambda ints: [_late(ints(*x)) for x in (*SQUARE, (256,), (256, 256))]),
    "cut_late": Case(lambda a, b: a[:, 1:33] @ b[:, 3:35].T, _shaped((256, 40), (264, 40))),
    "n_50257": Case(F.linear, _shaped((8, 64), (50257, 64))),
    "k_513": Case(F.linear, _shaped((256, 513), (264, 513))),
    "one_buffer": Case(_scores, _shaped((256, 2, 128))),
    "gram": Case(lambda a: a @ a.T, _shaped((256, 128))),
    "in_place": Case(_in_place, _shaped((256, 64), (64, 64))),
    "batch_stride_0": Case(
        lambda a, b: torch.bmm(a.expand(3, -1, -1), b.mT), _shaped((72, 64), (3, 136, 64))
    ),
    "bias": Case(F.linear, _shaped((256, 3520), (2048, 3520), (2048,))),
    **{
        f"bias_{name}": Case(_scaled(0.5, 0.25), _shaped(shape, *SQUARE))
        for name, shape in {
            "scalar": (),
            "1": (1,),
            "n": (256,),
            "1_n": (1, 256),
            "m": (256, 1),
            "m_n": (256, 256),
        }.items()
    },
    "bias_expanded": Case(
        _scaled(0.5, 0.25), lambda ints: [ints(256, 1).expand(256, 256), *_shaped(*SQUARE)(ints)]
    ),
    "bias_transposed": Case(lambda c, a, b: torch.addmm(c.T, a, b.T), _shaped((256, 256), *SQUARE)),
    "bias_of_each_batch": Case(
        lambda c, a, b: torch.baddbmm(c, a, b.mT, alpha=2, beta=-1),
        _shaped((64, 1, 1), (64, 64, 32), (64, 64, 32)),
    ),
    "alpha_2": Case(_scaled(2, 0.25), _shaped((256, 256), *SQUARE)),
    "beta_0": Case(
        lambda c, a, b: torch.addmm(c, a, b.T, beta=0),
        lambda ints: [ints(256, 256) * torch.nan, *_shaped(*SQUARE)(ints)],
    ),
    "alpha_0": Case(
        lambda c, a, b: torch.addmm(c, a, b.T, alpha=0), _shaped((256, 256), *SQUARE), 0, "alpha"
    ),
    "both_ways": Case(_both_ways, _shaped(*SQUARE)),
    "used_twice": Case(_used_twice, _shaped(*SQUARE)),
    **{
        f"edge_{m}": Case(_vectors, _shaped((m, 200), (264, 200), (m, 1), (264,)))
        for m in (1, 8, 63, 65, 129)
    },
    **{
        f"empty_{name}": Case(F.linear, _shaped((m, k), (n, k), (n,)), 0, "it is empty")
        for name, (m, n, k) in {"m": (0, 24, 32), "n": (16, 0, 32), "k": (16, 24, 0)}.items()
    },
}


def check(names, ints):
    """Compiles these cases as one graph, and checks each. Returns a function that runs it again."""
    functions = [CASES[name].function for name in names]
    inputs = [CASES[name].inputs(ints) for name in names]

    def model(inputs):
        return [function(*own) for function, own in zip(functions, inputs, strict=True)]

    wide = [[x.double().clone() for x in own] for own in inputs]
    expected = model(wide)
    compiled = torch.compile(model, backend="cutlass", fullgraph=True)
    ct.report(clear=True)
    found = compiled(inputs)
    reasons = " ".join(note for entry in ct.report() if not entry.kernel for note in entry.notes)
    assert all((CASES[name].reason or "") in reasons for name in names), reasons
    for i, name in enumerate(names):
        ours, true = tree_leaves((found[i], inputs[i])), tree_leaves((expected[i], wide[i]))
        torch.testing.assert_close(
            ours,
            [y.to(x.dtype) for x, y in zip(ours, true, strict=True)],
            rtol=0,
            atol=0,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )
    return lambda: compiled(inputs)
