"""fp8, int8, TF32 and grouped products, up to the launch."""

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.bench.inputs import make_inputs
from cutlass_templates.bench.library_calls import LibraryCalls
from cutlass_templates.bench.reference import Reference
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.passes import fusion
from cutlass_templates.workload.reader import read_workload
from tests import narrow_models as models
from tests.host.helpers import command
from tests.host.stand_in import ints, rewritten
from tests.narrow_cases import lowest
from tests.narrow_models import BF16, MODELS, OFFSETS, ROWS, WEIGHTS, M, N

CPU = torch.device("cpu")
SCALED = "acc * a_scale[m] * b_scale[n]"
PROBLEMS = {
    "by_row": {"dtype": "e4m3", "epilogue": f"relu({SCALED} + bias[n])", "fast_accum": True},
    "mixed": {"dtype": "e4m3", "b_dtype": "e5m2", "epilogue": "acc * 1000", "out_dtype": "e4m3"},
    "blocks": {"dtype": "e4m3", "block_scales": "128x128"},
    "column_blocks": {"dtype": "e5m2", "block_scales": "1x128", "batch": 2},
    "int8": {"dtype": "int8"},
    "dequantised": {"dtype": "int8", "epilogue": SCALED},
    "tf32": {"dtype": "tf32", "epilogue": "acc + bias[n]"},
    "grouped": {"batch": 5, "grouped": True, "epilogue": "gate * up + bias[n]"},
}


def problem_of(name):
    return ct.GemmProblem(40, 144, 272, **PROBLEMS[name]).with_usual_types()


@pytest.fixture
def tf32():
    yield lambda is_on: torch.set_float32_matmul_precision("high" if is_on else "highest")
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("name", MODELS)
def test_a_model_becomes_one_launch(gpu, name, monkeypatch):
    monkeypatch.setattr(torch._meta_registrations, "device_hint", lambda _: "cuda")
    function, inputs, form = MODELS[name]
    graph = survey.trace(lambda *values: function(*values), *inputs)
    fusion.fuse(graph.graph)
    graph.recompile()
    assert torch.equal(graph(*inputs).float(), models.expected(name).float())
    assert [each.form for each in gpu.problems] == [form]
    assert gpu.problems[0].outputs[0].dtype.torch_name in str(models.expected(name).dtype)


def test_integer_work_stays_out_of_the_epilogue(gpu):
    def function(a, b, scale):
        sums = torch._int_mm(a, b)
        return sums + 2**24 + 1, sums * scale

    rewritten(function, *models.INT8, ROWS[1])
    assert [each.graph.is_identity for each in gpu.problems] == [True]


def test_a_mask_of_the_rows_past_the_last_group_makes_the_kernel_write_them(gpu):
    def function(a, b, offsets, is_unused):
        return torch._grouped_mm(a, b, offsets).relu().masked_fill(is_unused, 0)

    offsets = OFFSETS.clamp(max=100)
    rewritten(function, ints(M, 64), WEIGHTS[0], offsets, torch.arange(M)[:, None] >= 100)
    assert [each.form for each in gpu.problems] == ["bf16 rc grouped-filled"]


def test_groups_with_other_offsets_are_no_gated_pair(gpu):
    def function(a, gate, up, first, second):
        return torch._grouped_mm(a, gate, first) * torch._grouped_mm(a, up, second)

    rewritten(function, ints(M, 64), *WEIGHTS, OFFSETS, OFFSETS.clamp(min=20))
    assert len(gpu.problems) == 2


@pytest.mark.parametrize(
    ("name", "title"),
    [("grouped", f"4x{M}x{N}x64 bf16 rc grouped"), ("by_tensor", f"{M}x{N}x512 e5m2xe4m3 rc")],
)
def test_the_report_gives_groups_and_types_whoever_wins(gpu, name, title):
    function, inputs, _ = MODELS[name]
    for time in (1.0, 11.0):
        gpu.ours_us = lambda *_, time=time: time
        fusion.fuse(survey.trace(lambda *values: function(*values), *inputs).graph)
        (entry,) = ct.report(clear=True)
        assert (entry.gemm, bool(entry.kernel)) == (title, time < 10)


def test_compiling_rounds_to_tf32_only_while_that_is_allowed(gpu, tf32, logged, setting):
    setting("FORCE", 1)
    a = ints(16, 16, dtype=torch.float)
    for is_on in (False, True, False):
        tf32(is_on)
        rewritten(lambda a, b: (a @ b.T).relu(), a, a)
    assert [each.dtype for each in gpu.problems] == ["fp32", "tf32", "fp32"]
    tf32(True)
    rewritten(lambda a, b: (a @ b).relu(), a, a)
    assert "only in layout rc" in logged.text


