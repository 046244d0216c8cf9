"""A head and its loss: as near to fp64 as plain torch.compile, and as good for training."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.inductor.loss import head, rewrite, unaligned_logits
from tests import loss_models
from tests.gpu.helpers import our_launches
from tests.loss_models import assert_as_precise, by_torch, directly, inputs, precise, step


def on_gpu(vocabulary=4000, shape=(4, 256), **options):
    return inputs(vocabulary, 256, shape, device="cuda", **options)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 2**21)
    monkeypatch.setattr(rewrite, "MIN_LOGITS", 0)


@pytest.mark.parametrize("function", loss_models.FUSED)
def test_each_spelling(function, setting):
    """A loss is one number, whose error may be near 0 by chance, so many draws are pooled."""
    setting("FORCE", 1)
    compiled, baseline = torch.compile(function, backend="cutlass"), torch.compile(function)
    for top in (0.0, 10.0, 25.0):
        draws = [on_gpu(top=top, seed=seed) for seed in range(24)]
        runs = (partial(step, compiled), partial(step, baseline), partial(precise, function))
        pooled = ([*map(torch.stack, zip(*(run(*x) for x in draws), strict=True))] for run in runs)
        assert_as_precise(*pooled)
    assert [bool(x.kernel) for x in ct.report()] == [True]
    assert all(map(torch.equal, step(compiled, *draws[0]), step(compiled, *draws[0])))


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"softcap": 30.0}], ids=str)
@pytest.mark.parametrize("vocabulary", [4000, 4003])
def test_a_direct_call_with_logits_of_any_size(options, vocabulary):
    for size, offset in ((1, 0.0), (1, -200.0), (40, 0.0)):
        x, w, b, labels = on_gpu(vocabulary, shape=(3, 333))
        values = [(x * size).detach().requires_grad_(), w, (b + offset).detach(), labels]
        found, theirs = step(directly(**options), *values), by_torch(**options)
        assert_as_precise(found, step(theirs, *values), precise(theirs, *values))
    assert our_launches(lambda: step(directly(**options), *values))


def test_one_cuda_graph_serves_losses_small_and_large(setting):
    setting("FORCE", 1)
    function, counters = loss_models.hugging_face, torch._dynamo.utils.counters["inductor"]
    skips = counters["cudagraph_skips"]
    compiled = torch.compile(function, backend="cutlass", mode="reduce-overhead")
    for size in (1, 1, 1, 40, 1):
        x, *others = on_gpu()
        values = [(x * size).detach().requires_grad_(), *others]
        found = [each.clone() for each in step(compiled, *values)]
        assert_as_precise(found, step(function, *values), precise(function, *values))
    assert counters["cudagraph_skips"] == skips


@pytest.mark.parametrize("vocabulary", [4000, 4003])
def test_a_deferred_gemm_serves_any_number_of_chunks(vocabulary, setting):
    setting("FORCE", 1)
    function = loss_models.torchtitan
    compiled = torch.compile(function, backend="cutlass", dynamic=True)
    for tokens, chunks in ((700, 5), (333, 2), (7, 1)):
        x, w, b, labels = on_gpu(vocabulary, shape=(3, tokens))
        values = [x, w, torch.zeros_like(b), labels]
        for ours, theirs in ((compiled, function), (directly(), by_torch())):
            found, expected = step(ours, *values), step(theirs, *values)
            assert_as_precise(found[-2:], expected[-2:], precise(theirs, *values)[-2:])
            assert our_launches(partial(step, ours, *values)) == 3 * chunks


def test_no_tokens():
    values = on_gpu(shape=(2, 0))
    found, expected = (step(each(), *values) for each in (directly, by_torch))
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_unaligned_logits_across_a_graph_break(mode, monkeypatch):
    monkeypatch.setattr(unaligned_logits, "MIN_LOGITS", 0)
    function = loss_models.across_a_break
    compiled = torch.compile(function, backend="cutlass", mode=mode)
    head_alone = torch.compile(lambda x, w, b: F.linear(x, w, b), backend="cutlass", mode=mode)

    def eager_loss(x, w, b, labels):
        logits = head_alone(x * 2, w, b)
        return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten()), logits

    for seed, tokens in enumerate((256, 256, 256, 99, 99, 99)):
        values = on_gpu(4003, shape=(4, tokens), seed=seed)
        values[3][0, :9] = 4002
        for run in (compiled, eager_loss):
            found = [each.clone() for each in step(run, *values)]
            assert_as_precise(
                found[1:], step(function, *values)[1:], precise(function, *values)[1:]
            )
    assert any("gradients of" in each.gemm for each in ct.report())


def test_it_is_checked_and_timed_where_nothing_forces_it(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 2**26)
    values = inputs(2**15, 256, (4, 512), device="cuda")
    step(torch.compile(loss_models.torchtitan, backend="cutlass"), *values)
    (entry,) = (x for x in ct.report() if "loss" in x.gemm)
    assert entry.stock_us or "no faster" in entry.notes[0]


def final_loss(seed, **options):
    """Each word is a function of the one before it, but one in five is random."""
    torch.manual_seed(seed)
    layers = [torch.nn.Embedding(1000, 256), torch.nn.GELU(), torch.nn.Linear(256, 1000)]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loss_of = torch.compile(lambda x, y: F.cross_entropy(model(x).float(), y), **options)
    losses = []
    for _ in range(300):
        words, noise = torch.randint(1000, (2, 2048), device="cuda")
        following = torch.where(torch.rand(2048, device="cuda") < 0.2, noise, words * 7 % 1000)
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(words, following)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    torch.compiler.reset()
    return torch.stack(losses[-20:]).mean().item()


def test_300_steps_end_at_the_baselines_loss(setting):
    setting("FORCE", 1)
    theirs = [final_loss(seed) for seed in range(3)]
    ours = final_loss(0, backend="cutlass")
    print(f"ours {ours:.4f}, and the baseline's for three seeds {theirs}")
    assert any(x.kernel and "loss" in x.gemm for x in ct.report())
    assert ours < 2.5 and abs(ours - theirs[0]) <= max(theirs) - min(theirs)
