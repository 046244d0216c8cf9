"""What training adds to the passes: dropout, column sums, accumulation, and saved QK-norms."""

import re

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.fx_passes.joint_graph import joint_graph_passes
from torch._inductor.fx_passes.post_grad import view_to_reshape

from cutlass_templates.compat import select_decomp_table
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.graph import nodes, rounding
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.inductor.passes import fusion
from cutlass_templates.runtime.program import Plan
from cutlass_templates.spec.siblings import Siblings
from tests.block_models import LAYER_NORMS, NORMS, Block, block_inputs
from tests.drawn.programs import add_one_
from tests.host.stand_in import ints, rewritten
from tests.switches import without_split_k
from tests.training_models import (
    Checkpointed,
    accumulate,
    assert_as_close,
    exact_step,
    first_dropout,
    results_of,
    step,
)

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Passes:
    """Our passes on the graphs that Inductor would give them. Eager torch runs what is left."""

    def __init__(self, **options):
        self.graphs, self._options = [], options
        self._backend = aot_autograd(
            fw_compiler=self._fused,
            decompositions=select_decomp_table(),
            partition_fn=self._partitioned,
        )

    @staticmethod
    def _partitioned(module, *args, **kwargs):
        joint_graph_passes(module)
        return min_cut_rematerialization_partition(module, *args, **kwargs)

    def _fused(self, module, _):
        view_to_reshape(module)
        fusion.fuse(module.graph)
        module.graph.lint()
        module.recompile()
        self.graphs.append(module.graph)
        return make_boxed_func(module)

    def __call__(self, function):
        return torch.compile(function, backend=self._backend, fullgraph=True, **self._options)


def check(model, *inputs, passes=None, autocast=False, **options):
    passes = passes or Passes()
    found = step(model, *inputs, compile=passes, autocast=autocast, **options)
    eager = step(model, *inputs, autocast=autocast, **options)
    assert_as_close(found, exact_step(model, *inputs, **options), eager)
    return passes.graphs


def test_dropout_is_in_both_epilogues_with_the_baselines_mask(gpu):
    leaves = [x.requires_grad_() for x in (ints(3, 8, 16), ints(32, 16), ints(16, 32))]
    ours, baseline = (
        results_of(torch.compile(first_dropout, backend=backend), leaves, *leaves)
        for backend in ("cutlass", "inductor")
    )
    torch.testing.assert_close(ours, baseline, rtol=0, atol=0)
    masked = [x for x in gpu.problems if "bool" in dict(x.input_dtypes).values()]
    assert [x.layout for x in masked] == ["rc", "rr"]
    # The baseline draws the mask in the kernel that applies it, so both sides are timed with it.
    (timed,) = (x for x in gpu.subgraphs if "inductor_random" in x.text)
    for side in ("before", "after"):
        targets = [str(x.target) for x in timed._needed(side).values()]
        assert targets.count("prims.inductor_random.default") == 1


def test_a_draw_from_the_generator_still_ends_an_epilogue(gpu):
    def function(x, w):
        return F.linear(x, w).relu() * torch.rand(24, 32)

    graph = survey.trace(function, ints(24, 16), ints(32, 16))
    fusion.fuse(graph.graph)
    (spec,) = (x.args[0] for x in graph.graph.nodes if x.target is dispatch.FUSED_ONE_OP)
    assert dispatch.task_of(spec).problem.epilogue == "max(acc, 0.0)"


class Normed(torch.nn.Module):
    def __init__(self, norm, readers=1):
        super().__init__()
        self.norm, self.gain = norm, torch.nn.Parameter(torch.randn(64))
        widths = (48, 32, 16)[:readers]
        self.readers = torch.nn.ModuleList(torch.nn.Linear(64, n, False) for n in widths)

    def forward(self, x):
        normed = self.norm(x, self.gain)
        return tuple(each(normed) for each in self.readers)