@pytest.mark.parametrize(
    ("tokens", "width", "ours_us", "expected"),
    [
        (2560, 800, 1.0, [(2560, 800), (800, 2560), (2560, 800)]),
        (512, 800, 1.0, [(512, 800), (800, 512)]),
        (512, 64, 1.0, [(512, 64)]),
        (2560, 800, 11.0, []),
    ],
)
def test_tf32s_backward_runs_on_copies_where_they_can_pay(
    gpu, tf32, tokens, width, ours_us, expected
):
    tf32(True)
    gpu.ours_us = lambda task, against: ours_us
    x, w = (ints(rows, width, dtype=torch.float).requires_grad_() for rows in (tokens, width))

    def gradients(function):
        return torch.autograd.grad(function(x, w), (x, w), ints(tokens, width, dtype=torch.float))

    compiled = torch.compile(models.halved, backend="cutlass")
    assert all(map(torch.equal, gradients(compiled), gradients(models.halved)))
    assert sorted(a.shape for a, *_ in gpu.values) == sorted(expected)
    assert all(a.stride(1) == b.stride(0) == 1 for a, b, *_ in gpu.values)
    for subgraph in gpu.subgraphs[:]:
        gpu.assert_sides_agree(subgraph)


def test_a_warm_call_follows_the_tf32_setting(direct, tf32):
    a = ints(2, 16, 16, dtype=torch.float)
    for is_on in (False, True, False, True):
        tf32(is_on)
        assert torch.equal(ct.gemm(a, a[0]), a @ a[0])
    assert [each.dtype for each in direct.problems] == ["fp32", "tf32"] * 2


def call(problem, inputs):
    count = len(problem.graph.products)
    named = {x.name: value for x, value in zip(problem.inputs, inputs, strict=True)}
    named = dict(list(named.items())[1 + count :]) | {"out_dtype": problem.outputs[0].dtype.name}
    named |= {"fast_accum": problem.fast_accum, "epilogue": problem.epilogue}
    return (ct.grouped_gemm if problem.grouped else ct.fp8_gemm)(
        inputs[0], inputs[1 : 1 + count], **named
    )


@pytest.mark.parametrize("name", PROBLEMS)
def test_calls_the_reference_and_recorded_rows_agree(direct, name, tf32, tmp_path):
    tf32(name == "tf32")
    problem = problem_of(name)
    reference = Reference(problem, CPU)
    with ct.record(path := tmp_path / "work.csv"):
        found = call(problem, reference.inputs)
    assert reference.mismatch([found]) is None
    assert reference.mismatch([found.float().roll(1, -2).to(found.dtype)])
    assert reference.mismatch(reference.poisoned_outputs())
    assert [row.problem().to_json() for _, row in read_workload(path).rows] == [problem.to_json()]


@pytest.mark.parametrize("name", ["by_row", "int8", "dequantised", "tf32", "grouped"])
def test_the_baseline_computes_the_same(name):
    problem = problem_of(name)
    inputs = make_inputs(problem, CPU, exact=True)
    stages, expected = LibraryCalls(problem), lowest(Reference(problem, CPU, inputs))
    torch.testing.assert_close(stages(*inputs)[0], expected, rtol=0.03, atol=0.06)
    assert stages.is_one_call == (name in ("int8", "tf32"))


def test_fast_accumulation_is_never_served_in_place_of_promoted(direct):
    for is_fast in (True, False, True):
        assert ct.fp8_gemm(*models.fp8(), fast_accum=is_fast).dtype == BF16
    assert ct.gemm(*models.INT8).dtype == torch.int32
    assert [each.fast_accum for each in direct.problems] == [True, False, True, False]


def test_a_column_major_a_is_copied_for_groups_that_start_on_any_row(direct):
    a, b = torch.randn(32, 24).bfloat16().T, torch.eye(32).bfloat16().expand(2, 32, 32)
    assert torch.equal(ct.grouped_gemm(a, b, torch.tensor([3, 24], dtype=torch.int32)), a)
    assert direct.values[0][0].stride() == (32, 1)


def test_rows_past_the_last_group_survive_a_copy(direct):
    out = torch.full((N, M), 7.0, dtype=BF16).T
    ct.grouped_gemm(ints(M, 64), WEIGHTS[0], OFFSETS.clamp(max=100), out=out)
    assert torch.equal(out[7:100], ints(M, 64)[7:100] @ WEIGHTS[0][2])
    assert (out[100:] == 7).all()


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (lambda a: ct.grouped_gemm(a, WEIGHTS[0], OFFSETS[:3]), "but b has 4 groups"),
        (lambda a: ct.grouped_gemm(a, WEIGHTS[0], OFFSETS.long()), "must be torch.int32"),
        (
            lambda a: ct.grouped_gemm((a, OFFSETS), WEIGHTS[0][0], OFFSETS[:1]),
            r"must be \(groups, k, n\)",
        ),
        (lambda a: ct.grouped_gemm(a.expand(4, -1, -1), WEIGHTS[0], OFFSETS), "only b and an"),
        (lambda a: ct.fp8_gemm(a, a.T, fast_accum=True), "are for fp8, not bf16"),
        (lambda _: ct.fp8_gemm(*models.fp8(), a_blocks=ROWS[0]), "or neither"),
        (
            lambda _: ct.fp8_gemm(*models.fp8(), a_blocks=ROWS[0], b_blocks=ROWS[1]),
            r"needs \(144, 4\)",
        ),
    ],
)
def test_bad_arguments_are_named(direct, run, cause):
    with pytest.raises(ct.InvalidInputError, match=cause):
        run(ints(M, 64))


def test_every_row_of_the_suite_has_kernels(fake_nvcc, capsys, request):
    done = command(capsys, "warm", request.config.rootpath / "benchmarks/suite.csv", "--top", 1)
    assert done.status == 0, done.err
