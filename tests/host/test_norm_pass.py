"""Norms across GEMMs, and inside the GEMV kernel."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.autotune import benchmark
from cutlass_templates.inductor.passes import fusion
from cutlass_templates.inductor.passes import norm as norm_pass
from cutlass_templates.tune import api
from tests.block_models import (
    LAYER_NORMS,
    NORMS,
    OTHER_NORMS,
    Blocks,
    block_inputs,
    error,
    halves,
    llama_norm,
)
from tests.switches import without_split_k


@pytest.fixture(autouse=True)
def _any_norm_gains(gpu, monkeypatch, setting):
    torch.manual_seed(0)
    setting("EFFORT", "default")  # a lower one times no smaller fusion
    monkeypatch.setattr(norm_pass, "MIN_DEFERRED_VALUES", 1)
    monkeypatch.setattr(norm_pass, "MIN_ROWS_PER_COLUMN", 0.1)
    gpu.ours_us = lambda task, against: 1.0 if has_norm(task.problem) else 9.0


def has_norm(problem):
    return bool(problem.graph.norm or problem.reduced_outputs)


def notes():
    return " ".join(note for entry in ct.report() for note in entry.notes)


def chain(norm):
    def function(x, residual, first, gain, second, bias):
        hidden = F.linear(x, first) + residual
        return hidden, F.linear(norm(hidden, gain), second, bias)

    return function


def drawn(rows=6, dtype=torch.bfloat16):
    shapes = [(1, rows, 24), (1, rows, 64), (64, 24), (64,), (48, 64), (48,)]
    return [torch.randn(shape).to(dtype) for shape in shapes]


def run(function, *inputs, **options):
    """The compiled function must be about as near fp64 as eager is."""
    with torch.no_grad():
        found = torch.compile(function, backend="cutlass", **options)(*inputs)
        exact = function(*(each.double() for each in inputs))
        assert error(found, exact) <= 1.25 * error(function(*inputs), exact)


@pytest.mark.parametrize("name", NORMS)
def test_each_spelling_is_shared_between_two_gemms(gpu, name):
    run(chain(NORMS[name]), *drawn())
    producer, consumer = gpu.problems
    assert [x.reduced_axis for x in producer.outputs] == [""] * (1 + (name != "no gain")) + ["n"]
    assert "rsqrt" in consumer.epilogue


@pytest.mark.parametrize("name", NORMS)
def test_each_spelling_is_done_by_a_gemv(gpu, name):
    run(chain(NORMS[name]), *drawn(rows=1))
    norm = gpu.problems[1].graph.norm
    assert (bool(norm.gain), norm.offset, norm.eps) == (name != "no gain", name == "gemma", 1e-5)


@pytest.mark.parametrize("name", OTHER_NORMS)
def test_what_is_no_such_norm_is_left(gpu, name):
    """A sum along the tokens is a column's, and Inductor still applies it."""
    run(chain(OTHER_NORMS[name]), *drawn())
    assert not any(each.graph.norm for each in gpu.problems)
    axes = [x.axis for each in gpu.problems for x in each.graph.reductions]
    assert axes == ["m"] * (name == "along the tokens")


@pytest.mark.parametrize(("scale", "outlier", "mean"), [(1, 1e3, 0), (1e15, 1, 0), (1e-9, 1, 50)])
def test_the_error_does_not_depend_on_the_rows_size(gpu, scale, outlier, mean):
    x, residual, *rest = drawn(rows=40)
    residual[..., 3] *= outlier
    run(chain(llama_norm), x * scale, (residual + mean) * scale, *rest)
    assert has_norm(gpu.problems[0])


@pytest.mark.parametrize("name", LAYER_NORMS)
def test_each_layer_norm_leaves_only_its_two_sums(gpu, name):
    run(chain(LAYER_NORMS[name]), *drawn())
    assert [x.reduced_axis for x in gpu.problems[0].outputs] == ["", "n", "n"]
    gpu.assert_sides_agree(next(x for x in gpu.subgraphs if len(x.calls) == 2))


