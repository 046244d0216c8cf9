"""cuDNN's and the memory-efficient attention, on masks that are dropped or shared."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import cutlass_templates as ct
from cutlass_templates.inductor.graph.masks import Mask
from tests.attention_models import expanded
from tests.drawn.programs import distance
from tests.gpu.helpers import randn
from tests.mask_models import FULL, causal, packed, with_padding

KERNELS = ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION"]


def everything(q, k):
    return FULL["all keys are past"](q, k).expand(q.shape[0], 1, -1, -1)


def two_layers(mask):
    def function(q, k, v, *rest):
        kept = mask(q, k, *rest)
        for _ in range(2):
            count = q.shape[1] // k.shape[1]
            repeated = (expanded(x, count) if count > 1 else x for x in (k, v))
            q = F.scaled_dot_product_attention(q, *repeated, kept)
        return q

    return function


def inference(function, *inputs):
    return [function(*inputs)]


def training(function, *inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    result = function(*inputs)
    return [result, *torch.autograd.grad(result, inputs, inputs[2].detach())]


def assert_as_near_as_eager(run, kernel, compiled, function, *inputs):
    with sdpa_kernel(SDPBackend.MATH):
        expected = run(function, *(x.float() if x.is_floating_point() else x for x in inputs))
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        found, eager = run(compiled, *inputs), run(function, *inputs)
    for ours, theirs, exact in zip(found, eager, expected, strict=True):
        assert distance(ours, exact) < 1.25 * distance(theirs, exact)


def dropped(mask):
    return sum(entry.count for entry in ct.report() if entry.dropped == mask.value)


@pytest.mark.parametrize("run", [inference, training])
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_causal_mask_is_dropped_at_every_length(setting, kernel, run):
    """The first graph is static, and the later ones are dynamic."""
    setting("FORCE", 1)
    function = two_layers(packed)
    compiled = torch.compile(function, backend="cutlass")
    for tokens, calls in ((128, 2), (201, 4), (333, 4)):
        inputs = [randn(2, 4, tokens, 64) for _ in "qkv"]
        assert_as_near_as_eager(run, kernel, compiled, function, *inputs)
        assert dropped(Mask.CAUSAL) >= calls, ct.report()
    assert all(entry.dropped for entry in ct.report()), ct.report()


@pytest.mark.parametrize(("mask", "kind"), [(causal, Mask.CAUSAL), (everything, Mask.FULL)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_queries_may_be_fewer_than_keys(setting, kernel, mask, kind):
    setting("FORCE", 1)
    function = two_layers(mask)
    inputs = randn(2, 8, 72, 64), randn(2, 2, 200, 64), randn(2, 2, 200, 64)
    compiled = torch.compile(function, backend="cutlass")
    assert_as_near_as_eager(inference, kernel, compiled, function, *inputs)
    assert dropped(kind) == 2, ct.report()
    assert len(ct.report()) == 1 + (kernel == "CUDNN_ATTENTION"), ct.report()


@pytest.mark.parametrize("run", [inference, training])
def test_it_is_timed(run):
    function = two_layers(causal)
    compiled = torch.compile(function, backend="cutlass")
    inputs = [randn(2, 8, 1024, 64) for _ in "qkv"]
    assert_as_near_as_eager(run, "CUDNN_ATTENTION", compiled, function, *inputs)
    assert sum(entry.count for entry in ct.report()) == 2, ct.report()
    assert all(x.stock_us or "no faster" in x.notes[0] for x in ct.report()), ct.report()


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_padding_mask_that_layers_share_is_that_of_each_call(kernel):
    function = two_layers(with_padding)
    compiled = torch.compile(function, backend="cutlass")
    for lengths in ([[100], [37]], [[5], [99]]):
        is_token = (torch.arange(100) < torch.tensor(lengths)).cuda()
        inputs = [randn(2, 4, 100, 64) for _ in "qkv"]
        assert_as_near_as_eager(inference, kernel, compiled, function, *inputs, is_token)
    assert not ct.report()


@pytest.mark.parametrize("run", [inference, training])
def test_a_mask_of_whole_rows_gets_a_fused_kernel(setting, run):
    def function(q, k, v):
        rows = torch.arange(q.shape[1], device=q.device)[:, None] % 7 != 3
        heads = (x.transpose(1, 2) for x in (q, k, v))
        result = F.scaled_dot_product_attention(*heads, rows.expand(len(q), 1, -1, k.shape[1]))
        return result.transpose(1, 2).contiguous()

    setting("FORCE", int(run is training))
    inputs = [randn(8, 512, 4, 64) for _ in "qkv"]
    found = run(torch.compile(function, backend="cutlass"), *inputs)
    for ours, exact in zip(found, run(function, *(x.float() for x in inputs)), strict=True):
        assert distance(ours, exact) < 0.01
    assert not found[0][:, 3::7].any()
    (entry,) = (x for x in ct.report() if "attention" in x.gemm)
    assert entry.dropped or (run is inference and "no faster" in entry.notes[0]), entry
    assert not entry.dropped or len(ct.report()) == 1, ct.report()  # no product is left
