"""QK-norm and RoPE, found in graphs however they are spelled."""

import copy

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.inductor.autotune import subgraph_text
from cutlass_templates.inductor.passes.rewrite import Rewrite
from cutlass_templates.spec.siblings import Siblings
from tests.block_models import NORMS, OTHER_ROTATIONS, ROTATIONS, Block, block_inputs, error, halves
from tests.host.stand_in import ints
from tests.switches import without_split_k

QKV = Siblings("n", (128, 64, 64))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def projected(block, *inputs, **options):
    """Runs the compiled projections, which must be as near fp64 as eager's."""
    block = block.to(inputs[0].dtype)
    with torch.no_grad():
        found = torch.compile(block.project, backend="cutlass", **options)(*inputs)
        eager = block.project(*inputs)
        exact = copy.deepcopy(block).double().project(*(x.double() for x in inputs))
    assert error(found, exact) <= 1.05 * error(eager, exact)
    assert [x.is_contiguous() for x in found] == [x.is_contiguous() for x in eager]


def notes():
    return " ".join(note for entry in ct.report() for note in entry.notes)


def assert_one_launch(gpu):
    assert [(x.siblings, x.problem.graph.has_heads) for x in gpu.launches] == [(QKV, True)]


@pytest.mark.parametrize("name", ROTATIONS)
def test_each_rotation_is_in_the_launch_of_q_k_and_v(gpu, monkeypatch, name):
    # For timing, shared and tiled tables are drawn at random. Here both sides compute them.
    build = Rewrite.build
    monkeypatch.setattr(subgraph_text, "_OTHER_FUSIBLE", (*subgraph_text._OTHER_FUSIBLE, "repeat"))
    monkeypatch.setattr(Rewrite, "build", lambda *args, shared=None: build(*args))
    projected(Block(rotate=ROTATIONS[name]), *block_inputs(2, 5))
    assert_one_launch(gpu)
    assert gpu.problems[0].graph.swap_distance
    (rotating,) = (x for x in gpu.subgraphs if x.calls[0][0].problem.graph.has_heads)
    gpu.assert_sides_agree(rotating)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", ROTATIONS)
def test_and_in_a_decode_step_whose_rows_share_one_position(gpu, name, batch):
    projected(Block(rotate=ROTATIONS[name]), *block_inputs(batch, 1))
    assert_one_launch(gpu)
    assert len(gpu.problems[0].outputs) == 1 and len(gpu.problems[0].graph.inputs) >= 2


@pytest.mark.parametrize("name", ["llama", "gemma", "torch", "by a sum and a division"])
def test_each_qk_norm_is_there_too(gpu, name):
    projected(Block(norm=NORMS[name], qk_norm=True, bias=name == "llama"), *block_inputs(2, 5))
    assert_one_launch(gpu)
    assert "n // 32" in gpu.problems[0].epilogue


@pytest.mark.parametrize("name", OTHER_ROTATIONS)
def test_what_no_swap_does_is_left(gpu, name):
    projected(Block(rotate=OTHER_ROTATIONS[name]), *block_inputs(2, 5))
    assert [(x.siblings, x.problem.graph.has_heads) for x in gpu.launches] == [(QKV, False)]
    assert ("its heads is not fused" in notes()) == (not name.startswith("across"))


@pytest.mark.parametrize("bias", [False, True])
def test_a_stacked_weight_is_cut_into_siblings(gpu, bias):
    block = Block(stacked=True, qk_norm=True, bias=bias)
    projected(block, *block_inputs(2, 5, dtype=torch.float16))
    assert_one_launch(gpu)


@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (3, 1), (1, 7), (4, 4)])
@pytest.mark.parametrize("own_positions", [False, True])
def test_each_row_reads_its_own_position(gpu, batch, tokens, own_positions):
    x, cos, sin = block_inputs(batch, tokens)
    if own_positions:
        cos, sin = (y.view(batch, 1, tokens, -1) for y in block_inputs(1, batch * tokens)[1:])
    projected(Block(qk_norm=True), x, cos, sin)
    assert_one_launch(gpu)