@pytest.mark.parametrize("name", ["torch", "no shift", "no gain"])
@pytest.mark.parametrize("is_gated", [False, True])
def test_a_layer_norm_before_a_row_major_weight(gpu, name, is_gated):
    def function(x, first, gain, second):
        y = LAYER_NORMS[name](x @ first + x + 20, gain) @ second
        return y[:, :32].relu() * y[:, 32:] if is_gated else y

    inputs = [torch.randn(shape).bfloat16() for shape in ((9, 128), (128, 128), 128, (128, 64))]
    module, exact = survey.trace(function, *inputs), function(*(x.double() for x in inputs))
    fusion.fuse(module.graph)
    module.recompile()
    assert error(module(*inputs), exact) <= 1.25 * error(function(*inputs), exact)
    assert has_norm(gpu.problems[0]) and gpu.problems[1].layout == "rr"
    assert len(gpu.problems[1].graph.products) == 1 + is_gated


@pytest.mark.parametrize("mean", [0, 10, 100])
def test_a_layer_norms_own_error_does_not_grow_with_the_mean(gpu, mean):
    x, residual, first, gain, second, bias = drawn(rows=40)
    function = torch.compile(chain(LAYER_NORMS["torch"]), backend="cutlass")
    hidden, found = function(x, residual + 5 * mean, first, gain, second, bias)
    normed = LAYER_NORMS["torch"](hidden.double(), gain.double())
    assert error(found, F.linear(normed, second.double(), bias.double())) < 0.003
    assert has_norm(gpu.problems[0])


def test_a_layer_norm_before_stacked_weights(gpu):
    model, inputs = Blocks(norm=LAYER_NORMS["torch"], stacked=True).bfloat16(), block_inputs(1, 30)
    with torch.no_grad():
        found, eager = torch.compile(model, backend="cutlass")(*inputs), model(*inputs)
        exact = model.double()(*(x.double() for x in inputs))
    assert error(found, exact) <= 1.25 * error(eager, exact)
    assert [*map(has_norm, gpu.problems)] == [False, True] * 3 + [False] * 2


@pytest.mark.parametrize(("rows", "dynamic"), [(4, False), (6, True)])
def test_a_layer_norm_stays_if_the_weights_may_be_the_larger(gpu, rows, dynamic):
    inputs = drawn(rows)
    for each in inputs[:2] * dynamic:
        torch._dynamo.mark_dynamic(each, 1)
    run(chain(LAYER_NORMS["torch"]), *inputs)
    assert "to repay a pass over the weights" in notes()


def test_a_norm_straight_after_a_gemm(gpu):
    x, _, first, gain, second, _ = drawn()
    run(lambda x, a, g, b: F.linear(llama_norm(F.linear(x, a), g), b), x, first, gain, second)
    assert [len(each.outputs) for each in gpu.problems] == [2, 1]


