"""Products that are added, and so share an accumulator."""

import struct
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import cutlass_templates as ct
from cutlass_templates.bench.inputs import make_inputs
from cutlass_templates.bench.reference import Reference
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.inductor.passes import fusion
from cutlass_templates.runtime import packing
from cutlass_templates.runtime.artifact import Artifact
from cutlass_templates.runtime.binding import bind
from cutlass_templates.runtime.program import Plan
from cutlass_templates.spec.launch import field_offsets
from cutlass_templates.workload.row import Row, from_fields
from tests import sum_models
from tests.drawn import sums as drawn
from tests.host.stand_in import ints, rewritten
from tests.kernel_cases import PINGPONG
from tests.sum_models import LORA, OUT, ROWS, SUMS, H, V, W, X, lora, two

CPU = torch.device("cpu")


@pytest.fixture
def gpu(gpu):
    """A sum saves more than its GEMMs do apart."""
    gpu.ours_us = lambda task, against: 1.0 if task.problem._added_k else 9.5
    return gpu


def inputs_of(shapes, **options):
    return [ints(*shape, seed=i, **options) for i, shape in enumerate(shapes)]


def summed(gpu):
    return [each for each in gpu.problems if each._added_k]


def depths():
    titles = (x.gemm.split()[0].rpartition("x")[2] for x in ct.report() for _ in range(x.count))
    return sorted(each[1:-1] for each in titles if each.startswith("("))


def notes():
    return " ".join(note for each in ct.report() for note in each.notes)


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_is_one_launch(gpu, name):
    function, shapes, depth, epilogue = SUMS[name]
    rewritten(function, *inputs_of(shapes))
    assert depths() == [depth]
    assert [each.to_json()["epilogue"] for each in summed(gpu)] == [epilogue]
    assert len(gpu.launches) == 1


def test_drawn_sums_give_eagers_bits(gpu, request):
    first = 1000 * request.config.getoption("--seed")
    count = request.config.getoption("--programs") or 8
    for text, function, inputs in map(drawn.draw, range(first, first + count)):
        found = rewritten(function, *inputs)(*inputs)
        torch.testing.assert_close(found, function(*inputs), rtol=0, atol=0, msg=text)
    assert len(depths()) >= count / 2


def test_the_comparison_has_the_same_values_on_both_sides(gpu):
    function, shapes, *_ = SUMS["lora with a tail"]
    rewritten(function, *inputs_of(shapes))
    gpu.assert_sides_agree(gpu.subgraphs[0])
    assert gpu.subgraphs[0].calls[0][0].problem._added_k == (16,)


def test_a_sum_in_fp32_is_not_rounded(gpu):
    """Each product is exact in bf16, and their sum is not."""
    a, b = torch.ones(8, 16).bfloat16(), torch.ones(16, 8).bfloat16()
    inputs = (a * 16, b, a / 32, b)
    graph = rewritten(lambda a, b, c, d: (a @ b).float() + (c @ d).float(), *inputs)
    assert summed(gpu) and graph(*inputs).unique().tolist() == [256.5]


def test_a_bias_cancels_its_product_before_anything_is_rounded(gpu):
    a, b, bias = (
        torch.ones(8, 16).bfloat16(),
        torch.ones(16, 8).bfloat16(),
        torch.ones(8).bfloat16(),
    )
    inputs = (a / 32, b, bias * 0, a * 16, bias * -256)
    graph = rewritten(lambda a, b, p, c, q: torch.addmm(p, a, b) + torch.addmm(q, c, b), *inputs)
    assert summed(gpu) and graph(*inputs).unique().tolist() == [0.5]


def test_a_residual_sum_stays_in_fp32(gpu):
    def function(x, w, h, v, y):
        return (y + F.linear(x, w) + F.linear(h, v)).float().square().sum(-1).rsqrt() * 2

    rewritten(function, *inputs_of((X, W, H, V, OUT)))
    assert [x.dtype.name for each in summed(gpu) for x in each.outputs] == ["fp32"]


def test_a_seventh_product_is_an_input(gpu):
    rewritten(lambda w, *x: sum(a @ w for a in x), *inputs_of([ROWS[1], *[ROWS[0]] * 7]))
    assert depths() == ["+".join(["64"] * 6)]
    assert "x0[m,n]" in summed(gpu)[0].epilogue


def mutating(a, b, c, d):
    a = a.clone()
    first = a @ b
    torch.ops.aten.copy_.default(a, c)
    return first + a @ d


def in_chunks(a, b, c, d):
    """The second product's A comes from a large GEMM, by when the first's could be freed."""
    return (a @ b).relu().T @ a[:, :8] + (c @ d).relu().T @ c[:, :8]


