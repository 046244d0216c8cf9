"""Mixture-of-experts layers, and the forms of `ct.grouped_gemm` that serve them."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import cutlass_templates as ct
from cutlass_templates.bench.reference import Reference
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.autotune.contenders import subgraph_inputs
from cutlass_templates.inductor.lowering import eager
from cutlass_templates.inductor.passes import dispatch_combine, fusion
from cutlass_templates.inductor.task import Task
from cutlass_templates.runtime import packing
from cutlass_templates.spec.formats import GROUPINGS
from cutlass_templates.workload import row
from tests import expert_models as models
from tests.host.stand_in import ints, rewritten

CPU = torch.device("cpu")
OFFSETS = torch.tensor([5, 5, 30], dtype=torch.int32)


def forms(gpu):
    """Of each launch: its grouping, how many products it has, and its inputs' dimensions."""
    return [
        (
            "-".join(each._grouping),
            len(each.graph.products),
            sorted(x.kind for x in each.graph.inputs if x.kind),
        )
        for each in gpu.problems
    ]


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("stacked", [("gathered", 2, []), ("", 1, [])]),
        ("stacked along n", [("gathered", 2, ["n", "n"]), ("", 1, ["n"])]),
        ("interleaved", [("gathered-interleaved", 2, ["n", "n"]), ("", 1, ["n"])]),
        ("interleaved rows", [("gathered", 2, []), ("", 1, [])]),
        ("copied back", [("gathered", 2, []), ("", 1, [])]),
        ("by bmm", [("gathered", 2, []), ("", 1, [])]),
        ("expert parallel", [("filled", 2, ["m"]), ("", 1, [])]),
        ("scattered", [("gathered", 2, []), ("", 1, [])]),
    ],
)
def test_a_layer_is_two_launches_for_any_routing(gpu, name, wanted):
    compiled = torch.compile(models.MODELS[name][0], backend="cutlass")
    for routing in models.ROUTINGS:
        gpu.launches.clear()
        models.assert_right(name, compiled, models.inputs_of(name, 50, routing), False)
        assert forms(gpu) == wanted


@pytest.mark.parametrize(
    "name", ["stacked", "interleaved", "copied back", "expert parallel", "scattered"]
)
def test_every_product_of_a_training_step_is_ours(gpu, name):
    compiled = torch.compile(models.MODELS[name][0], backend="cutlass")
    for routing in models.ROUTINGS:
        gpu.launches.clear()
        models.assert_right(name, compiled, models.inputs_of(name, 50, routing), True)
    assert all(each.kernel for each in ct.report())
    assert [x[0] for x in forms(gpu)].count("k") == 2 + (name == "scattered")
    if name == "stacked":
        assert forms(gpu)[0][1] == 2 and ("filled", 1, ["m,n", "m,n"]) in forms(gpu)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", ["stacked", "copied back"])
def test_one_graph_serves_any_number_of_tokens(gpu, name, is_training):
    compiled = torch.compile(models.MODELS[name][0], backend="cutlass")
    for tokens in (50, 7, 300):
        inputs = models.inputs_of(name, tokens)
        for each in inputs[:2]:
            torch._dynamo.mark_dynamic(each, 0)
        models.assert_right(name, compiled, inputs, is_training)
    assert len(gpu.launches) == 3 * (6 if is_training else 2)


def test_a_combine_by_bmm_has_the_right_gradients(gpu):
    compiled = torch.compile(models.MODELS["by bmm"][0], backend="cutlass")
    models.assert_right("by bmm", compiled, models.inputs_of("by bmm", 50), True)


def test_a_checkpointed_layer_has_the_same_gradients(gpu):
    def layer(*inputs):
        function = models.MODELS["stacked"][0]
        return torch.utils.checkpoint.checkpoint(function, *inputs, use_reentrant=False)

    compiled = torch.compile(layer, backend="cutlass")
    models.assert_right("stacked", compiled, models.inputs_of("stacked", 50), True)
    assert len(gpu.launches) == 8


def test_both_sides_of_each_comparison_compute_the_same(gpu):
    for name in ("interleaved rows", "scattered"):
        inputs = models.inputs_of(name, 50)
        torch.compile(models.MODELS[name][0], backend="cutlass")(*inputs)
    assert sum("index" in x.text or "gather" in x.text for x in gpu.subgraphs) == 2
    for each in gpu.subgraphs:
        gpu.assert_sides_agree(each)


def test_a_decode_step_copies_no_weight(gpu):
    compiled = torch.compile(models.decoded, backend="cutlass")
    inputs = models.inputs_of("decoded", 3)
    _, (code,) = run_and_get_code(compiled, *inputs)
    assert "extern_kernels" not in code.partition("def call(")[2]
    models.assert_right("decoded", compiled, inputs, False)


