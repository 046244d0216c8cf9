"""Mixture-of-experts layers in the spellings of transformers and torchtitan."""

from functools import partial

import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

WIDTH, INNER, EXPERTS, TOP = 64, 96, 6, 2


def swiglu(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


def clamped(y):
    gate, up = y[..., ::2].clamp(max=7.0), y[..., 1::2].clamp(-7.0, 7.0)
    return (up + 1) * gate * torch.sigmoid(gate * 1.702)


def counted(ids):
    counts = torch.histc(ids.int() if ids.is_cuda else ids.float(), EXPERTS, 0, EXPERTS - 1)
    return counts.cumsum(0, dtype=torch.int32)


def looked_up(y, order, scores):
    y = y * scores.to(y.dtype).flatten()[order, None]
    places = torch.empty_like(order)
    places[order] = torch.arange(len(order), device=y.device)
    return y[places].view(-1, TOP, WIDTH).sum(1)


def copied_back(y, order, scores):
    y = torch.empty_like(y).index_copy_(0, order, y)
    return (y.view(-1, TOP, WIDTH) * scores[..., None]).sum(1).to(y.dtype)


def by_bmm(y, order, scores):
    unsorted = torch.zeros_like(y)
    unsorted[order] = y
    return torch.bmm(scores[:, None], unsorted.view(-1, TOP, WIDTH).float()).to(y.dtype)[:, 0]


def sorted_layer(act, x, logits, first, second, *biases, ids=None, combine=looked_up):
    """An id of EXPERTS is for an expert on another rank."""
    scores, chosen = logits.softmax(-1).topk(TOP)
    ids, order = (chosen if ids is None else ids).flatten().sort(stable=True)
    offsets, is_absent = counted(ids), (ids >= EXPERTS)[:, None]

    def linear(y, weight, *bias):
        y = torch._grouped_mm(y, weight, offsets)
        y = y + bias[0][ids.clamp(max=EXPERTS - 1)] if bias else y
        return y.masked_fill(is_absent, 0)

    y = act(linear(x[order // TOP].masked_fill(is_absent, 0), first, *biases[:1]))
    return combine(linear(y, second, *biases[1:]), order, scores)


def expert_parallel(x, logits, first, second):
    ids = logits.topk(TOP).indices
    return sorted_layer(swiglu, x, logits, first, second, ids=ids.where(ids % 3 > 0, EXPERTS))


def scattered(x, logits, gate, up, down):
    scores, chosen = logits.softmax(-1).topk(TOP)
    order, offsets = chosen.flatten().argsort(stable=True), counted(chosen.flatten())
    tokens = (order // TOP).reshape(-1, 1).expand(-1, WIDTH)
    y = x.gather(0, tokens)
    y = F.silu(torch._grouped_mm(y, gate, offsets)) * torch._grouped_mm(y, up, offsets)
    y = torch._grouped_mm(y, down, offsets).float() * scores.flatten()[order, None]
    return x.tanh().scatter_add(0, tokens, y.to(x.dtype))


def decoded(x, logits, first, second):
    scores, chosen = logits.softmax(-1).topk(TOP)
    y, ids = x.repeat_interleave(TOP, 0), chosen.flatten()
    y = swiglu(torch.bmm(first.mT[ids], y[..., None])[..., 0])
    y = torch.bmm(y[:, None], second[ids])[:, 0]
    return (y.view(-1, TOP, WIDTH) * scores.to(x.dtype)[..., None]).sum(1)


_UP, _DOWN = (WIDTH, 2 * INNER), (INNER, WIDTH)
_BIASES = [(2 * INNER,), (WIDTH,)]
#: A function, the shapes of each expert's parameters, and whether its weights are K-major.
MODELS = {
    "stacked": (partial(sorted_layer, swiglu), [_UP, _DOWN], True),
    "stacked along n": (partial(sorted_layer, swiglu), [_UP, _DOWN, *_BIASES], False),
    "interleaved": (partial(sorted_layer, clamped), [_UP, _DOWN, *_BIASES], False),
    "interleaved rows": (partial(sorted_layer, clamped), [_UP, _DOWN], True),
    "copied back": (partial(sorted_layer, swiglu, combine=copied_back), [_UP, _DOWN], True),
    "by bmm": (partial(sorted_layer, swiglu, combine=by_bmm), [_UP, _DOWN], True),
    "expert parallel": (expert_parallel, [_UP, _DOWN], True),
    "scattered": (scattered, [(WIDTH, INNER), (WIDTH, INNER), _DOWN], True),
    "decoded": (decoded, [_UP, _DOWN], True),
}
#: What is added to the router's logits.
ROUTINGS = {
    "even": [0] * EXPERTS,
    "idle experts": [0, -99, 0, 0, -99, -99],
    "the same experts": [0, 0, 99, 0, 50, 0],
}


def inputs_of(name, tokens, routing="even", device="cpu"):
    _, shapes, is_k_major = MODELS[name]
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(tokens))
    logits = draw(tokens, EXPERTS) + torch.tensor(ROUTINGS[routing])
    own = [(draw(EXPERTS, *shape) / 8).bfloat16() for shape in shapes]
    own = [x.mT.contiguous().mT if is_k_major and x.dim() == 3 else x for x in own]
    return [x.to(device) for x in (draw(tokens, WIDTH).bfloat16(), logits, *own)]


def in_fp64(name, x, logits, *parameters):
    """Every token meets every expert. It shares only the activations with the models."""
    x, logits, *parameters = (each.double() for each in (x, logits, *parameters))
    chosen = logits.topk(TOP).indices
    shares = logits.softmax(-1) * F.one_hot(chosen, EXPERTS).sum(1)
    if name == "expert parallel":
        shares = shares * (torch.arange(EXPERTS, device=x.device) % 3 > 0)
    if name == "scattered":
        parameters = [torch.cat(parameters[:2], -1), parameters[2]]
    first, second, *biases = parameters
    y = x @ first + sum(each[:, None] for each in biases[:1])
    y = (clamped if "interleaved" in name else swiglu)(y) @ second
    y = (y + sum(each[:, None] for each in biases[1:])) * shares.T[..., None]
    return y.sum(0) + (x.tanh() if name == "scattered" else 0)


def results(function, inputs, is_training):
    """The output, and in training the gradient of each input."""
    inputs = [x.detach().requires_grad_(is_training) for x in inputs]
    y = function(*inputs)
    if not is_training:
        return [y]
    seed = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return [y, *torch.autograd.grad(y, inputs, seed.to(y))]


def errors(name, function, inputs, is_training):
    """Of each result, from fp64."""
    expected = results(partial(in_fp64, name), [x.double() for x in inputs], is_training)
    pairs = zip(results(function, inputs, is_training), expected, strict=True)
    return [float((x - wanted).norm() / (wanted.norm() + 1e-10)) for x, wanted in pairs]


def assert_right(name, compiled, inputs, is_training):
    """bf16 rounds five times on the way to a gradient.

    On a GPU, Inductor adds up the gradient of a bias with atomics in bf16, with us or without. That
    error varies by over 1.5x from run to run, so each side's is a mean.
    """

    def of_biases(function):
        return torch.tensor([errors(name, function, inputs, True)[-2:] for _ in range(8)]).mean(0)

    ours = errors(name, compiled, inputs, is_training)
    limits = [0.012] * len(ours)
    if is_training and inputs[0].is_cuda and inputs[-1].dim() == 2:
        ours[-2:] = of_biases(compiled).tolist()
        limits[-2:] = (1.5 * of_biases(torch.compile(MODELS[name][0], dynamic=False))).tolist()
    assert all(x <= limit for x, limit in zip(ours, limits, strict=True)), (ours, limits)


def routed(scores, chosen, x, weights):
    """A router's picks, in a graph that reads experts."""
    values, indices = scores.topk(chosen)
    return values, indices, (weights[indices.flatten()] * x).sum(-1)


def tied_scores(tokens, experts, dtype, device="cpu"):
    """With many equal ones, infinities, and NaNs of both signs."""
    generator = torch.Generator().manual_seed(experts)
    scores = (torch.randn(tokens, experts, generator=generator) * 3).round() / 7
    scores[0], scores[1], scores[2] = -torch.inf, torch.nan, -scores[2].abs() - 1
    scores[3, 1], scores[3, 3], scores[3, 5] = torch.inf, -torch.nan, torch.nan
    return (scores + 0.0).to(device, dtype)


def assert_picks_as_a_stable_sort(tokens, experts, chosen, dtype, device):
    scores = tied_scores(tokens, experts, dtype, device)
    rest = [torch.ones(shape, device=device) for shape in ((8,), (experts, 2, 8))]
    compiled = torch.compile(routed, backend="cutlass", dynamic=False)
    (values, indices, _), (code,) = run_and_get_code(compiled, scores, chosen, *rest)
    assert "aten.topk.default(" not in code.partition("def call(")[2]
    wanted = [x[:, :chosen].to(device) for x in scores.cpu().sort(descending=True, stable=True)]
    torch.testing.assert_close([values, indices], wanted, rtol=0, atol=0, equal_nan=True)
    return scores, indices


def fp8_layer(a, b, a_scale, b_scale, offsets):
    y = torch._scaled_grouped_mm(a, b, a_scale, b_scale, offsets, out_dtype=torch.bfloat16)
    gate, up = y.chunk(2, -1)
    return gate.relu() * up


def fp8_case(device="cpu"):
    """Inputs whose sums are exact, and the result."""
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-1, 2, x, generator=generator) for x in ((48, 128), (3, 64, 128)))
    a_scale, b_scale = (
        2.0 ** torch.randint(-1, 2, x, generator=generator) for x in ((48,), (3, 64))
    )
    group = torch.tensor([0] * 16 + [2] * 32)
    y = (b[group] * a[:, None]).sum(-1) * a_scale[:, None] * b_scale[group]
    a, b = (x.to(torch.float8_e4m3fn) for x in (a, b))
    inputs = a, b.mT, a_scale, b_scale, torch.tensor([16, 16, 48], dtype=torch.int32)
    return [x.to(device) for x in inputs], (y[:, :32].relu() * y[:, 32:]).bfloat16().to(device)
