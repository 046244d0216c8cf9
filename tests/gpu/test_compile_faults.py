"""The kinds of fault that give wrong numbers, through torch.compile."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.bench.library_calls import precision_of
from cutlass_templates.tune import api
from tests import fault_cases, kernel_cases, narrow_models
from tests.gpu.helpers import assert_exact, exact, ints, our_launches

#: Few, as each form of problem is a build.
FOR_OTHER_FAMILIES = [
    *("windows", "pitch_130", "columns_of_a_cat", "n_50257", "k_513", "one_buffer", "gram"),
    *("late", "batch_stride_0", "bias_m", "bias_expanded", "both_ways", "empty_k"),
]


@pytest.fixture(autouse=True)
def _forced(setting):
    setting("FORCE", 1)


@pytest.mark.parametrize(
    ("family", "dtype", "names"),
    [
        ("cute", torch.bfloat16, list(fault_cases.CASES)),
        ("dsl", torch.float16, FOR_OTHER_FAMILIES),
        ("collective", torch.float64, FOR_OTHER_FAMILIES),
    ],
    ids=["cute", "dsl", "collective"],
)
def test_awkward_models_are_exact(family, dtype, names, setting):
    setting("FAMILY", family)
    again = fault_cases.check(names, partial(ints, dtype=dtype))
    assert our_launches(again) == sum(fault_cases.CASES[name].launches for name in names)


def test_one_cache_serves_other_strides_and_other_factors():
    def function(c, a, b, alpha):
        return torch.addmm(c, a, b.T, alpha=alpha, beta=0.25).relu()

    c, b = ints(256, 264), ints(264, 128)
    late = ints(256 * 128 + 1)[1:].view(256, 128)
    compiled = torch.compile(function, backend="cutlass", dynamic=False)
    for a, alpha in (
        (ints(256, 128), 0.5),
        (late, 0.5),
        (ints(256, 130)[:, :128], 0.5),
        (ints(128, 256).T, 0.5),
        (ints(256, 128), 2.0),
    ):
        assert_exact(compiled(c, a, b, alpha), function(c.double(), a.double(), b.double(), alpha))
        assert our_launches(partial(compiled, c, a, b, alpha)) == 1


def test_sizes_that_were_aligned_when_compiled_may_stop_being_so():
    def function(x, w, bias, residual):
        return F.linear(x, w, bias).relu() + residual

    compiled = torch.compile(function, backend="cutlass", dynamic=True)
    for m, n, k in ((200, 264, 128), (65, 50257, 128), (129, 67, 513), (2, 3, 5)):
        inputs = (ints(m, k), ints(n, k), ints(n), ints(m, n))
        with torch.compiler.set_stance("default" if m == 200 else "fail_on_recompile"):
            assert_exact(compiled(*inputs), function(*(x.double() for x in inputs)))
            assert our_launches(partial(compiled, *inputs)) == 1


@pytest.mark.parametrize("config", [kernel_cases.SPLIT, kernel_cases.WORKSPACE], ids=str)
def test_split_k_serves_any_m(config, monkeypatch):
    monkeypatch.setattr(api, "tuned", lambda template, *_: template.generate(config))
    compiled, w = torch.compile(lambda x, w: x @ w.T, backend="cutlass"), ints(1024, 8192)
    ct.report(clear=True)
    for m in (4096, 1, 17, 129, 8192):
        x = ints(m, 8192)
        torch._dynamo.maybe_mark_dynamic(x, 0)
        assert_exact(compiled(x, w), exact(x, w.T))
        assert our_launches(partial(compiled, x, w)) == 1
    assert {entry.config for entry in ct.report()} == {str(config)}


def test_offsets_past_32_bits():
    a, b, row = ints(65536, 64), ints(32776, 64), ints(65536, 1)
    compiled = torch.compile(lambda: (a @ b.T) * row, backend="cutlass")
    assert_exact(compiled()[-200:], exact(a[-200:], b.T) * row[-200:])
    assert our_launches(compiled) == 1


def test_promoted_sums_keep_small_products_after_a_fast_compile():
    a, one = torch.full((64, 16384), 1 / 8, device="cuda"), torch.ones((), device="cuda")
    a[:, 0] = 128
    a = a.to(narrow_models.E4M3)

    @torch.compile(backend="cutlass")
    def product(fast):
        return torch._scaled_mm(a, a.T, one, one, out_dtype=torch.float32, use_fast_accum=fast)

    assert (product(True) / 16640 - 1).abs().max() > 1e-3
    assert (product(False) / 16640 - 1).abs().max() < 1e-3
    assert our_launches(lambda: (product(True), product(False))) == 2


def test_tf32_ends_when_it_is_switched_off():
    a, b = torch.randn(2, 200, 512, device="cuda")
    compiled = torch.compile(lambda: a @ b.T, backend="cutlass")

    def error():
        found = compiled()
        assert our_launches(compiled) == 1
        return (found - exact(a, b.T)).norm() / exact(a, b.T).norm()

    with precision_of(ct.GemmProblem(1, 1, 1, "tf32")):
        assert 1e-4 < error() < 4e-4
    assert error() < 2e-6


def test_narrow_and_grouped_products_take_windows_of_any_height():
    def function(x, w, x8, w8, scale, ones, tokens, experts, offsets):
        return (
            torch._scaled_mm(x[:, 16:144], w[:, 32:160].T, scale, ones, out_dtype=torch.bfloat16),
            torch._int_mm(x8[:, 16:144], w8[:, 32:160].T),
            torch._grouped_mm(tokens[:, 16:144], experts[:, :, 32:160].mT, offsets),
        )

    compiled = torch.compile(function, backend="cutlass")
    weights, ones = ints(3, 272, 192), torch.ones(1, 272, device="cuda")
    for m in (200, 17, 129):
        x, scale = ints(m, 160), 2 ** ints(m, 1, dtype=torch.float32)
        offsets = torch.tensor([5, 5, m], dtype=torch.int32, device="cuda")
        narrow = [y.to(t) for t in (narrow_models.E4M3, torch.int8) for y in (x, weights[0])]
        inputs = (*narrow, scale, ones, x, weights, offsets)
        first, _, last = exact(x[:, 16:144], weights[:, :, 32:160].mT)
        expected = (first * scale, first, torch.cat([first[:5], last[5:]]))
        for pair in zip(compiled(*inputs), expected, strict=True):
            assert_exact(*pair)
        assert our_launches(partial(compiled, *inputs)) == 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_fp32_outer_product_is_a_multiplication(dynamic, setting):
    def angles(frequencies, positions):
        return (frequencies @ positions).mT * 2, frequencies[0] @ positions[1]

    setting("FORCE", 0)
    inputs = (
        torch.randn(2, 1, 64, device="cuda").mT,
        torch.randn(2, 1, 600, device="cuda")[..., ::2],
    )
    found = torch.compile(angles, backend="cutlass", dynamic=dynamic)(*inputs)
    torch.testing.assert_close(found, angles(*inputs), rtol=0, atol=0, check_stride=True)