def test_fp8_experts_take_their_scales_and_their_gate(gpu):
    inputs, wanted = models.fp8_case()
    module = survey.trace(models.fp8_layer, *inputs)
    fusion.fuse(module.graph)
    module.recompile()
    assert torch.equal(module(*inputs), wanted)
    assert forms(gpu) == [("", 2, ["m", "n", "n"])]


def simplified(function, *inputs):
    module = survey.trace(function, *inputs)
    dispatch_combine.simplify(module.graph)
    module.graph.lint()
    module.recompile()
    torch.testing.assert_close(module(*inputs), function(*inputs))
    return module.graph


@pytest.mark.parametrize(
    ("test", "is_dropped"),
    [
        (lambda ids: ids >= 3, True),
        (lambda ids: ids > 2, True),
        (lambda ids: ids == -1, True),
        (lambda ids: ids < 0, True),
        (lambda ids: ids >= 2, False),
        (lambda ids: ids > 1, False),
        (lambda ids: ids == 2, False),
        (lambda ids: ids < 1, False),
        (lambda ids: ids + 1 >= 3, False),
    ],
)
def test_only_a_mask_that_no_id_can_meet_is_dropped(test, is_dropped):
    def function(a, b, offsets, logits):
        ids = logits.topk(2).indices.flatten().sort().values
        return torch._grouped_mm(a, b, offsets).masked_fill(test(ids)[:, None], 0) + 1

    found = simplified(function, ints(30, 32), ints(3, 32, 16), OFFSETS, torch.randn(15, 3))
    assert ("aten.where.self" not in str(found)) == is_dropped