def column_sums(gpu):
    """The type of each call's outputs, for those that sum columns."""
    found = (x for x in gpu.problems if any(each.axis == "m" for each in x.graph.reductions))
    return [" ".join(each.out_dtype) for each in found]


def sums_over_rows(graph):
    return [x for x in graph.nodes if nodes.op_name(x) == "sum" and 0 in x.args[1]]


@pytest.mark.parametrize(
    ("norm", "outputs"),
    [
        (NORMS["llama"], "bf16 bf16"),
        (NORMS["torch"], "bf16 bf16"),
        (LAYER_NORMS["torch"], "bf16 bf16 bf16"),
    ],
    ids=["llama", "rms_norm", "layer_norm"],
)
def test_a_gains_gradient_comes_from_the_data_gradients_epilogue(gpu, norm, outputs):
    _, backward = check(Normed(norm).bfloat16(), block_inputs(3, 11)[0])
    assert column_sums(gpu) == [outputs]
    assert not sums_over_rows(backward)


def test_it_sums_the_gradients_of_all_the_norms_readers_under_autocast(gpu):
    model, x = Normed(NORMS["llama"], readers=3), block_inputs(3, 11)[0].float()
    _, backward = check(model, x, autocast=True)
    assert column_sums(gpu) == ["bf16 fp32"]
    assert not sums_over_rows(backward)
    weight_gradients = [x for x in gpu.problems if x.layout == "cr"]
    assert [(x.epilogue, x.out_dtype) for x in weight_gradients] == [("bf16(acc)", ("fp32",))]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_sum_that_loses_is_not_tuned_again_for_each_gemm_that_feeds_it(gpu, dtype):
    gpu.ours_us = lambda task, against: 20.0 if task.problem.reduced_outputs else 1.0
    model, x = Normed(NORMS["llama"], readers=2).to(dtype), block_inputs(3, 11, dtype=dtype)[0]
    _, backward = check(model, x, autocast=dtype == torch.float32)
    tried = (x.calls[0][0].problem for x in gpu.subgraphs)
    alone = (x for x in tried if {each.role for each in x.inputs} <= {"operand", "input"})
    assert sum(bool(x.reduced_outputs) for x in alone) == 1
    assert len(sums_over_rows(backward)) == 1


def test_one_graph_sums_the_columns_of_any_length_under_a_checkpoint(gpu):
    model, passes = Checkpointed(Normed(LAYER_NORMS["torch"])).bfloat16(), Passes(dynamic=True)
    for batch, tokens in ((3, 11), (5, 70)):
        check(model, block_inputs(batch, tokens)[0], passes=passes)
    assert len(passes.graphs) == 2
    assert column_sums(gpu) == ["bf16 bf16 bf16"] * 2


def _around(between):
    def function(x, factor, dy, w):
        normed = x * factor
        other = between(normed.bfloat16() @ w)
        gradient = (dy @ w).float()
        return (gradient * normed).sum(0), gradient - gradient.mean(1, True), other

    return function


@pytest.mark.parametrize(
    ("between", "terms"),
    [(torch.bernoulli, "(x0[m,n] * x1[m])"), (lambda y: add_one_(y, y * 2), "x0[m,n]")],
    ids=["a draw", "a custom operator"],
)
def test_a_normed_value_is_computed_again_unless_its_input_may_be_written(gpu, between, terms):
    inputs = ints(24, 32).float(), ints(24, 1).float(), ints(24, 32), ints(32, 32)
    graph = survey.trace(_around(between), *inputs).graph
    fusion.fuse(graph)
    *_, call = graph.find_nodes(op="call_function", target=dispatch.FUSED_OP)
    assert dispatch.task_of(call.args[0]).problem.epilogue == f"acc, sum(bf16(acc) * {terms}, m)"


