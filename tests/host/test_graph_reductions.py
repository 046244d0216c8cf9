"""Reductions, and inputs by runs of rows, as the graph pass finds them."""

import json

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.autotune import contenders
from cutlass_templates.inductor.autotune.subgraph import Subgraph
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.inductor.passes import fusion, recording
from cutlass_templates.spec.features import Feature
from tests.host.stand_in import StandIn, ints, rewritten
from tests.switches import deterministic, without_split_k

CPU = torch.device("cpu")
X, W, V = ints(3, 8, 16), ints(32, 16), ints(32)
A, GATE, SKIP = X.view(24, 16), ints(3, 1, 32), ints(3, 8, 32)


def epilogues(gpu):
    return [each.epilogue for each in gpu.problems]


def reduced(gpu):
    return [each.epilogue for each in gpu.problems if Feature.REDUCTIONS in each.features]


@pytest.mark.parametrize(
    ("tail", "epilogue", "dtypes"),
    [
        (lambda y: y.sum(-1), "sum(bf16(acc), n)", "bf16"),
        (lambda y: y.sum((0, 1), keepdim=True), "sum(bf16(acc), m)", "bf16"),
        (lambda y: y.view(24, 4, 8).amax((1, 2)), "amax(bf16(acc), n)", "bf16"),
        (lambda y: y.float().abs().amax((1, 0)), "amax(abs(bf16(acc)), m)", "fp32"),
        (lambda y: y.sum(2, dtype=torch.float32), "sum(bf16(acc), n)", "fp32"),
        (lambda y: y.mean(-1), "sum(bf16(acc), n)", "fp32"),
        (
            lambda y: (y > 0).sum((0, 1), dtype=torch.float32),
            "sum(fp32(bf16(acc) > 0.0), m)",
            "fp32",
        ),
        (
            lambda y: (y, y.float().square().mean(-1, keepdim=True)),
            "t0 = bf16(acc); acc, sum(t0 * t0, n)",
            "bf16 fp32",
        ),
    ],
)
def test_a_reduction_becomes_an_output(gpu, tail, epilogue, dtypes):
    graph = rewritten(lambda x, w: tail(F.linear(x, w)), X, W)
    assert epilogues(gpu) == [epilogue]
    assert " ".join(gpu.problems[0].out_dtype) == dtypes
    assert not [
        x for x in graph.graph.nodes if any(y in str(x.target) for y in ("sum", "amax", "mean"))
    ]


def test_each_matrix_of_a_batch_is_reduced_by_itself(gpu):
    rewritten(lambda a, b: ((y := a @ b).amax(1), y.sum(2)), X, ints(3, 16, 8))
    assert epilogues(gpu) == ["t0 = bf16(acc); amax(t0, m), sum(t0, n)"]
    rewritten(lambda a, b: (a @ b).sum((0, 1)), X, ints(3, 16, 8))
    assert len(gpu.problems) == 1


def test_a_gated_pair_is_reduced(gpu):
    rewritten(
        lambda a, g, u: (F.linear(a, g).relu() * F.linear(a, u)).sum(0), A, W, ints(32, 16, seed=1)
    )
    assert [each.graph.products for each in gpu.problems if each.reduced_outputs] == [
        ("gate", "up")
    ]


@pytest.mark.parametrize(
    "tail",
    [
        lambda y: y.sum(1),
        lambda y: y.sum(0),
        lambda y: y.sum(),
        lambda y: y.sum((1, 2)),
        lambda y: y.view(24, 4, 8).sum(-1),
        lambda y: y.view(32, 24).sum(-1),
        lambda y: y.transpose(0, 2).sum(-1),
        lambda y: y.amin(-1),
        lambda y: (y > 0).sum(-1),
        lambda y: (y.float() * 1.01).sum(-1, dtype=torch.bfloat16),
    ],
)
def test_other_reductions_are_left_to_inductor(gpu, tail):
    rewritten(lambda x, w: tail(F.linear(x, w)), X, W)
    assert not reduced(gpu)


@pytest.mark.parametrize(
    "tail", [lambda y: F.rms_norm(y, (32,)), lambda y: y / (1 + y.abs().amax(-1, keepdim=True))]
)
def test_a_reduction_stays_in_the_kernel_that_reads_its_values_anyway(gpu, tail):
    rewritten(lambda x, w, skip: tail(F.linear(x, w) + skip), X, W, SKIP)
    assert epilogues(gpu) == ["bf16(acc) + x0[m,n]"]


