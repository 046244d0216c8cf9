"""Heads and their losses as models spell them, on data like a trained model's."""

import torch
import torch.nn.functional as F

import cutlass_templates as ct


def hugging_face(x, w, b, labels):
    logits = F.linear(x, w)
    shifted = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.float().view(-1, len(w)), shifted.view(-1)), logits


def sliced(x, w, b, labels):
    logits = F.linear(x, w, b).float()
    flat = logits[..., :-1, :].contiguous().view(-1, logits.size(-1))
    return F.cross_entropy(flat, labels[..., 1:].reshape(-1)), logits


def torchtitan(x, w, b, labels):
    total = F.cross_entropy(F.linear(x, w).flatten(0, 1).float(), labels.flatten(), reduction="sum")
    return (total / (labels != -100).sum(),)


def capped(x, w, b, labels):
    logits = torch.tanh(F.linear(x, w) / 30.0) * 30.0
    return 0.25 * F.cross_entropy(logits.float().flatten(0, 1), labels.flatten()), logits


def classes_second(x, w, b, labels):
    losses = F.cross_entropy(F.linear(x, w, b).float().transpose(1, 2), labels, reduction="none")
    return ((losses * x.detach()[..., 0]).sum(), losses.detach())


def by_nll(x, w, b, labels):
    scores = (0.5 * (x @ w.T)).flatten(0, 1).log_softmax(-1, dtype=torch.float32)
    return (F.nll_loss(scores, labels.clamp(min=0).flatten(), ignore_index=0),)


def log_probabilities(x, w, b, labels):
    scores = F.log_softmax(F.linear(x, w)[:, 2:].float() / 0.7, dim=-1)
    picked = scores.gather(-1, labels[:, 2:, None].clamp(min=0)).squeeze(-1)
    return (picked * x.detach()[:, 2:, 1]).mean(), picked.detach()


def with_accuracy(x, w, b, labels):
    logits = F.linear(x, w).flatten(0, 1)
    value = x.detach().sum()
    loss = F.cross_entropy(logits.float(), labels.flatten())
    return loss, logits.detach().amax(-1), value


FUSED = [
    *(hugging_face, sliced, torchtitan, capped),
    *(classes_second, by_nll, log_probabilities, with_accuracy),
]


def across_a_break(x, w, b, labels):
    """As in transformers' GPT-2."""
    logits = F.linear(x * 2, w, b)
    torch._dynamo.graph_break()
    return F.cross_entropy(logits.float().view(-1, logits.shape[-1]), labels.view(-1)), logits


def _total(loss, x):
    """Each token's loss gets a gradient of its own."""
    return (loss * x.detach()[..., 0]).sum() if loss.dim() else loss, loss.detach()


def directly(**options):
    return lambda x, w, b, labels: _total(ct.linear_cross_entropy(x, w, labels, b, **options), x)


def by_torch(softcap=None, **options):
    def run(x, w, b, labels):
        logits = F.linear(x, w, b).float()
        logits = torch.tanh(logits / softcap) * softcap if softcap else logits
        loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)
        return _total(loss.view_as(labels) if loss.dim() else loss, x)

    return run


def inputs(vocabulary=200, width=64, shape=(3, 20), top=25.0, device="cpu", seed=0):
    """x leans towards one word, whose logit is near `top`. Most labels are that word."""
    generator = torch.Generator().manual_seed(seed)
    w = torch.randn(vocabulary, width, generator=generator) / width**0.5
    likely, other = (torch.rand(2, *shape, generator=generator) ** 3 * vocabulary).long()
    x = torch.randn(*shape, width, generator=generator) + top * w[likely]
    chance = torch.rand(shape, generator=generator)
    labels = torch.where(chance < 0.7, likely, other).masked_fill(chance > 0.9, -100)
    floats = (x, w, torch.randn(vocabulary, generator=generator))
    return [
        *(each.to(device, torch.bfloat16).requires_grad_() for each in floats),
        labels.to(device),
    ]


def step(function, *values):
    """The results, and then the gradients of the first."""
    results = function(*values)
    leaves = [each for each in values if each.requires_grad and results[0].requires_grad]
    gradients = torch.autograd.grad(results[0], leaves, allow_unused=True) if leaves else ()
    return [each.detach() for each in (*results, *gradients) if each is not None]


class InFp64(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {k: v for k, v in (kwargs or {}).items() if v is not torch.float32}
        return args[0] if function is torch.Tensor.float else function(*args, **kwargs)


def precise(function, *values):
    wide = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in values
    ]
    with InFp64():
        return step(function, *wide)


def assert_as_precise(found, baseline, exact):
    """No result is over 1.5 times as far from fp64 as the baseline's, or than fp32 allows."""
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in baseline]
    for i, (ours, theirs, wanted) in enumerate(zip(found, baseline, exact, strict=True)):
        error, allowed = ((each.double() - wanted).norm() for each in (ours, theirs))
        assert error <= 1.5 * allowed + 1e-6 * wanted.norm(), (i, error, allowed)
