"""fp8, int8, TF32 and grouped products."""

from functools import partial

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.bench.library_calls import LibraryCalls, precision_of
from cutlass_templates.bench.reference import Reference
from tests import narrow_cases as cases
from tests import narrow_models as models
from tests.gpu.helpers import assert_exact, build_all, exact, ints, our_launches

CUDA = torch.device("cuda", 0)
#: (batch, m, n, k): one row, edges on every side, a batch or groups, several tiles for each CTA.
SIZES = [(1, 1, 16, 16), (1, 129, 272, 528), (5, 300, 400, 320), (2, 2100, 3088, 1040)]


def built(name, cache):
    callers = cases.callers(name)
    build_all(callers, cache)
    assert len(callers) >= 2
    return callers


@pytest.mark.parametrize("name", cases.PROBLEMS)
def test_kernels_match_fp64(name, shared_cache):
    faults = []
    for sizes in SIZES:
        reference = Reference(cases.problem(name, *sizes), CUDA)
        for caller in built(name, shared_cache):
            outs = reference.poisoned_outputs()
            caller(*reference.inputs, out=outs)
            if fault := reference.mismatch(outs):
                faults.append(f"{caller.config} at {sizes}: {fault}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    "ends", [[0, 0, 0, 0], [0, 0, 0, 300], [1, 2, 3, 131], [200, 100, -5, 9999], [300] * 4], ids=str
)
def test_any_offsets_touch_only_their_rows(ends, shared_cache):
    a, b = ints(300, 64), ints(4, 136, 64).mT
    offsets = torch.tensor([[end, -1] for end in ends], dtype=torch.int32, device="cuda")[:, 0]
    expected, start = torch.full((302, 136), 7.0, device="cuda", dtype=a.dtype), 0
    for weight, end in zip(b, ends, strict=True):
        end = min(max(end, start), 300)
        expected[1:][start:end], start = exact(a[start:end], weight), end
    for caller in built("grouped", shared_cache):
        framed = torch.full_like(expected, 7.0)
        caller(a, b, offsets, out=framed[1:-1])
        assert torch.equal(framed, expected), caller.config


def test_a_graph_reads_its_offsets_on_the_device():
    a, b = ints(300, 64), ints(2, 136, 64).mT
    offsets = torch.tensor([100, 300], dtype=torch.int32, device="cuda")
    ct.grouped_gemm(a, b, offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ct.grouped_gemm(a, b, offsets)
    for end in (0, 17, 299):
        offsets[0] = end
        graph.replay()
        assert_exact(out, torch.cat([exact(a[:end], b[0]), exact(a[end:], b[1])]))


def test_promoted_sums_keep_small_products_after_a_fast_call():
    a = torch.full((64, 16384), 1 / 8, device="cuda")
    a[:, 0] = 128
    a = a.to(models.E4M3)
    ct.fp8_gemm(a, a.T, fast_accum=True, out_dtype=torch.float32)
    found = ct.fp8_gemm(a, a.T, out_dtype=torch.float32)
    assert (found / 16640 - 1).abs().max() < 1e-3


def test_int8_sums_past_24_bits_are_exact():
    a = torch.randint(100, 128, (40, 8192), dtype=torch.int8, device="cuda")
    assert_exact(ct.gemm(a, a.T), exact(a, a.T))
    assert_exact(ct.gemm(a, a.T.contiguous()), exact(a, a.T))


def test_tf32_is_used_only_while_it_is_allowed():
    a, b = torch.randn(200, 512, device="cuda"), torch.randn(200, 512, device="cuda").T

    def error():
        return (ct.gemm(a, b) - exact(a, b)).norm() / exact(a, b).norm()

    with precision_of(cases.problem("tf32")):
        assert 1e-4 < error() < 4e-4  # truncation would give twice that of rounding
    assert error() < 2e-6


def test_tf32s_backward_runs_on_copies_at_any_number_of_tokens(setting):
    setting("FORCE", 1)
    compiled = torch.compile(models.halved, backend="cutlass")

    def gradients(function, x, w, upstream):
        leaves = [each.detach().requires_grad_() for each in (x, w)]
        return torch.autograd.grad(function(*leaves), leaves, upstream)

    with precision_of(cases.problem("tf32")):
        for tokens in (4096, 3000, 2999, 37):
            values = [ints(*x).float() for x in ((tokens, 1024), (800, 1024), (tokens, 800))]
            expected = gradients(models.halved, *(each.double() for each in values))
            for found, wanted in zip(gradients(compiled, *values), expected, strict=True):
                assert torch.equal(found.double(), wanted)
            assert our_launches(partial(gradients, compiled, *values)) == 3


@pytest.mark.parametrize("name", models.MODELS)
def test_torch_compile_makes_a_model_one_launch(name, setting):
    setting("FORCE", 1)
    function, inputs, _ = models.MODELS[name]
    inputs = [each.cuda() for each in inputs]
    compiled = torch.compile(function, backend="cutlass")
    assert_exact(compiled(*inputs).float().cpu(), models.expected(name))
    assert our_launches(lambda: compiled(*inputs)) == 1


@pytest.mark.parametrize("name", [name for name in models.MODELS if "blocks" in name])
def test_block_scales_mean_to_torch_what_they_mean_to_us(name):
    function, inputs, _ = models.MODELS[name]
    assert_exact(function(*(each.cuda() for each in inputs)).cpu(), models.expected(name))


@pytest.mark.parametrize(
    "name", ["fp8", "fp8_fast", "blocks", "column_blocks", "dequantised", "grouped"]
)
def test_the_baseline_computes_the_same(name):
    reference = Reference(cases.problem(name, 3 if "grouped" in name else 1, k=512), CUDA)
    (found,) = LibraryCalls(reference.problem)(*reference.inputs)
    torch.testing.assert_close(found, cases.lowest(reference), rtol=0.02, atol=0.05)
