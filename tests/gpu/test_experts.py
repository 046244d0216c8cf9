"""Mixture-of-experts layers. The differential test has the kernels' sizes, strides and indices."""

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.inductor.passes import dispatch_combine
from tests import expert_models as models
from tests.gpu.helpers import our_launches, randn


def poison_free_memory():
    """What torch's allocator hands out next has held NaN."""
    held = [
        torch.full((2**size,), torch.nan, device="cuda") for size in range(7, 22) for _ in range(8)
    ]
    del held


#: In training, "by bmm" also has fp32 products, which need not be ours.
LAYERS = [(x, False) for x in models.MODELS if x != "decoded"]
LAYERS += [(x, True) for x, _ in LAYERS if x != "by bmm"]


@pytest.mark.parametrize(("name", "is_training"), LAYERS)
def test_a_layer_is_right_for_any_routing(name, is_training, setting):
    setting("FORCE", 1)
    compiled = torch.compile(models.MODELS[name][0], backend="cutlass", dynamic=False)
    for routing in models.ROUTINGS:
        inputs = models.inputs_of(name, 700, routing, "cuda")
        poison_free_memory()
        models.assert_right(name, compiled, inputs, is_training)
    assert (
        our_launches(lambda: models.results(compiled, inputs, is_training)) >= 2 + 4 * is_training
    )
    assert all(each.kernel for each in ct.report())


def test_no_tokens_give_gradients_of_zero():
    a, b, offsets = randn(0, 64), randn(0, 32), torch.zeros(3, dtype=torch.int32, device="cuda")
    poison_free_memory()
    assert torch.equal(ct.grouped_gemm(a.T, b, offsets), a.new_zeros(3, 64, 32))
    assert ct.grouped_gemm((a, offsets[:0]), randn(3, 64, 32), offsets).shape == (0, 32)


def test_one_cuda_graph_serves_any_routing(setting):
    setting("FORCE", 1)
    compiled = torch.compile(models.MODELS["stacked"][0], backend="cutlass")
    held, graph = models.inputs_of("stacked", 700, device="cuda"), torch.cuda.CUDAGraph()
    compiled(*held)
    with torch.cuda.graph(graph):
        out = compiled(*held)
    for routing in models.ROUTINGS:
        held[1].copy_(models.inputs_of("stacked", 700, routing)[1])
        graph.replay()
        models.assert_right("stacked", lambda *_: out, held, False)


@pytest.mark.parametrize(
    ("experts", "chosen", "dtype"),
    [(8, 2, torch.float32), (32, 4, torch.bfloat16), (384, 8, torch.float32)],
)
def test_a_router_picks_the_experts_that_torch_picks(experts, chosen, dtype):
    scores, indices = models.assert_picks_as_a_stable_sort(999, experts, chosen, dtype, "cuda")
    assert torch.equal(indices.sort().values, scores.topk(chosen).indices.sort().values)


def test_scattered_tokens_reach_every_row(setting, monkeypatch):
    setting("FORCE", 1)
    monkeypatch.setattr(dispatch_combine, "MIN_SCATTERED_BYTES", 0)
    compiled = torch.compile(models.MODELS["stacked"][0], backend="cutlass")
    for routing in models.ROUTINGS:
        inputs = models.inputs_of("stacked", 700, routing, "cuda")
        poison_free_memory()
        models.assert_right("stacked", compiled, inputs, True)


def test_a_decode_step_is_right():
    compiled = torch.compile(models.decoded, backend="cutlass")
    models.assert_right("decoded", compiled, models.inputs_of("decoded", 3, device="cuda"), False)


def test_fp8_experts_take_their_scales_and_their_gate(setting):
    setting("FORCE", 1)
    compiled, (inputs, wanted) = (
        torch.compile(models.fp8_layer, backend="cutlass"),
        models.fp8_case("cuda"),
    )
    assert torch.equal(compiled(*inputs), wanted)
    assert torch.equal(models.fp8_layer(*inputs), wanted)
    assert our_launches(lambda: compiled(*inputs)) == 1
