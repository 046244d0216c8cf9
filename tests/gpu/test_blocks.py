"""Norms, rotary embeddings and early loads, as users meet them."""

import copy

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.inductor.passes import norm as norm_pass
from tests.block_models import LAYER_NORMS, NORMS, ROTATIONS, Blocks, block_inputs, error, halves
from tests.gpu.helpers import assert_exact, our_launches, randn

ROPE = """
x = acc * rsqrt(sum(acc * acc, n // 128) / 128 + 1e-5) * gain[n % 128]
x * cos[m, n % 128] + swap(x, 64, 128) * where(n % 128 < 64, -1, 1) * sin[m, n % 128]
"""


@pytest.mark.parametrize("m", [1, 8, 1030])
def test_gemm_tunes_qk_norm_and_rope(m, setting):
    setting("EFFORT", "fast")
    a, b, gain, cos, sin = randn(m, 520), randn(384, 520).T, randn(128), randn(m, 64), randn(m, 64)
    found = ct.gemm(a, b, ROPE, gain=gain, cos=cos.tile(2), sin=sin.tile(2))
    heads = F.rms_norm((a.double() @ b.double()).view(m, 3, 128), [128], gain.double(), 1e-5)
    expected = halves(heads, cos[:, None], sin[:, None]).flatten(1)
    torch.testing.assert_close(found.double(), expected, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("m", [1, 5])
def test_gemm_normalises_a(m):
    a, b, gain = 100 * randn(m, 1032), randn(200, 1032).T, randn(1032)
    found = ct.gemm(a, b, "a = rms_norm(a, 1 + gain[k], 1e-5); acc", gain=gain)
    expected = F.rms_norm(a.double(), [1032], 1 + gain.double(), 1e-5) @ b.double()
    torch.testing.assert_close(found.double(), expected, rtol=2**-8, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "sizes", "arguments"),
    [
        ({"qk_norm": True}, [(3, 200)], {"mode": "reduce-overhead"}),
        ({"stacked": True, "bias": True, "rotate": ROTATIONS["pairs"]}, [(2, 77)], {}),
        (
            {"norm": NORMS["gemma"], "qk_norm": True},
            [(2, 130), (3, 2), (5, 700)],
            {"dynamic": True},
        ),
        ({"norm": LAYER_NORMS["torch"], "stacked": True}, [(4, 400)], {}),
        ({"qk_norm": True}, [(1, 1)], {"mode": "reduce-overhead"}),
    ],
    ids=["prefill", "stacked", "dynamic", "layer norm", "decode"],
)
def test_layers_are_as_near_fp64_as_the_baseline(options, sizes, arguments, setting, monkeypatch):
    """But a fused LayerNorm's stream is stored in bf16, and so is only as near as eager's."""
    setting("FORCE", 1)
    monkeypatch.setattr(norm_pass, "MIN_DEFERRED_VALUES", 1)
    with torch.no_grad():
        model = Blocks(width=256, head=64, **options).bfloat16().cuda()
        exact, ours = (
            copy.deepcopy(model).double(),
            torch.compile(model, backend="cutlass", **arguments),
        )
        is_centred = options.get("norm") in LAYER_NORMS.values()
        theirs, limit = (model, 1.1) if is_centred else (torch.compile(model, **arguments), 1.5)
        for size in sizes * 3:
            inputs = [each.cuda() for each in block_inputs(*size, width=256, head=64)]
            expected = exact(*(x.double() for x in inputs))
            assert error(ours(*inputs), expected) <= limit * error(theirs(*inputs), expected)
    fused = " ".join(entry.fused or "" for entry in ct.report() if entry.kernel)
    assert all(
        x in fused for x in (["rms_norm"] if sizes == [(1, 1)] else ["swap", "rsqrt(", ", n)"])
    )


@pytest.mark.parametrize("m", [1, 8])
@pytest.mark.parametrize("first", [torch.nn.Identity(), torch.nn.ReLU()], ids=["late", "early"])
def test_weights_that_load_early_are_never_stale(m, first, setting):
    """Our own kernel writes them just before each call, and lets the next one start early."""
    setting("FORCE", 1)
    layers = (torch.nn.Linear(1024, 1024, False, "cuda", torch.bfloat16) for _ in range(4))
    model = torch.nn.Sequential(*(x for each in layers for x in (each, torch.nn.ReLU())))
    compiled = torch.compile(
        torch.nn.Sequential(first, model).requires_grad_(False), backend="cutlass"
    )
    eye, x = torch.eye(1024, device="cuda").bfloat16(), randn(m, 1024).abs()
    orders = [torch.randperm(1024, device="cuda") for _ in range(2)]
    sources = [eye[order] for order in orders]

    def step(source):
        for layer in model[::2]:
            ct.gemm(source, eye, out=layer.weight.data)
        return compiled(x)

    step(sources[0])
    assert our_launches(lambda: step(sources[0])) == 8
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [step(each) for each in sources]
    for _ in range(50):
        graph.replay()
        for found, order in zip(results, orders, strict=True):
            assert_exact(found, x[:, order[order][order][order]])