@pytest.mark.parametrize(
    "peak",
    [torch.max, torch.amax, lambda y: y.amax((0, 1, 2), keepdim=True)],
    ids=["max", "amax", "kept"],
)
def test_a_whole_tensors_scale_comes_from_the_epilogue(gpu, peak):
    def quantised(x, w, v):
        y = F.linear(x, w).relu() * v
        scale = peak(y.abs()).float() / 448
        return (y.float() / scale).to(torch.float8_e4m3fn).float(), scale

    rewritten(quantised, X, W, V)
    assert epilogues(gpu) == ["t0 = max(bf16(acc), 0.0) * x0[n]; t0, amax(abs(bf16(t0)), n)"]
    gpu.assert_sides_agree(gpu.subgraphs[0])


def run_on_real_values(function):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(*x.shape, generator=generator).bfloat16() for x in (A, W, V)]
    graph = survey.trace(function, *inputs)
    fusion.fuse(graph.graph)
    graph.recompile()
    return graph(*inputs)


@pytest.mark.parametrize(
    "keep", [lambda y: y, lambda y: torch.cat([y, y])], ids=["returned", "cat"]
)
def test_a_reduction_reads_the_values_that_are_stored(gpu, keep):
    def function(a, w, v):
        y = F.linear(a, w) * v
        return keep(y), y.float().abs().amax(-1), y.float().sum(0)

    y, peaks, sums = run_on_real_values(function)
    assert reduced(gpu)
    assert torch.equal(peaks, y[:24].float().abs().amax(-1))
    torch.testing.assert_close(sums, y[:24].float().sum(0), rtol=1e-6, atol=1e-5)


def test_terms_that_are_not_stored_are_not_rounded(gpu):
    run_on_real_values(lambda a, w, v: (F.linear(a, w) * v).sum(-1))
    assert epilogues(gpu) == ["sum(bf16(acc) * x0[n], n)"]


def test_no_maximum_is_taken_of_values_that_backward_would_compute_again(gpu):
    run_on_real_values(lambda a, w, v: (F.linear(a, w).float() * v + 1).amax(-1))
    assert not reduced(gpu)


def test_no_sum_is_rounded_on_its_way_to_an_exponential(gpu):
    run_on_real_values(lambda a, w, v: (F.linear(a, w) * v).sum(-1).softmax(0))
    assert not reduced(gpu)


@pytest.mark.parametrize("switch", [without_split_k, deterministic])
def test_a_fixed_order_leaves_reductions_to_inductor(gpu, switch):
    with switch():
        rewritten(lambda a, w: F.linear(a, w).relu().sum(-1), A, W)
    assert epilogues(gpu) == ["max(acc, 0.0)"]


def test_no_reduction_crosses_a_mutation(gpu):
    def function(a, w, counter):
        y = F.linear(a, w).relu()
        counter.add_(0)
        return y.sum(0)

    rewritten(function, A, W, ints(4))
    assert epilogues(gpu) == ["max(acc, 0.0)"]


def gated_residual(x, w, gate, skip):
    return skip + gate * F.linear(x, w)


@pytest.mark.parametrize(
    ("gate", "kind"),
    [(GATE, "m//8,n"), (ints(3, 1, 1), "m//8"), (ints(3, 1, 96).chunk(3, -1)[1], "m//8,n")],
)
def test_a_gate_for_each_image_becomes_an_input(gpu, gate, kind):
    rewritten(gated_residual, X, W, gate, SKIP)
    assert epilogues(gpu) == [f"(bf16(acc) * x0[{kind}]) + x1[m,n]"]


@pytest.mark.parametrize(
    ("shape", "kind"), [((3, 2, 1, 32), "m//4,n"), ((3, 1, 1, 32), "m//8,n"), ((3, 1, 4, 32), None)]
)
def test_only_neighbouring_rows_make_a_run(gpu, shape, kind):
    rewritten(lambda a, w, g: F.linear(a, w).view(3, 2, 4, 32) * g, A, W, ints(*shape))
    assert [x.kind for each in gpu.problems for x in each.graph.inputs] == [kind] * bool(kind)


def test_the_pointwise_rewrite_is_next_if_the_extended_one_loses(gpu):
    gpu.ours_us = lambda task, against: 20.0 if task.problem.features else 1.0
    rewritten(lambda x, w, g: (F.linear(x, w).relu() * g).sum(-1), X, W, GATE)
    assert epilogues(gpu) == ["max(acc, 0.0)"]


@pytest.mark.parametrize(("extended_us", "is_extended"), [(4.0, True), (6.0, False)])
def test_of_two_rewrites_that_win_the_larger_saving_is_taken(gpu, extended_us, is_extended):
    gpu.ours_us = lambda task, against: extended_us if task.problem.features else 5.0
    rewritten(lambda x, w: F.linear(x, w).relu().sum(-1), X, W)
    assert epilogues(gpu) == ["sum(max(bf16(acc), 0.0), n)" if is_extended else "max(acc, 0.0)"]
    assert len(set(gpu.subgraphs)) == 2
    assert len(gpu.subgraphs) == (2 if is_extended else 3)  # a rival that wins is tuned in full
    assert ("a smaller fusion saves 5.0 us" in str(ct.report())) != is_extended