#: A function of `ROWS`, and what the report says. None for a graph that holds no sum at all.
APART = {
    "read twice": (lambda a, b, c, d: ((y := a @ b) + c @ d, y), None),
    "added twice": (lambda a, b, c, d: (y := a @ b) + y + c @ d, None),
    "broadcast": (lambda a, b, c, d: a @ b + c[:1] @ d, None),
    "narrowed": (lambda a, b, c, d: (a @ b).half() + c @ d, None),
    "scaled by a tensor": (lambda a, b, c, d: a @ b + c @ d * d[0], None),
    "transposed": (lambda a, b, c, d: a @ b[:, :24] + (c @ d[:, :24]).T, None),
    "other shape": (lambda a, b, c, d: a @ b + (d.T @ c.T).view(24, 48), "differ in shape"),
    "layouts": (lambda a, b, c, d: a @ b + c @ d.T.contiguous().T, "type or layout"),
    "two scales": (lambda a, b, c, d: a @ b * 2 + c @ d * 4, "must have no scale"),
    "fp32": (lambda a, b, c, d: a.float() @ b.float() + c.float() @ d.float(), "16-bit"),
    "fp16": (
        lambda a, b, c, d: a.half() @ b.half() + b[:24].half() + c.half() @ d.half(),
        "overflow",
    ),
    "unaligned": (lambda a, b, c, d: a @ b + c[:, :4].contiguous() @ d[:4], "TMA"),
    "mutation": (mutating, "an effect"),
    "memory": (in_chunks, "stay in memory"),
}


@pytest.mark.parametrize("name", APART)
def test_these_products_stay_apart(gpu, name):
    function, reason = APART[name]
    rewritten(function, *inputs_of(ROWS))
    assert not summed(gpu)
    assert reason in notes() if reason else "stay apart" not in notes()


@pytest.mark.parametrize("switch", ["emulate_precision_casts", "deterministic"])
def test_a_switch_turns_sums_off(gpu, switch):
    with torch._inductor.config.patch({switch: True}):
        rewritten(two, *inputs_of((X, W, H, V)))
    assert gpu.launches and not summed(gpu)


@pytest.mark.parametrize(("sum_us", "is_taken"), [(7.0, True), (9.0, False), (11.0, False)])
def test_it_must_save_more_than_the_separate_gemms(gpu, sum_us, is_taken):
    """Each of those saves 1 us of 10."""
    gpu.ours_us = lambda task, against: sum_us if task.problem._added_k else 9.0
    rewritten(two, *inputs_of((X, W, H, V)))
    assert len(gpu.launches) == 1 and bool(summed(gpu)) == is_taken


@pytest.mark.parametrize("k", [64, 40])
@pytest.mark.parametrize("wins", [True, False])
def test_mm_plus_mm_is_one_call_or_two(gpu, k, wins):
    gpu.ours_us = lambda task, against: 1.0 if wins and task.problem._added_k else 11.0
    function, inputs = SUMS["matrices"][0], inputs_of((*ROWS[:2], (24, k), (k, 48)))
    assert torch.equal(torch.compile(function, backend="cutlass")(*inputs), function(*inputs))
    assert len(summed(gpu)) == wins
    assert sum(each.count for each in ct.report()) == (1 if wins else 2)


def test_mm_plus_mm_keeps_the_alpha_that_inductor_drops(gpu):
    function, inputs = SUMS["alpha"][0], inputs_of(ROWS, dtype=torch.float32)
    assert torch.equal(torch.compile(function, backend="cutlass")(*inputs), function(*inputs))


def test_every_size_may_be_symbolic(gpu):
    def function(x, w, h, v, y):
        return F.linear(x, w) + y + F.linear(h, v) + x.shape[1]

    def weights_gradient(x, y, h, z):
        return x.T @ y + h.T @ z

    forward, backward = (
        torch.compile(x, backend="cutlass", dynamic=True) for x in (function, weights_gradient)
    )
    for b, m, k in ((2, 24, 40), (3, 35, 72)):
        inputs = inputs_of(((b, m, 64), W, (b, m, k), (48, k), (b, m, 48)))
        torch.testing.assert_close(forward(*inputs), function(*inputs), rtol=0, atol=0)
        inputs = inputs_of(((m, 64), (m, 48), (k, 64), (k, 48)))
        assert torch.equal(backward(*inputs), weights_gradient(*inputs))
    assert (len(summed(gpu)), len(depths())) == (4, 2)


def test_a_lora_step_is_as_close_to_fp64_as_eager(gpu):
    torch.manual_seed(0)
    model = sum_models.LoraMlp()

    def step(x, weights):
        with torch.autocast("cpu", torch.bfloat16, x.dtype != torch.float64):
            y = torch.func.functional_call(model, weights, x)
        leaves = [x, *(each for each in weights.values() if each.requires_grad)]
        return y, *torch.autograd.grad(y.double().square().sum(), leaves)

    x, weights = torch.randn(X).bfloat16().requires_grad_(), dict(model.named_parameters())
    graph = survey.trace(step, x, weights)
    fusion.fuse(graph.graph)
    graph.recompile()
    with torch.no_grad():
        found = graph(x, weights)
    truth = step(x.double(), {name: each.double() for name, each in weights.items()})
    for ours, eager, true in zip(found, step(x, weights), truth, strict=True):
        assert (ours - true).norm() <= 1.2 * (eager - true).norm()
    assert depths() == ["128+0.3*16", "128+16+16+128", "64+0.3*16", "64+0.3*16", "64+16"]


