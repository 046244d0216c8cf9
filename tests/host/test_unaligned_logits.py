"""Logits of an odd vocabulary that leave their graph."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import cutlass_templates as ct
from cutlass_templates.inductor.loss import unaligned_logits
from tests.loss_models import across_a_break, assert_as_precise, inputs, precise, step


@pytest.fixture(autouse=True)
def _small(gpu, monkeypatch):
    monkeypatch.setattr(unaligned_logits, "MIN_LOGITS", 0)


@pytest.fixture
def copies(monkeypatch):
    """The shape of each gradient that was copied to pad it."""
    found, padded = [], unaligned_logits._padded
    monkeypatch.setattr(
        unaligned_logits, "_padded", lambda head, x: found.append(x.shape) or padded(head, x)
    )
    return found


def is_taken():
    return any("gradients of" in each.gemm for each in ct.report())


def ours(function, **options):
    return torch.compile(function, backend="cutlass", **options)


@pytest.mark.parametrize("vocabulary", [201, 207])
def test_a_loss_in_the_next_graph_writes_padded_rows(vocabulary, copies):
    compiled, baseline = ours(across_a_break), torch.compile(across_a_break)
    for tokens in (20, 31):  # the second compiles for any length
        values = inputs(vocabulary, shape=(3, tokens))
        values[3][0, :3] = vocabulary - 1
        found = step(compiled, *values)
        assert_as_precise(found, step(baseline, *values), precise(across_a_break, *values))
    assert is_taken() and not copies


def test_under_autocast(copies):
    values = [x.detach().float().requires_grad_() for x in inputs(203)[:3]] + inputs(203)[3:]
    found, theirs = (
        step(torch.autocast("cpu", torch.bfloat16)(each), *values)
        for each in (ours(across_a_break), torch.compile(across_a_break))
    )
    assert_as_precise(found, theirs, precise(across_a_break, *values))
    assert is_taken() and not copies


def _beside_nans(gradient):
    return F.pad(gradient, (0, 5), value=torch.nan)[..., :-5]


@pytest.mark.parametrize(
    ("form", "is_copied"),
    [
        (torch.clone, True),
        (_beside_nans, False),
        (lambda x: x[:1, :1].expand_as(x), True),
        (lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0), True),
    ],
)
@pytest.mark.parametrize("trains", [(1, 1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_a_gradient_of_any_strides_from_outside(form, is_copied, trains, copies):
    values = [x.round().detach() for x in inputs(203, top=0.0)[:3]]
    leaves = [x.requires_grad_() for x, y in zip(values, trains, strict=True) if y]
    upstream = form(torch.randint(-1, 2, (3, 20, 203)).bfloat16())
    found, expected = (
        torch.autograd.grad(run(*values), leaves, upstream)
        for run in (ours(lambda x, w, b: F.linear(x, w, b)), F.linear)
    )
    assert all(map(torch.equal, found, expected))
    assert is_taken() and bool(copies) == is_copied


def test_a_tied_weight_and_logits_that_change_in_place():
    def model(words, w):
        hidden = F.embedding(words, w).tanh()
        return F.linear(hidden[:, 1:], w), hidden

    def total(run, w, words):
        logits, hidden = run(words, w)
        return (logits.mul_(2).float().square().sum() + hidden.sum(),)

    _, w, _, labels = inputs(203)
    found, theirs = (
        step(lambda *x, run=run: total(run, *x), w, labels.abs()) for run in (ours(model), model)
    )
    exact = precise(lambda *x: total(model, *x), w, labels.abs())
    assert_as_precise(found[1:], theirs[1:], exact[1:])
    assert is_taken()


def _read_again(x, w):
    return (logits := F.linear(x, w)), logits.sum()


def _x_changed_afterwards(x, w):
    logits = F.linear(x := x * 2, w.detach())
    x[0].zero_()
    return (logits,)


def _aligned(x, w):
    return (F.linear(x, w[:200]),)


@pytest.mark.parametrize("function", [_read_again, _x_changed_afterwards, _aligned])
def test_what_stays_in_the_graph(function):
    def backend(module, _inputs):
        before = module.code
        assert unaligned_logits.detach(module) == [] and module.code == before
        return module

    torch.compile(function, backend=backend, fullgraph=True)(*inputs(203)[:2])


def test_any_other_gradient_of_that_width_stays_contiguous():
    logits = F.linear(*inputs(203)[:2])
    (found,) = torch.autograd.grad(ours(lambda x: x.float().exp().sum())(logits), logits)
    assert found.is_contiguous()


def _twice(function, *values):
    loss, _ = function(*values)
    loss.backward(retain_graph=True)
    loss.backward()


def _checkpointed(function, *values):
    checkpoint(function, *values, use_reentrant=False)[0].backward()


def _with_a_hook(function, *values):
    loss, logits = function(*values)
    logits.register_hook(lambda gradient: gradient.mul_(2))
    (loss + logits[..., -1].float().mean()).backward()


def _by_compiled_autograd(function, *values):
    loss, _ = function(*values)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()


@pytest.mark.parametrize("train", [_twice, _checkpointed, _with_a_hook, _by_compiled_autograd])
def test_other_ways_to_run_backward(train):
    own, theirs = inputs(203, top=3.0), inputs(203, top=3.0)
    with torch._functorch.config.patch(donated_buffer=False):
        train(ours(across_a_break), *own)
    train(across_a_break, *theirs)
    for found, expected in zip(own[:3], theirs[:3], strict=True):
        assert (found.grad - expected.grad).norm() < 0.01 * expected.grad.norm()
    assert is_taken()