@pytest.mark.parametrize("has_collective", [False, True])
def test_no_sum_crosses_a_collective(gpu, has_collective):
    def function(dy, w, x):
        gradient = (dy @ w).float()
        reduced = torch.ops._c10d_functional.all_reduce(dy, "sum", "0") if has_collective else dy
        return (gradient * x).sum(0), gradient - gradient.mean(1, True), reduced

    fusion.fuse(survey.trace(function, ints(24, 32), ints(32, 32), ints(24, 32)).graph)
    assert any(x.calls[0][0].problem.reduced_outputs for x in gpu.subgraphs) != has_collective


def test_the_rest_of_the_norms_backward_is_timed_on_both_sides(gpu):
    check(Normed(LAYER_NORMS["torch"]).bfloat16(), block_inputs(3, 11)[0])
    (timed,) = (x for x in gpu.subgraphs if x.calls[0][0].problem.reduced_outputs)
    for side, columns in (("before", 2), ("after", 0)):
        sums = [x.args[1] for x in timed._needed(side).values() if x.target is aten.sum.dim_IntList]
        assert sorted(sums) == [[0, 1]] * columns + [[2]] * 2
    assert len(timed._parsed.outputs["after"]) == 2  # the two gradients, and no step before them
    gpu.assert_sides_agree(timed)


def test_a_fixed_order_leaves_a_gains_gradient_to_inductor(gpu):
    with without_split_k():
        _, backward = check(Normed(NORMS["torch"]).bfloat16(), block_inputs(3, 11)[0])
    assert not column_sums(gpu)
    assert len(sums_over_rows(backward)) == 1


def in_place(function, *inputs):
    """Checks the inputs that it updates. Gives the calls that do so in place."""
    graph = survey.trace(torch.func.functionalize(function), *(x.clone() for x in inputs))
    view_to_reshape(graph)
    fusion.fuse(graph.graph)
    graph.graph.lint()
    graph.recompile()
    ours, theirs = ([x.clone() for x in inputs] for _ in range(2))
    torch.testing.assert_close((graph(*ours), ours), (function(*theirs), theirs), rtol=0, atol=0)
    return [x for x in graph.graph.nodes if x.args[:1] == (dispatch.ACCUMULATING_OP,)]


GRAD, DY, X = ints(32, 16, dtype=torch.float32), ints(600, 32) * 3, ints(600, 16) * 7


def test_a_gradient_is_accumulated_in_place_with_the_baselines_rounding(gpu):
    assert not torch.equal((DY.T @ X).float(), DY.T.float() @ X.float())
    grad = GRAD.clone()
    torch.compile(accumulate, backend="cutlass")(grad, DY, X)
    assert torch.equal(grad, GRAD + (DY.T @ X).float())
    assert [x.data_ptr() for x in gpu.values[-1][2:]] == [grad.data_ptr()] * 2


def test_siblings_each_add_to_their_own_gradient(gpu):
    def function(first, second, dy, dz, x):
        second += (dz.T @ x).float()
        first += (dy.T @ x).float()

    (call,) = in_place(function, GRAD, ints(48, 16).float(), DY, ints(600, 48), X)
    assert len(call.kwargs["totals"]) == 2


def test_a_16_bit_gradient_is_accumulated_by_addmm(gpu):
    def function(grad, dy, x):
        grad.addmm_(dy.T, x)

    assert in_place(function, GRAD.bfloat16(), DY[:24] / 3, X[:24] / 7)


def _old_value_is_read(grad, dy, x):
    old = grad * 2
    grad += (dy.T @ x).float()
    return old.T @ grad


def _sum_is_returned(grad, dy, x):
    total = grad + (dy.T @ x).float()
    grad.copy_(total)
    return total


def _is_an_operand(grad, dy, x):
    grad.copy_(grad + (grad @ x[:16]).relu())


@pytest.mark.parametrize("function", [_old_value_is_read, _sum_is_returned, _is_an_operand])
def test_a_tensor_that_has_another_use_is_not_overwritten(gpu, function):
    grad = GRAD.bfloat16() if function is _is_an_operand else GRAD
    assert not in_place(function, grad, DY[:24] / 3, X[:24] / 7)
    assert any(each.graph.inputs for each in gpu.problems)


