"""A head and its loss, under torch.compile and as a direct call."""

from functools import partial

import pytest
import torch
import torch.distributed.fsdp
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import cutlass_templates as ct
from cutlass_templates.bench.timer import Timing
from cutlass_templates.inductor import post_grad
from cutlass_templates.inductor.autotune import benchmark
from cutlass_templates.inductor.loss import (
    head,
    matcher,
    rewrite,
    selection,
    softmax,
    unaligned_logits,
)
from cutlass_templates.workload.reader import read_workload
from tests import loss_models
from tests.loss_models import assert_as_precise, inputs, precise, step

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _small(gpu, monkeypatch, setting):
    """Chunks have 128 tokens."""
    setting("FORCE", 1)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(rewrite, "MIN_LOGITS", 0)


@pytest.fixture
def traced(monkeypatch):
    """Our backend, as far as AOTAutograd. Gives the text of each graph that would be lowered."""
    texts = []

    def keep(module, _inputs, **_):
        texts.append(module.code)
        return torch._functorch.aot_autograd.make_boxed_func(module.forward)

    monkeypatch.setattr(post_grad, "_compile_or_leave", keep)
    with torch._inductor.config.patch(force_disable_caches=True):
        yield texts


def ours(function, **options):
    return torch.compile(function, backend="cutlass", fullgraph=True, **options)


def in_fp32(function):
    """As Inductor does, it rounds the product and nothing after it."""

    class Widening(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, target, types, args=(), kwargs=None):
            result = target(*args, **kwargs or {})
            return result.float() if target.__name__ in ("linear", "matmul") else result

    def run(*values):
        with Widening():
            results = function(*values)
        return [x.to(y.dtype) for x, y in zip(results, function(*values), strict=True)]

    return run


def check(function, values, compiled=None):
    found = step(compiled or ours(function), *values)
    assert_as_precise(found, step(in_fp32(function), *values), precise(function, *values))


def largest_chunk(gpu):
    launches = zip(gpu.problems, gpu.values, strict=True)
    return max(len(values[0]) for problem, values in launches if problem.layout == "rc")


def entry():
    (found,) = (x for x in ct.report() if "x" not in x.gemm or "loss" in x.gemm)
    return found


@pytest.mark.parametrize("function", loss_models.FUSED)
def test_no_graph_is_left_with_logits_of_its_own(function, traced):
    check(function, inputs(vocabulary=203, shape=(3, 50)))
    assert entry().kernel
    assert not any(x in text for text in traced for x in ("mm.default", "aten.exp.default"))


def test_through_inductor_at_two_lengths():
    function = loss_models.sliced
    compiled = ours(function, dynamic=True)
    for tokens in (20, 70):
        check(function, inputs(shape=(3, tokens)), compiled)
    assert entry().count == 1 and entry().kernel


def gradient_epilogues(gpu):
    return [x.epilogue for x in gpu.problems if x.layout == "cr"]


def test_the_last_gemm_scales_and_rounds_the_weights_gradient(gpu):
    """One compiled graph serves three chunks, two and one."""
    function, added = loss_models.torchtitan, "acc + total[m,n]"
    compiled, scaled = ours(function, dynamic=True), f"({added}) * scale"
    for tokens, expected in ((110, ["acc", added]), (50, ["acc"]), (20, [])):
        gpu.launches.clear()
        check(function, inputs(vocabulary=203, shape=(3, tokens)), compiled)
        assert gradient_epilogues(gpu) == [*expected, scaled]
    assert entry().count == 1


@pytest.mark.parametrize(
    ("function", "tokens"), [(loss_models.torchtitan, 40), (loss_models.sliced, 50)]
)
def test_one_chunk_or_a_trained_bias_defers_nothing(function, tokens, traced, gpu):
    check(function, inputs(shape=(3, tokens)))
    assert {x.outputs[0].dtype.name for x in gpu.problems if x.layout == "cr"} == {"fp32"}