def test_an_fp32_residual_stream_under_autocast(gpu):
    x, residual, first, gain, second, bias = drawn(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        run(chain(llama_norm), x, residual, first, gain, second, bias)
    assert [x.dtype.name for x in gpu.problems[0].outputs] == ["fp32", "bf16", "fp32"]


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(
    ("batch", "tokens", "dynamic"), [(1, 5, False), (3, 5, True), (1, 1, False)]
)
def test_a_layer_is_four_launches_with_no_norm_between(gpu, stacked, batch, tokens, dynamic):
    model, inputs = Blocks(qk_norm=True, stacked=stacked).bfloat16(), block_inputs(batch, tokens)
    with torch.no_grad():
        found, eager = (
            torch.compile(model, backend="cutlass", dynamic=dynamic)(*inputs),
            model(*inputs),
        )
        exact = model.double()(*(x.double() for x in inputs))
    assert error(found, exact) <= 1.25 * error(eager, exact)
    expected = [True, False] * 4 if tokens == 1 else [False, True] * 3 + [False] * 2
    assert [*map(has_norm, gpu.problems)] == expected
    assert [x.graph.has_heads for x in gpu.problems] == [True, False, False, False] * 2


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_first_reader_with_no_work_on_its_heads_costs_its_siblings_no_rotation(gpu, tokens):
    def function(x, first, gain, plain, rotated, cos, sin):
        normed = llama_norm(F.linear(x, first), gain)
        v = F.linear(normed, plain).flip(-1)
        k = F.linear(normed, rotated).unflatten(-1, (-1, 32)).transpose(1, 2)
        return v, halves(k, cos, sin)

    x, *tables = block_inputs(1, tokens)
    shapes = (288, 64), (288,), (64, 288), (64, 288)
    inputs = x, *(torch.randn(shape).bfloat16() for shape in shapes), *tables
    run(function, *inputs, options={"reorder_for_locality": False})
    assert any(map(has_norm, gpu.problems))
    assert [x.graph.has_heads for x in gpu.problems] == [False, True]


def test_both_calls_are_timed_as_one_subgraph(gpu):
    run(chain(llama_norm), *drawn())
    (subgraph,) = {each for each in gpu.subgraphs if len(each.calls) == 2}
    assert not subgraph.needs_inductor
    gpu.assert_sides_agree(subgraph)


def test_it_must_save_more_than_both_gemms_would_apart(gpu):
    gpu.ours_us = lambda task, against: 3.0 if has_norm(task.problem) else 6.0
    run(chain(llama_norm), *drawn())
    assert not any(map(has_norm, gpu.problems))
    assert "a smaller fusion saves 8.0 us" in notes()


@pytest.mark.parametrize(
    ("plain_us", "normed_us", "is_fused"),
    [(5.0, 5.8, True), (5.0, 6.2, False), (50.0, 50.8, False)],
)
def test_a_short_gemv_takes_a_norm_that_costs_it_less_than_a_launch(
    gpu, monkeypatch, plain_us, normed_us, is_fused
):
    """The plain one seems to save more, as Inductor has picked a slow kernel for its baseline."""

    def compare(task, *_):
        ours_us, saved_us = (normed_us, 1.0) if has_norm(task.problem) else (plain_us, 5.0)
        return benchmark.Outcome(ours_us, ours_us + saved_us)

    monkeypatch.setattr(benchmark, "run", compare)
    run(chain(llama_norm), *drawn(rows=1))
    assert has_norm(gpu.problems[-1]) == is_fused


@pytest.mark.parametrize("is_fused", [False, True])
def test_only_the_fusion_that_is_taken_is_tuned_for_other_sizes(gpu, monkeypatch, is_fused):
    tuned = set()

    def tune(template, *_):
        tuned.add((template.problem.m, has_norm(template.problem), template.problem.n))
        return template.generate()

    monkeypatch.setattr(api, "tuned", tune)
    gpu.ours_us = lambda task, against: 3.0 if has_norm(task.problem) else 6.0 + 3 * is_fused
    inputs = drawn()
    for each in inputs[:2]:
        torch._dynamo.mark_dynamic(each, 1)
    run(chain(llama_norm), *inputs)
    producers = {(m, is_normed) for m, is_normed, n in tuned if n == 64}
    assert producers == {(6, not is_fused), *((m, is_fused) for m in (6, 64, 192, 768, 4096))}


def test_fp16_could_overflow_before_the_row_is_scaled(gpu):
    x, residual, first, gain, second, bias = drawn(dtype=torch.float16)
    run(chain(llama_norm), x, residual * 1e4, first, gain * 20, second, bias)
    assert "only bf16 has the range" in notes()


def test_a_norm_that_is_also_returned_stays(gpu):
    def function(x, residual, first, gain, second, bias):
        normed = llama_norm(F.linear(x, first) + residual, gain)
        return normed, F.linear(normed, second, bias)

    run(function, *drawn())
    assert "more than GEMMs read it" in notes()


def test_a_small_norm_stays(gpu, monkeypatch):
    monkeypatch.setattr(norm_pass, "MIN_DEFERRED_VALUES", 6 * 64 + 1)
    run(chain(llama_norm), *drawn())
    assert "too small to gain" in notes()


def test_training_keeps_its_algebra_even_where_nothing_is_saved(gpu):
    def function(*inputs):
        return torch.utils.checkpoint.checkpoint(chain(llama_norm), *inputs, use_reentrant=False)

    inputs = [each.requires_grad_() for each in drawn()]
    torch.compile(function, backend="cutlass")(*inputs)[1].sum().backward()
    assert gpu.problems and not any("rsqrt" in (x.epilogue or "") for x in gpu.problems)
    assert "a backward pass would compute it otherwise" in notes()


@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize(
    ("switch", "reason"),
    [
        (without_split_k, "fixed order"),
        (lambda: torch._inductor.config.patch(emulate_precision_casts=True), "round as eager"),
    ],
)
def test_switches_that_fix_the_bits_turn_it_off(gpu, switch, reason, rows):
    with switch():
        run(chain(llama_norm), *drawn(rows))
    assert not any(map(has_norm, gpu.problems))
    assert reason in notes()