def test_a_call_with_no_kernel_accumulates_in_eager_torch(gpu, monkeypatch):
    (call,) = in_place(accumulate, GRAD, DY, X)
    grad, spec = GRAD.clone(), call.kwargs["spec"]
    monkeypatch.setattr(dispatch, "_abandoned", {spec})
    gpu.launches.clear()
    dispatch.cutlass_accumulating(spec, [DY.T, X, grad], [grad])
    assert torch.equal(grad, GRAD + (DY.T @ X).float())
    assert not gpu.launches


def test_a_kernel_that_fails_in_place_keeps_the_copy(gpu, monkeypatch):
    def clearing_first(plan, values, launch=Plan._launch):
        values[-1].zero_()
        launch(plan, values)

    monkeypatch.setattr(Plan, "_launch", clearing_first)
    assert not in_place(accumulate, GRAD, DY, X)
    assert gpu.problems[-1].epilogue == "bf16(acc) + x0[m,n]"


def launches_with_heads(gpu):
    found = (x for x in gpu.launches if x.problem.graph.has_heads)
    return [(x.siblings, len(x.problem.outputs), "n // 32" in x.problem.epilogue) for x in found]


QKV = Siblings("n", (128, 64, 64))


@pytest.mark.parametrize("name", ["llama", "torch"])
def test_the_qkv_launch_also_stores_what_a_qk_norms_backward_reads(gpu, name):
    block = Block(norm=NORMS[name], qk_norm=True, bias=name == "llama").bfloat16()
    check(block, *block_inputs(2, 9), method="project")
    assert launches_with_heads(gpu) == [(QKV, 2, True)]


def test_so_does_that_of_a_stacked_weight(gpu):
    block = Block(qk_norm=True, stacked=True).bfloat16()
    forward, _ = check(block, *block_inputs(2, 9), method="project")
    assert launches_with_heads(gpu) == [(QKV, 2, True)]
    assert not list(nodes.gemms_in(forward))


def test_both_sides_compute_the_factors_that_are_saved(gpu):
    check(Block(qk_norm=True).bfloat16(), *block_inputs(2, 9), method="project")
    (timed,) = (x for x in gpu.subgraphs if x.calls[0][0].problem.graph.has_heads)
    for side in ("before", "after"):
        assert [x.target for x in timed._needed(side).values()].count(aten.rsqrt.default) == 2


def test_a_factor_is_that_of_the_values_that_the_launch_normalised(gpu):
    def function(x, w, scale):
        heads = (F.linear(x, w) * scale).unflatten(-1, (2, 32)).float()
        factor = heads.square().mean(-1, keepdim=True).rsqrt()
        return heads * factor, factor

    rewritten(function, *(torch.randn(x).bfloat16() for x in ((9, 16), (64, 16), (64,))))
    (problem,) = gpu.problems
    assert re.fullmatch(
        r"t0 = bf16\(acc\) \* x0\[n\]; t1 = bf16\(t0\); t1 \* .*, t0", problem.epilogue
    )


def test_backward_reads_a_rotary_table_as_forward_stored_it(gpu):
    def function(x, w, angles):
        q = F.linear(x, w).unflatten(-1, (2, 32)).transpose(1, 2)
        turned = torch.cat([-q[..., 16:], q[..., :16]], -1)
        return q * angles.cos().bfloat16()[None] + turned * angles.sin().bfloat16()[None]

    x, w, passes = block_inputs(2, 9)[0], ints(64, 64).requires_grad_(), Passes()
    results_of(passes(function), [w], x, w, torch.rand(9, 32))
    stored = [
        nodes.value(x)
        for x in passes.graphs[1].nodes
        if rounding.STORE_AT_ONCE in x.meta and len(nodes.value(x)) == 9
    ]
    assert [(x.shape, x.dtype) for x in stored] == [((9, 32), torch.bfloat16)] * 2
