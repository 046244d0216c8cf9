"""What a kernel must compute. It shares no code with the product: Python runs the epilogue."""

import math
import re

import torch

from tests.drawn import groups

#: An activation may be this far out, relative to 1 + its size.
ACTIVATION_SLACK = 2.0**-13
#: So may a sum, relative to the sum of its terms' magnitudes.
SUM_SLACK = 2.0**-18
_ACTIVATIONS = {
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "silu": lambda x: x * torch.sigmoid(x),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
_FUNCTIONS = {
    **{name: getattr(torch, name) for name in ("where", "abs", "relu", "floor")},
    "max": lambda x, y: torch.maximum(x, torch.as_tensor(y).to(x)),
    "min": lambda x, y: torch.minimum(x, torch.as_tensor(y).to(x)),
    "bf16": lambda x: x.bfloat16().double(),
}


def _head_sum(terms, heads):
    """`heads` says which one each column is in."""
    terms, heads = terms.double(), heads - heads[:1]
    return torch.zeros_like(terms).index_add(-1, heads, terms)[..., heads]


def _swap(x, distance, head):
    order = list(range(x.shape[-1]))
    for start in range(0, len(order), head):
        for low in (i for i in range(head - distance) if i % (2 * distance) < distance):
            order[start + low], order[start + low + distance] = start + low + distance, start + low
    return x[..., order]


def _spread(scales, rows, cols, like):
    wide = scales.repeat_interleave(rows, -2).repeat_interleave(cols, -1)
    return wide[..., : like.shape[-2], : like.shape[-1]]


def _product(problem, values, b):
    a = values["a"]
    if problem.block_scales:
        a = a * _spread(values["a_blocks"], 1, 128, a)
        b = b * _spread(values["b_blocks"], 128, int(problem.block_scales.split("x")[0]), b)
    if norm := re.match(r"a = rms_norm\(a, (.*?)(?:\[k\])?, (.*?)\)", problem.epilogue or ""):
        factor = (a.square().mean(-1, keepdim=True) + float(norm[2])).rsqrt()
        return (a * eval(norm[1], dict(values))) @ b * factor
    added = (values[f"a{i}"] @ values[f"b{i}"] for i in range(1, len(problem._added_k) + 1))
    return a @ b + problem._added_scale * sum(added)


def _reduced(name, terms, axis):
    dim = -1 if axis == "n" else -2
    result = getattr(terms, name)(dim)
    return result, (name == "sum") * SUM_SLACK * terms.abs().sum(dim) / (1 + result.abs())


def results(problem, values, ends=None, first_column=0):
    """Pairs of each output and its slack. `values` are fp64, and broadcast against the output."""
    if ends is not None:
        values = values | groups.as_batch(problem, values, ends)
    names = dict(values)
    weights = {"acc": "b"} if "b" in values else {"gate": "gate", "up": "up"}
    names |= {name: _product(problem, values, values[of]) for name, of in weights.items()}
    if "filled" in problem._grouping:
        names |= {name: groups.zero_past(ends[-1], names[name]) for name in weights}
    shape = names[min(weights)].shape

    *steps, last = re.sub(r"\[.*?\]", "", problem.epilogue or "acc").split("; ")
    names |= _FUNCTIONS | _ACTIVATIONS | {"sum": _head_sum, "swap": _swap}
    names["n"] = torch.arange(shape[-1], device=values["a"].device) + first_column
    if is_normed := "rms_norm" in "".join(steps):
        del steps[0]
    exec("\n".join(steps), names)
    found = []
    for text in last.split(", "):
        if reduction := re.fullmatch(r"(sum|amax)\((.*),([mn])\)", text):
            name, terms, axis = reduction.groups()
            found.append(_reduced(name, eval(terms, names).double().expand(shape), axis))
            continue
        result = eval(text, names).double().expand(shape)
        if problem.format.has_row_groups:  # so far, every row has met every group
            result = torch.cat([result[x] for x in groups.parts(problem, ends, shape[-2])])
        found.append((result, ACTIVATION_SLACK * (is_normed or text.split("(")[0] in _ACTIVATIONS)))
    return found


def _stored(values, dtype):
    if dtype.is_floating_point and dtype.itemsize == 1:
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype).double()


def wrong_values(out, result, slack):
    """Where `out` is not `result`, rounded once."""
    found = (out.view(torch.uint8) if out.dtype == torch.bool else out).double()
    margin = (slack * (1 + result.abs())).nan_to_num(0, 0)
    low, high = (_stored(each, out.dtype) for each in (result - margin, result + margin))
    return ~((low <= found) & (found <= high) | found.isnan() & result.isnan())