@pytest.mark.parametrize("how", ["checkpoint", "memory budget"])
def test_a_sum_that_may_be_computed_twice_stays_apart(gpu, how):
    def function(*inputs):
        return lora(*inputs).relu()

    inputs = [each.requires_grad_() for each in inputs_of(LORA)]
    if how == "checkpoint":
        run, budget = (lambda *x: checkpoint(function, *x, use_reentrant=False)), 1.0
    else:
        run, budget = function, 0.0
    with torch._functorch.config.patch(activation_memory_budget=budget):
        torch.compile(run, backend="cutlass")(*inputs).sum().backward()
    assert depths() == ["48+16"]  # the gradient of x
    assert "may compute it again" in notes()


def test_a_kernel_that_fails_gives_way_to_eager(gpu, monkeypatch, setting):
    function, shapes, *_ = SUMS["lora with a tail"]
    graph = rewritten(function, *(inputs := inputs_of(shapes)))
    setting("STRICT", 0)
    monkeypatch.setattr(Plan, "_launch", None)
    torch.testing.assert_close(graph(*inputs), function(*inputs), rtol=0.01, atol=0)
    assert any("_added_k" in spec for spec in dispatch._abandoned)


@pytest.mark.parametrize("scale", [1, 0.3])
def test_the_tuners_check_needs_each_product_with_its_scale(gpu, scale):
    problem = ct.GemmProblem(24, 48, 512, _added_k=(16, 40), _added_scale=scale)
    reference = Reference(problem, CPU)
    a, b, a1, b1, a2, b2 = (each.float() for each in reference.inputs)

    def mismatch(result):
        return reference.mismatch([result.bfloat16()])

    assert not mismatch(a @ b + scale * (a1 @ b1 + a2 @ b2))
    assert mismatch(a @ b + scale * (a1 @ b1))
    assert mismatch(a @ b + scale * 1.01 * (a1 @ b1 + a2 @ b2))


def test_each_pair_gets_its_own_tensor_maps_and_depth(gpu):
    problem = ct.GemmProblem(24, 48, 64, _added_k=(16, 40))
    program = ct.CuteGemmTemplate(problem, "h100").generate(PINGPONG).request._program
    launch = Artifact.from_json(Artifact.of(program.job, program.launch).to_json()).launch
    bindings = [bind(problem, make_inputs(problem, CPU), None)]
    layout = packing.layout(problem, launch, program.runtime_values, bindings)
    assert [(position, each.shape[:2]) for position, _, each in layout.maps[:9]] == [
        (2 * pair + is_b, (k, 48 if is_b else 24))
        for pair, k in enumerate((64, 16, 40))
        for is_b in (0, 1, 0)
    ]
    offsets = dict(zip((x.name for x in launch.args), field_offsets(launch.args)[0], strict=True))
    assert struct.unpack_from("3i", layout.constants, offsets["depth"]) == (64, 16, 40)


def test_operands_that_do_not_fit_are_named(gpu):
    problem = ct.GemmProblem(24, 48, 64, layout="rr", _added_k=(64,))
    run = ct.CuteGemmTemplate(problem, "h100").generate()
    a, b, c, d = inputs_of(ROWS)
    for wrong, message in (((c, d[:32]), "b1 has shape"), ((c[:, :32], d[:32]), "k1 = 32")):
        with pytest.raises(ct.InvalidInputError, match=message):
            run(a, b, *wrong)
    with pytest.raises(ct.CantImplementError, match="cannot add several products"):
        ct.CollectiveGemmTemplate(problem, "h100")
    with pytest.raises(ct.CantImplementError, match="at most 6"):
        ct.CuteGemmTemplate(replace(problem, _added_k=(64,) * 6), "h100")


@pytest.mark.parametrize(
    ("cell", "added", "scale"),
    [("64+16+40", (16, 40), 1), ("64+0.5*16", (16,), 0.5), ("64+-1e-05*(16+8)", (16, 8), -1e-5)],
)
def test_a_workload_spells_a_sum_in_its_k(cell, added, scale):
    problem = ct.GemmProblem(8, 8, 64, _added_k=added, _added_scale=scale)
    fields = Row.of(problem, race="inductor").to_fields()
    assert fields["k"] == cell
    assert from_fields(fields).problem().to_json() == problem.to_json()
    with pytest.raises(ct.InvalidInputError, match="k: one scale is for all"):
        from_fields(fields | {"k": "64+0.5*16+16"})