def test_one_compilation_serves_every_size(gpu):
    block = Block(qk_norm=True)
    for batch, tokens in ((2, 5), (3, 9), (5, 70)):
        projected(block, *block_inputs(batch, tokens), dynamic=True)
    assert [each.problem.graph.has_heads for each in gpu.launches] == [True] * 3
    assert sum(entry.count for entry in ct.report()) == 1


def test_every_layer_reads_one_copy_of_a_table(gpu):
    blocks = [Block().bfloat16() for _ in range(3)]

    def layers(x, *tables):
        return [each.project(x + i, *tables) for i, each in enumerate(blocks, 1)]

    with torch.no_grad():
        torch.compile(layers, backend="cutlass")(*block_inputs(2, 5))
    tables = [[x.data_ptr() for x in each if x.shape == (10, 32)] for each in gpu.values]
    assert len(tables) == 3 and len({*(x for each in tables for x in each)}) == 2


def test_a_gain_for_each_head_is_an_input_by_column(gpu):
    def function(x, weight, gain):
        heads = F.linear(x, weight).unflatten(-1, gain.shape)
        return F.rms_norm(heads, gain.shape[-1:], eps=1e-6) * gain

    inputs = [torch.randn(x).bfloat16() for x in ((5, 24), (64, 24), (4, 16))]
    found = torch.compile(function, backend="cutlass")(*inputs)
    assert error(found, function(*(x.double() for x in inputs))) < 0.005
    assert [x.kind for x in gpu.problems[0].graph.inputs] == ["n"]


def test_a_step_that_is_read_elsewhere_ends_the_epilogue(gpu):
    def function(x, weight, cos, sin):
        normed = F.rms_norm(F.linear(x, weight).unflatten(-1, (2, 32)), (32,), eps=1e-6)
        return normed, halves(normed.transpose(1, 2), cos, sin)

    x, cos, sin = block_inputs(2, 5)
    inputs = (x, torch.randn(64, 64).bfloat16(), cos, sin)
    found = torch.compile(function, backend="cutlass")(*inputs)
    assert error(found, function(*(x.double() for x in inputs))) < 0.006
    assert (gpu.problems[0].graph.head, gpu.problems[0].graph.swap_distance) == (32, 0)


@pytest.mark.parametrize("qk_norm", [False, True])
def test_training_stores_the_product_only_for_a_qk_norm(gpu, qk_norm):
    block, inputs = Block(qk_norm=qk_norm).bfloat16(), block_inputs(2, 5)
    weights, results = [each.weight for each in block.qkv], []
    for run in (block.project, torch.compile(block.project, backend="cutlass")):
        outputs = run(*inputs)
        results.append(torch.autograd.grad(outputs, weights, [ints(*x.shape) for x in outputs]))
    assert error(results[1], [each.double() for each in results[0]]) < 0.03
    assert [len(x.outputs) for x in gpu.problems if x.graph.has_heads] == [1 + qk_norm]


def test_it_is_passed_over_if_the_plain_launch_saves_more(gpu, setting):
    setting("EFFORT", "default")
    gpu.ours_us = lambda task, against: 6.0 if task.problem.graph.has_heads else 4.0
    projected(Block(), *block_inputs(2, 5))
    assert [(x.siblings, x.problem.graph.has_heads) for x in gpu.launches] == [(QKV, False)]
    assert "a smaller fusion saves 6.0 us" in notes()


@pytest.mark.parametrize(
    ("switch", "reason"),
    [
        (without_split_k, "fixed order"),
        (lambda: torch._inductor.config.patch(emulate_precision_casts=True), ""),
    ],
)
def test_switches_that_fix_the_bits_turn_it_off(gpu, switch, reason):
    with switch():
        projected(Block(qk_norm=True), *block_inputs(2, 5))
    assert not any(each.graph.has_heads for each in gpu.problems)
    assert reason in notes()