def test_the_specs_fit_on_one_line_of_a_generated_comment():
    specs = head.Specs.parse(text := selection.spec_of(CAPPED, selection.tuned(CAPPED, CPU)))
    assert text.splitlines() == [text] and [*map(bool, specs)] == [True, True, True, False]


def test_a_recording_also_serves_more_tokens(traced, gpu, tmp_path):
    with ct.record(path := tmp_path / "work.csv"):
        step(ours(loss_models.torchtitan), *inputs())
    torch.compiler.reset()
    gpu.launches.clear()
    step(ours(loss_models.torchtitan), *inputs(shape=(3, 110)))
    recorded = {row.problem().graph for _, row in read_workload(path).rows}
    assert len(needed := {x.graph for x in gpu.problems}) == 4
    assert needed <= recorded


def test_another_vocabulary_or_fewer_labels_compile_again(traced):
    def picked(x, w, _, labels):
        return (F.linear(x, w).float().log_softmax(-1).gather(-1, labels[..., None].abs()).sum(),)

    compiled = ours(picked, dynamic=True)
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        check(picked, inputs(208, 64), compiled)
        check(picked, inputs(104, 128), compiled)
        *floats, labels = inputs(208, 64)
        check(picked, [*floats, labels[:, :7].contiguous()], compiled)
    assert ["head_loss" in text for text in traced[::2]] == [True, True, False]


def test_a_contrastive_loss_is_not_compiled_for_each_batch(traced):
    def contrastive(x):
        return F.cross_entropy((x @ x.tanh().T).float(), torch.arange(len(x)))

    compiled = ours(contrastive, dynamic=True)
    for batch in (24, 40):
        x = inputs(shape=(batch,))[0].detach()
        torch.testing.assert_close(compiled(x), contrastive(x))
    assert len(traced) == 1 and "classes may change" in entry().notes[0]


@pytest.mark.parametrize("trains", [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_only_what_is_trained_gets_a_gradient(trains, traced, gpu):
    *floats, labels = inputs()
    values = [x.requires_grad_(bool(y)) for x, y in zip(floats, trains, strict=True)]
    check(loss_models.sliced, [*values, labels])
    assert {len(x.matrices) for x in gpu.problems if x.layout == "rc"} == {1 + any(trains)}
    assert any(x.layout == "cr" for x in gpu.problems) == any(trains[1:])


def test_under_autocast(traced):
    values = [x.detach().float().requires_grad_() for x in inputs()[:3]] + inputs()[3:]
    function = torch.autocast("cpu", torch.bfloat16)(loss_models.hugging_face)
    with torch.autocast("cpu", torch.bfloat16):
        compiled = ours(loss_models.hugging_face)
        found = step(compiled, *values)
    exact = precise(loss_models.hugging_face, *values)
    assert_as_precise(found, step(function, *values), exact)
    assert entry().kernel


@pytest.mark.parametrize(
    ("function", "largest", "note"),
    [
        (loss_models.torchtitan, 128, "never stored"),
        (loss_models.hugging_face, 128, "the model returns them"),
        (loss_models.with_accuracy, 128, "detach_1 reads them"),
        (loss_models.log_probabilities, 300, "are kept"),
    ],
)
def test_chunks_and_what_holds_the_memory(function, largest, note, traced, gpu):
    step(ours(function), *inputs(shape=(3, 100)))
    assert largest_chunk(gpu) == largest
    assert note in entry().notes[0]


def test_many_tokens_with_their_own_gradients_are_recomputed(monkeypatch, traced, gpu):
    monkeypatch.setattr(matcher, "KEPT_LOGITS", 1000)
    check(loss_models.log_probabilities, inputs(shape=(3, 100)))
    assert largest_chunk(gpu) == 128


@pytest.mark.parametrize("function", [loss_models.capped, loss_models.sliced])
def test_returned_logits_keep_their_gradient(function, traced, logged):
    def both(run):
        def total(*values):
            loss, logits = run(*values)
            return (loss + 0.01 * logits.float().square().mean(),)

        return total

    values = inputs()
    found = step(both(ours(function)), *values)
    for each, expected in zip(found, precise(both(function), *values), strict=True):
        assert (each - expected).norm() < 0.02 * expected.norm()
    assert "got a gradient too" in logged.text


def test_returned_logits_can_be_changed_in_place(traced):
    values = inputs()
    loss, logits = ours(loss_models.hugging_face)(*values)
    logits.zero_()
    (found,), (expected,) = (
        torch.autograd.grad(x, values[0]) for x in (loss, loss_models.hugging_face(*values)[0])
    )
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("function", [loss_models.hugging_face, loss_models.torchtitan])
def test_every_label_ignored(function, traced):
    *floats, labels = inputs()
    values = [*floats, torch.full_like(labels, -100)]
    found, expected = step(ours(function), *values), step(function, *values)
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert found[0].isnan() and not found[-1].any()


class Model(torch.nn.Module):
    """Its head is tied to its embedding, and its layers are checkpointed."""

    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.loss = torch.nn.Embedding(203, 64), loss
        self.layers = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(2))

    def forward(self, words):
        x = self.embedding(words)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False).tanh()
        return self.loss(x, self.embedding.weight, None, words)