def test_a_reduction_must_also_save_more_than_our_plain_gemm(gpu):
    gpu.ours_us = lambda task, against: 7.0 if task.problem.features else 5.0
    rewritten(lambda a, w: (a @ w.T).sum(-1), A, W)
    assert len(gpu.subgraphs) == 2 and not reduced(gpu)


def statistics(x, w, gate, skip):
    y = gated_residual(x, w, gate, skip)
    return y, y.mean(-1), y.abs().amax((0, 1)) + 1


def test_the_timed_subgraph_has_the_reductions_on_one_side_only(gpu):
    rewritten(statistics, X, W, GATE, SKIP)
    subgraph = Subgraph(gpu.subgraphs[0].text, is_recorded=True)
    sides = contenders.of_subgraph(subgraph, subgraph.calls[0][0].template(CPU).generate(), CPU)
    found, expected = sides.ours(*sides.sets[0]), sides.compile_baseline()(*sides.sets[0])
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)
    for side, count in (("before", 1), ("after", 0)):
        assert [x.target for x in subgraph._needed(side).values()].count(
            torch.ops.aten.amax.default
        ) == count


def test_a_recording_holds_the_extended_rewrite_and_the_pointwise_one(tmp_path):
    with ct.record(path := tmp_path / "workload.jsonl"):
        recording.note_graph(survey.trace(lambda a, w: (a @ w.T).relu().sum(0), A, W).graph)
    found = [json.loads(line).get("epilogue") for line in path.read_text().splitlines()]
    assert sorted(filter(None, found)) == ["max(acc, 0.0)", "sum(max(bf16(acc), 0.0), m)"]


def test_a_recording_holds_the_plain_gemm_that_a_reduction_must_beat(tmp_path):
    with ct.record(path := tmp_path / "workload.jsonl"):
        recording.note_graph(survey.trace(lambda a, w: (a @ w.T).sum(0), A, W).graph)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert [x["epilogue"] for x in rows if x.get("subgraph")] == ["sum(bf16(acc), m)", "acc"]


def test_a_call_that_has_no_kernel_reduces_in_eager_torch(gpu, monkeypatch):
    graph = rewritten(statistics, X, W, GATE, SKIP)
    (spec,) = (node.args[0] for node in graph.graph.nodes if node.target is dispatch.FUSED_OP)
    monkeypatch.setattr(dispatch, "_abandoned", {spec})
    found = graph(X, W, GATE, SKIP)
    torch.testing.assert_close(found, statistics(X, W, GATE, SKIP), rtol=0, atol=0)
    assert len(gpu.launches) == 1


def compiled(function, **options):
    return torch.compile(function, backend="cutlass", **options)


def test_a_bias_gradient_comes_from_the_gemm_before_it(gpu):
    def mlp(a, w, bias, down):
        return F.linear(F.linear(a, w, bias).relu(), down)

    gradients = []
    for function in (mlp, compiled(mlp)):
        leaves = [x.clone().requires_grad_() for x in (A, W, V, ints(16, 32))]
        gradients.append(torch.autograd.grad(function(*leaves), leaves, ints(24, 16)))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert [each.endswith(", m)") for each in reduced(gpu)] == [True]


def test_one_graph_serves_any_number_of_images(gpu):
    def function(x, w, gate, skip):
        y = gated_residual(x, w, gate, skip)
        return y, y.float().sum(-1), y.float().sum((0, 1))

    ours = compiled(function)
    for images in (3, 5, 40):
        inputs = (ints(images, 8, 16), W, ints(images, 1, 32), ints(images, 8, 32))
        for each in (inputs[0], *inputs[2:]):
            torch._dynamo.mark_dynamic(each, 0)
        torch.testing.assert_close(ours(*inputs), function(*inputs), rtol=0, atol=0)
    assert len(reduced(gpu)) == 3 and all("m//8" in each for each in epilogues(gpu))
    assert len(ct.report()) == 1


@pytest.mark.parametrize("extends", [False, True])
def test_a_frozen_cache_serves_the_rewrite_that_it_holds(monkeypatch, fake_nvcc, setting, extends):
    def function(a, w):
        return F.linear(a, w).relu().sum(0) if extends else F.linear(a, w).relu()

    gpu = StandIn(monkeypatch, real_stores=True)
    setting("EFFORT", "none")
    setting("FORCE", 1)
    rewritten(function, A, W)
    setting("FROZEN", 1)
    rewritten(lambda a, w: F.linear(a, w).relu().sum(0), A, W)
    assert epilogues(gpu) == ["sum(max(bf16(acc), 0.0), m)" if extends else "max(acc, 0.0)"] * 2