@pytest.mark.parametrize(
    ("tokens", "rows", "is_gathered"),
    [
        (lambda ids: ids.argsort() // 2, 15, True),
        (lambda ids: ids.argsort().argsort(), 30, True),
        (lambda ids: ids.argsort() // 2, 16, False),
        (lambda ids: ids.argsort() // 4, 8, False),
        (lambda ids: ids.sort().values // 2, 15, False),
        (lambda ids: ids.view(2, 15).argsort().flatten(), 30, False),
    ],
)
def test_a_scatter_is_a_gather_only_if_each_row_gets_its_share(tokens, rows, is_gathered):
    def function(a, b, offsets, ids):
        y = torch._grouped_mm(a, b, offsets)
        return y.new_zeros(rows, 16).index_put([tokens(ids)], y, accumulate=True)

    found = simplified(function, ints(30, 32), ints(3, 32, 16), OFFSETS, torch.randint(9, (30,)))
    assert ("aten._unsafe_index.Tensor" in str(found)) == is_gathered


@pytest.mark.parametrize(
    ("order", "rows", "values", "is_looked_up"),
    [
        (lambda ids: ids.argsort(), 30, lambda y: y, True),
        (lambda ids: ids.argsort(), 31, lambda y: y, False),
        (lambda ids: ids.argsort(), 30, lambda y: y[:1], False),
        (lambda ids: ids.argsort()[:20], 30, lambda y: y[:20], False),
        (lambda ids: ids.argsort() - 1, 30, lambda y: y, False),
    ],
)
def test_a_store_is_a_lookup_only_if_it_writes_every_row(order, rows, values, is_looked_up):
    def function(a, b, offsets, ids):
        y = torch._grouped_mm(a, b, offsets)
        return y.new_ones(rows, 16).index_put([order(ids)], values(y))

    found = simplified(function, ints(30, 32), ints(3, 32, 16), OFFSETS, torch.randint(9, (30,)))
    assert ("aten.index.Tensor" in str(found)) == is_looked_up


@pytest.mark.parametrize(
    ("combine", "is_unrolled"),
    [
        (lambda y, s: (y.view(10, 3, 16) * s[..., None]).sum(1), True),
        (lambda y, s: (y * s.view(30, 1)).view(10, 3, 16).sum(-2), True),
        (lambda y, s: (y * y).view(10, 3, 16).masked_fill(s[..., None] > 0, 2).sum(1), True),
        (lambda y, s: s[:, None] @ y.view(10, 3, 16), True),
        (lambda y, s: (y.view(10, 3, 16) * s[0, :, None]).sum(1), False),
        (lambda y, s: (y.view(10, 3, 16) * s[:, :1, None]).sum(1), False),
        (lambda y, s: (y.view(10, 3, 16) * y.flip(0).view(10, 3, 16)).sum(1), False),
        (lambda y, s: (y.view(3, 10, 16) * s.view(3, 10, 1)).view(10, 3, 16).sum(1), False),
        (lambda y, s: (y.view(10, 6, 8) * s.repeat(1, 2)[..., None]).sum(1), False),
        (lambda y, s: (y.view(10, 3, 16) * s[..., None]).sum(2), False),
        (lambda y, s: torch.stack([s, -s], 1) @ y.view(10, 3, 16), False),
    ],
)
def test_scores_are_applied_term_by_term_only_if_there_is_one_for_each_row(combine, is_unrolled):
    def function(a, b, offsets, ids, scores):
        y = torch._grouped_mm(a, b, offsets)
        return combine(torch.empty_like(y).index_put([ids.argsort()], y), scores)

    inputs = ints(30, 32), ints(3, 32, 16), OFFSETS, torch.randint(9, (30,)), ints(10, 3)
    names = str(simplified(function, *inputs))
    assert ("aten.sum" not in names and "aten.bmm" not in names) == is_unrolled


@pytest.mark.parametrize(("experts", "dtype"), [(256, torch.uint8), (257, torch.int16)])
def test_ids_are_sorted_in_the_fewest_bytes_that_hold_them(experts, dtype):
    def function(a, b, offsets, logits):
        return torch._grouped_mm(a, b, offsets), *logits.topk(2).indices.flatten().sort(stable=True)

    inputs = ints(30, 32), ints(3, 32, 16), OFFSETS, torch.randn(999, experts)
    (sort,) = (x for x in simplified(function, *inputs).nodes if "sort" in str(x.target))
    assert sort.args[0].meta["val"].dtype == dtype


@pytest.mark.parametrize(
    ("experts", "chosen", "dtype"),
    [(8, 8, torch.float32), (60, 4, torch.bfloat16), (9, 1, torch.float16)],
)
def test_a_router_picks_as_a_stable_sort_does(gpu, experts, chosen, dtype):
    models.assert_picks_as_a_stable_sort(20, experts, chosen, dtype, "cpu")


@pytest.mark.parametrize(
    "top",
    [
        lambda x: x.topk(2, largest=False),
        lambda x: x.topk(2, 0),
        lambda x: x.double().topk(2),
        lambda x: x.topk(17),
    ],
)
def test_any_other_topk_stays(gpu, top):
    def function(scores, weights):
        return weights[top(scores).indices.flatten()]

    assert "topk" in str(rewritten(function, torch.randn(32, 32), torch.randn(32, 2, 8)).graph)


@pytest.mark.parametrize("is_training", [False, True])
def test_tokens_that_are_copied_are_read_once(gpu, monkeypatch, is_training):
    monkeypatch.setattr(dispatch_combine, "MIN_SCATTERED_BYTES", 0)
    gpu.ours_us = lambda task, against: 11.0 if "gathered" in task.problem._grouping else 1.0
    found, real = [], dispatch_combine._scattered
    monkeypatch.setattr(
        dispatch_combine, "_scattered", lambda x: found.append(real(x)) or found[-1]
    )
    compiled = torch.compile(models.MODELS["stacked"][0], backend="cutlass")
    for tokens in (50, 7):
        inputs = models.inputs_of("stacked", tokens)
        for each in inputs[:2]:
            torch._dynamo.mark_dynamic(each, 0)
        models.assert_right("stacked", compiled, inputs, is_training)
    assert sum(map(bool, found)) == 1


def test_a_table_with_more_tokens_than_shares_is_not_scattered(gpu, monkeypatch):
    def function(x, ids, b, offsets):
        return torch._grouped_mm(x[ids.argsort() // 2], b, offsets)

    monkeypatch.setattr(dispatch_combine, "MIN_SCATTERED_BYTES", 0)
    gpu.ours_us = lambda task, against: 11.0
    for tokens, is_scattered in ((15, True), (16, False)):
        found = rewritten(function, ints(tokens, 32), torch.randperm(30), ints(3, 32, 16), OFFSETS)
        assert ("_unsafe_index_put" in str(found.graph)) == is_scattered


def _of_kept_tokens(x, keep):
    x = x[keep]
    return x[x[:, :2].flatten().argsort() // 2]


@pytest.mark.parametrize(
    ("lookup", "inputs"),
    [
        (_of_kept_tokens, (torch.arange(160.0).view(20, 8), torch.arange(20) % 3 > 0)),
        (lambda x, i: x.gather(0, i), (torch.tensor(2.0), torch.zeros(3, dtype=torch.long))),
    ],
)
def test_a_lookup_of_another_kind_costs_its_graph_no_fusion(gpu, lookup, inputs):
    def function(a, b, *rest):
        return (a @ b).relu(), lookup(*rest)

    inputs = ints(30, 32), ints(32, 16), *inputs
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        found = torch.compile(function, backend="cutlass", fullgraph=True)(*inputs)
    torch.testing.assert_close(found, function(*inputs))
    assert [x.epilogue for x in gpu.problems] == ["max(acc, 0.0)"]


def test_a_gather_is_timed_on_rows_from_all_over_its_table(gpu):
    def function(x, indices, b, offsets):
        return torch._grouped_mm(x.view(-1, 32)[indices // 2], b, offsets)

    rewritten(function, ints(3, 5, 32), torch.randperm(30), ints(3, 32, 16), OFFSETS)
    (indices,) = (x for x in subgraph_inputs(gpu.subgraphs[0], CPU) if x.dtype == torch.int64)
    assert 8 < len(indices.unique()) <= 15


@pytest.mark.parametrize("ids", [lambda x: x.flip(0), lambda x: x.clamp(max=1)])
def test_a_lookup_by_other_ids_is_no_bias_for_each_group(gpu, ids):
    def function(a, b, bias, logits):
        own = logits.topk(2).indices.flatten().sort().values
        return torch._grouped_mm(a, b, models.counted(own)) + bias[ids(own)]

    experts = models.EXPERTS
    rewritten(function, ints(30, 32), ints(experts, 32, 16), ints(experts, 16), torch.randn(15, 6))
    assert forms(gpu) == [("filled", 1, ["m,n"])]


def problem_of(words):
    epilogue = "gate * up + x[m]" if "interleaved" in words else "acc + x[n]"
    layout = "cr" if words == ("k",) else "rr"
    fields = {"batch": 3, "grouped": True, "_grouping": words, "out_dtype": "fp32"}
    return ct.GemmProblem(48, 32, 16, "bf16", layout, epilogue, **fields)


@pytest.mark.parametrize("words", GROUPINGS, ids="-".join)
def test_each_grouping_has_a_reference_a_fallback_and_a_row(gpu, words):
    problem = problem_of(words)
    reference = Reference(problem, CPU)
    outs, theirs = reference.poisoned_outputs(), reference.poisoned_outputs()
    Task(problem).template(CPU).generate().request._program(reference.inputs, outs)
    assert reference.mismatch(outs) is None
    eager.compute(Task(problem), reference.inputs, theirs)
    torch.testing.assert_close(theirs, outs, rtol=0.02, atol=0.05)
    outs[0][..., -1, -1] += 1
    assert "wrong result" in reference.mismatch(outs)
    assert row.from_fields(row.Row.of(problem).to_fields()).problem().to_json() == problem.to_json()


def test_a_map_for_groups_along_k_starts_at_any_row(gpu):
    problem = problem_of(("k",))
    program = Task(problem).template(CPU).generate().request._program
    plan = program.plan(Reference(problem, CPU).inputs, None)
    maps = packing.layout(problem, program.launch, program.runtime_values, plan._bindings).maps
    found = {each.source: (each.shape, each.strides_bytes) for _, _, each in maps}
    assert (found["a"], found["b"]) == (((48, 16, 16), (96, 96)), ((32, 16, 16), (64, 64)))


def test_grouped_gemm_gathers_tokens(direct):
    tokens, b = ints(7, 32), ints(3, 32, 16)
    indices = torch.tensor([-1, 7, -8, 0, 3] * 6, dtype=torch.int32)
    rows = tokens[indices % 7] * ((indices >= -7) & (indices < 7))[:, None]
    found = ct.grouped_gemm((tokens, indices), b, OFFSETS, "acc * rows[m]", rows=indices.float())
    assert torch.equal(found, (torch._grouped_mm(rows, b, OFFSETS) * indices[:, None]).bfloat16())


def test_grouped_gemm_cuts_k_where_b_is_a_matrix(direct):
    a, b = ints(32, 24).T, ints(32, 16)
    wanted = [a[:, :5] @ b[:5], torch.zeros(24, 16), a[:, 5:30] @ b[5:30]]
    assert torch.equal(ct.grouped_gemm(a, b, OFFSETS), torch.stack(wanted).bfloat16())


@pytest.mark.parametrize(
    ("a", "message"),
    [
        ((ints(7, 32),), "a pair of tokens and indices"),
        ((ints(7, 32), torch.arange(30)), "indices is torch.int64, but must be torch.int32"),
        ((ints(7, 32), torch.ones(15, 2).int()), "indices must have one dimension"),
        ((ints(7, 32), [1, 2]), "indices must be a torch tensor"),
    ],
)
def test_bad_indices_are_named(direct, a, message):
    with pytest.raises(ct.InvalidInputError, match=message):
        ct.grouped_gemm(a, ints(3, 32, 16), OFFSETS)