def _sharded(model):
    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    return torch.distributed.fsdp.fully_shard(model, mesh=mesh)


@pytest.mark.parametrize(
    "wrap", [partial(torch.nn.parallel.DistributedDataParallel, bucket_cap_mb=0.001), _sharded]
)
@pytest.mark.parametrize("loss", [loss_models.hugging_face, loss_models.across_a_break])
def test_under_data_parallelism(wrap, loss, traced, tmp_path, monkeypatch):
    monkeypatch.setattr(unaligned_logits, "MIN_LOGITS", 0)
    monkeypatch.setattr(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 1)  # DDP cuts the graph
    words, models = inputs()[3].abs(), [Model(loss).bfloat16() for _ in range(2)]
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for run in (torch.compile(wrap(models[0]), backend="cutlass"), models[1]):
            run(words)[0].backward()
        for own, theirs in zip(*(each.parameters() for each in models), strict=True):
            found = own.grad.full_tensor() if wrap is _sharded else own.grad
            assert (found - theirs.grad).norm() < 0.02 * theirs.grad.norm()
    finally:
        torch.distributed.destroy_process_group()
    if loss is loss_models.hugging_face:
        assert entry().kernel
    else:
        assert sum("gradients of" in x.gemm for x in ct.report()) == 1


def logits_of(x, w):
    return F.linear(x, w).flatten(0, 1).float()


def _weighted(x, w, b, labels):
    return F.cross_entropy(logits_of(x, w), labels, weight=b.detach().float().abs())


def _smoothed(x, w, b, labels):
    return F.cross_entropy(logits_of(x, w), labels, label_smoothing=0.1)


def _soft_labels(x, w, b, labels):
    return F.cross_entropy(logits_of(x, w), F.one_hot(labels, len(w)).float())


def _z_loss(x, w, b, labels):
    logits = logits_of(x, w)
    return F.cross_entropy(logits, labels) + logits.logsumexp(-1).square().mean()


def _part_of_the_vocabulary(x, w, b, labels):
    return F.cross_entropy(logits_of(x, w)[:, :100], labels % 100)


def _masked_in_place(x, w, b, labels):
    logits = logits_of(x, w)
    logits[:, 199] = -1e4
    return F.cross_entropy(logits, labels % 100)


def _x_changed_meanwhile(x, w, b, labels):
    x = x.detach().clone()
    logits = logits_of(x, w.detach())
    x[0].zero_()
    return F.cross_entropy(logits, labels)


def _over_the_tokens(x, w, b, labels):
    return logits_of(x, w).log_softmax(0).gather(1, labels[:, None]).sum()


def _two_picks(x, w, b, labels):
    return logits_of(x, w).log_softmax(1).gather(1, labels[:, None].expand(-1, 2)).sum()


