"""Quantised weights. The differential test has the kernel's sizes, strides and epilogues."""

import copy

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.bench.inputs import make_inputs
from cutlass_templates.codegen.families.quantized import QuantizedTemplate
from cutlass_templates.runtime import tinygemm
from cutlass_templates.spec.quantization import GROUPS
from cutlass_templates.spec.quantized_config import QuantizedConfig
from tests import cache_models
from tests import quantized_models as models
from tests.drawn.decoding import decoded
from tests.gpu.helpers import assert_exact, build_all, exact, our_launches, randn

CUDA = torch.device("cuda", 0)
FORMS = [
    *("uint4b8-tiled-g32-offsets", "uint4-tiled-g256-points", "int4-swapped-g64-int8points"),
    *("int8", "int8-g128", "e4m3", "e4m3-channel-fp32", "e2m1-g32-e8m0"),
]
SIZE = 256


def problem_of(form, dtype):
    return ct.GemmProblem(SIZE, SIZE, SIZE, dtype, _quantized=form)


@pytest.fixture(scope="module")
def callers(shared_cache):
    config = QuantizedConfig(tile_m=64, tile_n=128)
    problems = {(x, y): problem_of(x, y) for x in FORMS for y in ("bf16", "fp16")}
    made = {key: QuantizedTemplate(x, "h100").generate(config) for key, x in problems.items()}
    build_all(made.values(), shared_cache)
    return made


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("form", FORMS)
def test_every_code_decodes_exactly(callers, form, dtype):
    """Column i is all of byte i, so a code that is NaN spoils no other. Scales are of any bits."""
    a, b, *factors = make_inputs(problem_of(form, dtype), CUDA)
    if "tiled" not in form:  # there, a column's bytes are not its own
        b.T.view(torch.uint8).copy_(torch.arange(SIZE, device=CUDA)[:, None])
    for shift in range(0, SIZE, 8) if "e8m0" in form else [None]:
        if shift is not None:
            factors[0].copy_(torch.arange(SIZE, device=CUDA).roll(shift))
        weight = decoded(form, b, *factors).to(a.dtype)
        found = callers[form, dtype](torch.eye(SIZE, device=CUDA, dtype=a.dtype), b, *factors)
        is_finite = weight.isfinite().all(0)
        assert_exact(found[:, is_finite], weight[:, is_finite])
        assert found[:, ~is_finite].isnan().all() and is_finite.sum() > SIZE // 2


@pytest.mark.parametrize("group", GROUPS)
def test_our_int4_weight_is_the_one_that_torch_packs_and_multiplies_by(group):
    codes = torch.randint(16, (64, 512), device=CUDA, dtype=torch.uint8)
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    pairs, own = randn(512 // group, 64, 2), tinygemm.quantization(group)
    tinygemm.require_our_order(own, CUDA)
    scales, offsets = pairs.double().repeat_interleave(group, 0).unbind(-1)
    weight = decoded(str(own), packed.view(64, -1).T, pairs.flatten(1))
    assert torch.equal(weight, (codes.T.double() - 8) * scales + offsets)
    identity = torch.eye(512, device=CUDA, dtype=torch.bfloat16)
    assert_exact(torch._weight_int4pack_mm(identity, packed, group, pairs), weight)


@pytest.mark.parametrize("name", ["int4", "int8", "e4m3", "mxfp4"])
def test_gemm_matches_dequantising_in_fp64(name):
    """With outlier channels. It repeats bit for bit, also in a CUDA graph."""
    a, weight = randn(3, 5, 1024), ct.QuantizedWeight(randn(200, 1024).T / 32, name)
    a[..., ::100] *= 50
    found, dense = ct.gemm(a, weight, out_dtype=torch.float32), weight.to_dense()
    assert ((found - exact(a, dense)).abs() <= 2**-18 * exact(a.abs(), dense.abs())).all()
    again, graph = torch.empty_like(found), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ct.gemm(a, weight, out=again)
    graph.replay()
    assert torch.equal(again, found)


@pytest.mark.parametrize("name", [*models.TORCHAO, "signed", "one scale"])
def test_a_model_is_one_launch_that_follows_its_weights(name, setting):
    """Coordinate descent, which torchao turns on, makes a sum of a product of one row."""
    setting("FORCE", 1)
    function, (_, *tensors) = models.at(name, 1)
    tensors = [each.cuda() for each in tensors]
    options = {"coordinate_descent_tuning": True}
    compiled = torch.compile(function, backend="cutlass", dynamic=False, options=options)
    for m in (1, 5):
        x = models.whole(-1, 1, m, models.K).cuda()
        assert_exact(compiled(x, *tensors), function(x, *tensors))
        tensors[0].copy_(tensors[0].view(torch.uint8).flip(0).view(tensors[0].dtype))
        assert_exact(compiled(x, *tensors), function(x, *tensors))
        assert our_launches(lambda x=x: compiled(x, *tensors)) == 1
    assert {entry.gemm.split()[-1] for entry in ct.report()} == {models.MODELS[name][2]}


@pytest.mark.parametrize("batch", [1, 4])
def test_a_torchao_qkv_launch_rotates_and_fills_the_cache(batch, setting):
    ao = pytest.importorskip("torchao.quantization")
    setting("FORCE", 1)
    put = cache_models.PUTS["counter"]
    model, inputs = cache_models.model_and_inputs(put, batch, 1, "cuda", width=1024, head=64)
    form = ao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d")
    form.set_inductor_config = False
    ao.quantize_(model, form)
    compiled = torch.compile(model, backend="cutlass")
    cache_models.assert_steps_agree(model, compiled, copy.deepcopy(model), inputs, steps=3)
    (entry,) = ct.report()
    assert "uint4b8-tiled" in entry.gemm and "+" in entry.gemm and "swap" in entry.fused
