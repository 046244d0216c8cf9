"""Training steps, whose gradients are held against fp64's, eager's and plain Inductor's."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn

import cutlass_templates as ct
from cutlass_templates.bench.profile import kernel_counts
from cutlass_templates.inductor.autotune import selection
from cutlass_templates.inductor.lowering import dispatch
from tests.block_models import NORMS, Blocks, block_inputs, error
from tests.gpu.helpers import assert_exact, ints, our_launches
from tests.training_models import (
    Checkpointed,
    Encoder,
    accumulate,
    accumulated,
    assert_as_close,
    exact_step,
    first_dropout,
    results_of,
    step,
)

ours = partial(torch.compile, backend="cutlass")


@pytest.fixture(autouse=True)
def _few_builds(monkeypatch, setting):
    monkeypatch.setattr(selection, "BUCKETS", {math.inf: 512})
    setting("FORCE", 1)


def fused():
    return [entry.fused for entry in ct.report() if entry.kernel and entry.fused]


def inputs(batch, tokens, dtype):
    return [each.cuda() for each in block_inputs(batch, tokens, 256, 64, dtype)]


def test_dropout_keeps_the_baselines_values():
    leaves = [x.requires_grad_() for x in (ints(3, 8, 64), ints(96, 64), ints(32, 96))]
    found, baseline = (
        results_of(each(first_dropout), leaves, *leaves) for each in (ours, torch.compile)
    )
    assert_exact(found[0], baseline[0])
    assert error(found[1:], [x.double() for x in baseline[1:]]) < 0.004
    assert sum("!= 0.0" in each for each in fused()) == 2


@pytest.mark.parametrize("form", ["bf16", "autocast", "checkpoint", "timed"])
def test_layers_with_dropout_give_the_baselines_gradients(form, setting):
    """Another mask would move each gradient by half its size."""
    setting("FORCE", int(form != "timed"))
    dtype = torch.float32 if form == "autocast" else torch.bfloat16
    model, x = Encoder(256).to("cuda", dtype), inputs(3, 100, dtype)[0]
    model = Checkpointed(model) if form == "checkpoint" else model
    found, baseline = (
        step(model, x, compile=each, autocast=form == "autocast") for each in (ours, torch.compile)
    )
    assert error(found, [each.double() for each in baseline]) < 0.02
    if form == "timed":
        assert any(entry.ours_us for entry in ct.report())
    else:
        assert any("!= 0.0" in each for each in fused())
        assert any(each.count(", m)") == 2 for each in fused())


def test_a_layer_norms_gradients_at_any_length():
    model = Encoder(256, rate=0).bfloat16().cuda()
    runs = [partial(each, dynamic=True) for each in (ours, torch.compile)]
    for size in ((3, 100), (5, 333)):
        x = inputs(*size, torch.bfloat16)[0]
        found, baseline = (step(model, x, compile=each) for each in runs)
        assert_as_close(found, exact_step(model, x), step(model, x), baseline)
    assert any(each.count(", m)") == 2 for each in fused())


@pytest.mark.parametrize("form", ["bf16", "autocast", "checkpoint", "dynamic", "stacked"])
def test_a_block_with_a_qk_norm_and_rope(form):
    dtype, autocast = (torch.float32, True) if form == "autocast" else (torch.bfloat16, False)
    norm = NORMS["torch" if form == "stacked" else "llama"]
    model = Blocks(1, width=256, head=64, norm=norm, qk_norm=True, stacked=form == "stacked")
    model = (Checkpointed(model) if form == "checkpoint" else model).to("cuda", dtype)
    runs = [partial(each, dynamic=form == "dynamic") for each in (ours, torch.compile)]
    for size in [(3, 100), (2, 333)][: 1 + (form == "dynamic")]:
        values = inputs(*size, dtype)
        found, baseline = (step(model, *values, compile=x, autocast=autocast) for x in runs)
        eager = step(model, *values, autocast=autocast)
        assert_as_close(found, exact_step(model, *values), eager, baseline)
    assert any("n // 64" in each and "swap(" in each for each in fused())
    assert any(", m)" in each for each in fused())


@pytest.mark.parametrize(
    ("rows", "size"), [(600, (264, 136)), (8192, (128, 128)), (72, (1024, 2048))]
)
def test_a_gradient_is_accumulated_in_place_by_one_launch(rows, size):
    grad, dy, x = ints(*size, dtype=torch.float32), 7 * ints(rows, size[0]), 3 * ints(rows, size[1])
    compiled, product = ours(accumulate, dynamic=False), (dy.T.double() @ x.double()).bfloat16()
    expected = grad + 2 * product.float()
    for _ in range(2):
        compiled(grad, dy, x)
    assert_exact(grad, expected)
    call = partial(compiled, grad, dy, x)
    assert our_launches(call) == kernel_counts(call).total() == 1


@pytest.mark.parametrize("autocast", [False, True])
@torch._inductor.config.patch(shape_padding=False)
def test_compiled_autograd_accumulates_in_the_epilogue(autocast, monkeypatch):
    """Inductor decides by a timing whether to pad K, which would change the gradients' layout."""
    specs, programs_of = set(), dispatch.programs_of
    monkeypatch.setattr(dispatch, "programs_of", lambda *x: specs.add(x[0]) or programs_of(*x))
    dtype = torch.float32 if autocast else torch.bfloat16
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)).to("cuda", dtype)
    batches = [inputs(3, 100, dtype)[0] for _ in range(3)]
    exact = accumulated(copy.deepcopy(model).double(), [x.double() for x in batches])
    found, *others = (accumulated(model, batches, x, autocast) for x in (ours, torch.compile, None))
    assert_as_close(found, exact, *others)
    problems = (dispatch.task_of(each).problem for each in specs)
    assert [len(x.graph.inputs) for x in problems if x.layout == "cr"] == [1, 1], ct.report()