def _learned_scale(x, w, b, labels):
    return F.cross_entropy(logits_of(x, w) * b[0], labels)


def _picked_tokens(x, w, b, labels):
    return F.cross_entropy(logits_of(x, w)[labels % 7], labels)


def _in_fp32(x, w, b, labels):
    return F.cross_entropy(logits_of(x.float(), w.float()), labels)


LEFT = {
    _weighted: "weighted",
    _smoothed: "smoothed",
    _soft_labels: "one int64",
    _z_loss: "with a gradient",
    _part_of_the_vocabulary: "whole vocabulary",
    _masked_in_place: "setitem reads its logits",
    _x_changed_meanwhile: "may change an operand",
    _over_the_tokens: "not over the vocabulary",
    _two_picks: "one int64",
    _learned_scale: "other than a constant",
    _picked_tokens: "picked by index",
    _in_fp32: "not computed in bf16",
}


@pytest.mark.parametrize("function", LEFT)
def test_what_is_not_covered_is_left_alone(function):
    def backend(module, _inputs):
        before = module.code
        assert rewrite.fuse_losses(module) == [] and module.code == before
        return module

    *floats, labels = inputs()
    torch.compile(function, backend=backend, fullgraph=True)(*floats, labels.flatten().abs())
    assert not entry().kernel and LEFT[function] in entry().notes[0]


@pytest.mark.parametrize(
    ("tokens", "defers", "ours_us", "is_taken"),
    [
        (40, False, 9.0, True),
        (60, False, 11.0, False),
        (70, False, 11.0, True),
        (85, True, 11.0, False),
        (86, True, 11.0, True),
    ],
)
def test_it_must_be_faster_or_save_memory(
    tokens, defers, ours_us, is_taken, monkeypatch, setting, traced
):
    """An fp32 weight defers nothing."""
    setting("FORCE", 0)
    monkeypatch.setattr(selection, "compare", lambda *_: benchmark.Outcome(ours_us, 10.0))
    x, w, *others = inputs(shape=(3, tokens))
    with torch.autocast("cpu", torch.bfloat16, enabled=not defers):
        ours(loss_models.torchtitan)(x, w if defers else w.float(), *others)
    assert bool(entry().kernel) == is_taken == ("head_loss" in traced[0])


def test_the_report_scales_a_chunks_times_to_all_the_tokens(monkeypatch, setting):
    setting("FORCE", 0)
    monkeypatch.setattr(selection, "compare", lambda *_: benchmark.Outcome(9.0, 10.0))
    ours(loss_models.torchtitan)(*inputs(shape=(3, 128)))
    assert (entry().ours_us, entry().stock_us) == (27.0, 30.0)


CAPPED = head.Head(
    vocabulary=203,
    width=64,
    has_bias=True,
    scale=0.02,
    cap=50.0,
    is_summed=False,
    trains=(True, True, True),
    logits_dtype="bf16",
)


def test_the_operator_is_checked_before_it_is_timed(monkeypatch, setting, tmp_path):
    setting("CACHE_DIR", tmp_path)
    timings, cpu = [], torch.device("cpu")

    def measure(timed, sets):
        timings.append(timed)
        return {name: Timing([9.0 if name == "ours" else 10.0]) for name in timed}

    monkeypatch.setattr(benchmark, "measure", measure)
    monkeypatch.setattr(selection, "set_count", lambda *_: 1)
    monkeypatch.setattr(selection.baseline, "nested_compile", lambda function, *_, **__: function)
    compare = partial(selection.compare, CAPPED, selection.tuned(CAPPED, cpu))
    assert compare(40, cpu) == compare(40, cpu) == benchmark.Outcome(9.0, 10.0)
    assert len(timings) == 1
    monkeypatch.setattr(softmax, "_REACH", torch.inf)
    monkeypatch.setattr(softmax, "_HEADROOM", -20.0)
    with pytest.raises(ct.DeviceError, match="disagrees"):
        compare(41, cpu)
