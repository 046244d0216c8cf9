"""Reductions and inputs by runs: the language, `ct.gemm`, the refusals and the checker."""

import json
import math

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.bench.inputs import make_inputs
from cutlass_templates.bench.library_calls import LibraryCalls
from cutlass_templates.bench.reference import Reference
from cutlass_templates.codegen.families.hopper import SiblingTemplate
from cutlass_templates.codegen.printers.cpp import print_epilogue
from cutlass_templates.direct import tracing
from cutlass_templates.runtime import packing
from cutlass_templates.runtime.artifact import Artifact
from cutlass_templates.runtime.binding import bind
from cutlass_templates.spec.epilogue.expression import parse, unparse
from cutlass_templates.spec.launch import PartialsArg, entry_suffix
from cutlass_templates.spec.siblings import Siblings
from cutlass_templates.workload.row import Row, from_fields
from examples.custom_template import SimpleGemmTemplate
from tests import kernel_cases as cases
from tests.host.stand_in import StandIn, ints

CPU = torch.device("cpu")


@pytest.fixture
def gpu(monkeypatch, fake_nvcc, setting):
    setting("EFFORT", "none")
    return StandIn(monkeypatch, real_stores=True)


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("y = acc + x[n]; y, sum(y * y, n)", "t0 = acc + x[n]; t0, sum(t0 * t0, n)"),
        ("amax(acc > 0, m)", "amax(fp32(acc > 0.0), m)"),
        ("s = sum(acc, m); s, s", "t0 = sum(acc, m); t0, t0"),
        ("acc * g[m // 256, n] + s[m // 0x10]", "(acc * g[m//256,n]) + s[m//16]"),
        ("acc * g[m // 1, n]", "acc * g[m,n]"),
        ("acc * sum[n] + m - n[m] * amax", "((acc * sum[n]) + m) - (n[m] * amax)"),
        ("m = 2; sum(acc * m * n * sum, m)", "sum(((acc * 2.0) * n) * sum, m)"),
    ],
)
def test_the_canonical_text(text, canonical):
    assert unparse(parse(text)) == canonical
    assert parse(canonical) == parse(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("sum(acc)", r"write sum\(x, n\) for one value a row"),
        ("amax(acc, 1)", r"write amax\(x, n\)"),
        ("sum(acc, dim=n)", r"write sum\(x, n\)"),
        ("acc / sum(acc, n)", r"sum\(\) must be a result"),
        ("sum(amax(acc, n), m)", r"amax\(\) must be a result"),
        ("acc, sum(x[n], n)", "varies with both m and n"),
        ("acc, sum(x[m // 2, n], m)", "varies with both m and n"),
        ("summ(acc, n)", "did you mean `sum`"),
        *(
            (f"acc * g[{index}]", "by runs of rows")
            for index in ("m // 0", "m // 2.0", "m / 2", "m, n // 2", f"m // {2**31}", "()", "mn")
        ),
        ("acc * g[m // 2] * g[m // 4]", r"both g\[m//2\] and g\[m//4\]"),
    ],
)
def test_bad_text_names_its_cause(text, cause):
    with pytest.raises(ct.InvalidInputError, match=cause):
        ct.GemmProblem(8, 8, 8, epilogue=text)


def test_a_problem_survives_its_json_and_a_workload_row():
    problem = ct.GemmProblem(600, 64, 32, "e4m3", epilogue="acc, sum(acc * g[m // 256, n], m)")
    problem = problem.with_usual_types()
    assert problem.to_json()["out_dtype"] == ["bf16", "fp32"]
    assert ct.GemmProblem(**problem.to_json()).to_json() == problem.to_json()
    assert from_fields(Row.of(problem).to_fields()).problem().to_json() == problem.to_json()


def test_a_stored_kernel_keeps_its_second_launch(gpu):
    request = cases.template_for_any_size(cases.EVERY_DOMAIN).generate(cases.PINGPONG).request
    text = json.dumps(Artifact.of(request._job, request._launch).to_json())
    finish = Artifact.from_json(json.loads(text)).launch.finish
    inputs = make_inputs(ct.GemmProblem(100, 200, 8, batch=3, **cases.EVERY_DOMAIN), CPU)
    binding = bind(request.problem, inputs, None)
    assert packing.geometry(finish, [binding], 1).grid == (3 * 2 * (4 + 7),)
    assert [x.span for x in finish.args if isinstance(x, PartialsArg)] == [64, 16, 64, 16]
    assert f"{request.name}_finish(" in request.source and entry_suffix(finish) == "_finish"


@pytest.mark.parametrize("epilogue", ["sum(acc, n)", "acc * g[m // 4, n]"])
def test_what_cannot_take_them_says_so(epilogue):
    problem = ct.GemmProblem(64, 64, 64, epilogue=epilogue)
    grouped = ct.GemmProblem(64, 64, 64, epilogue=epilogue, grouped=True, batch=2)
    for make in (
        lambda: SimpleGemmTemplate(problem, "h100"),
        lambda: ct.CuteDSLGemmTemplate(problem, "h100"),
        lambda: ct.CuteGemmTemplate(grouped, "h100"),
        lambda: SiblingTemplate(problem, "h100", Siblings("n", (32, 32))),
    ):
        with pytest.raises(
            ct.CantImplementError, match=r"cannot (reduce in|take an input by runs)"
        ):
            make()


def test_a_reduction_is_stored_as_a_float_of_16_bits_or_more():
    with pytest.raises(ct.CantImplementError, match="reduces to bf16, fp16, fp32, not e4m3"):
        ct.CuteGemmTemplate(
            ct.GemmProblem(8, 8, 8, epilogue="sum(acc, n)", out_dtype="e4m3"), "h100"
        )


@pytest.mark.parametrize(("terms", "is_cheap"), [("y", False), ("bf16(y)", True)])
def test_only_rounded_terms_may_come_from_a_cheap_gelu(terms, is_cheap):
    text = f"y = gelu(acc); y, sum({terms}, m)"
    source = print_epilogue(ct.GemmProblem(8, 8, 8, epilogue=text, out_dtype="bf16"))
    assert ("half_one_plus_erf" in source) == is_cheap


@pytest.mark.parametrize("lead", [(), (3,), (2, 3)])
@pytest.mark.parametrize("b_lead", [(), (3,)])
@pytest.mark.parametrize("has_out", [False, True])
@pytest.mark.parametrize(("axis", "run"), [("n", 1), ("m", 1), ("n", 4), ("m", 5)])
def test_gemm_keeps_each_matrix_apart(gpu, lead, b_lead, has_out, axis, run):
    a, b, g = ints(*lead, 10, 16), ints(*b_lead, 16, 24), ints(*lead, -(-10 // run), 24)
    y = a.float() @ b.float() * g.repeat_interleave(run, -2)[..., :10, :]
    dim = -1 if axis == "n" else -2
    expected = (y.sum(dim), y.bfloat16(), y.amax(dim))
    out = [torch.full_like(each, math.nan) for each in expected] if has_out else None
    text = f"y = acc * g[m // {run}, n]; sum(y, {axis}), y, amax(y, {axis})"
    found = ct.gemm(a, b, text, g=g, out=out)
    torch.testing.assert_close(out or found, expected, rtol=0, atol=0)
    assert len(gpu.launches) == 1


def test_a_function_reduces_and_repeats_as_torch_does(gpu):
    def epilogue(acc, g, s):
        y = acc * g.repeat_interleave(4, dim=0) + torch.repeat_interleave(s, 6, -2)
        return y.sum(1), torch.amax(y, dim=(-2,)), (y > 0).float().sum(0)

    a, b, inputs = ints(12, 16), ints(16, 24), {"g": ints(3, 24), "s": ints(2, 1)}
    expected = epilogue(a.float() @ b.float(), **inputs)
    torch.testing.assert_close(ct.gemm(a, b, epilogue, **inputs), expected, rtol=0, atol=0)
    assert "g_by_4[m//4,n]" in gpu.problems[0].epilogue


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc, g: acc.sum(),
        lambda acc, g: acc.sum(-1, keepdim=True),
        lambda acc, g: acc.amax((-1, -2)),
        lambda acc, g: acc.sum(0),  # the batch
        lambda acc, g: acc * g.repeat_interleave(2),
        lambda acc, g: acc * g.repeat_interleave(2, -1),
        lambda acc, g: acc * (g + 1).repeat_interleave(2, -2),
    ],
)
def test_a_function_that_torch_would_read_otherwise_is_refused(epilogue):
    with pytest.raises(ct.InvalidInputError, match="in an epilogue takes"):
        tracing.trace(epilogue, ("acc",), {"g": ints(4, 8)}, operands=[ints(2, 8, 8)])


def test_bad_shapes_name_their_cause(gpu):
    a, b = ints(10, 16), ints(16, 24)
    with pytest.raises(ct.InvalidInputError, match=r"g has shape \(2, 24\).*needs \(3, 24\)"):
        ct.gemm(a, b, "acc * g[m // 4, n]", g=ints(2, 24))
    with pytest.raises(ct.InvalidInputError, match=r"out has shape \(10, 1\).*is \(10,\)"):
        ct.gemm(a, b, "sum(acc, n)", out=torch.empty(10, 1))
    with pytest.raises(ct.InvalidInputError, match=r"amax.. along m has no value, since m is 0"):
        ct.gemm(a[:0], b, "amax(acc, m)")


def test_empty_sizes_give_what_torch_gives(gpu):
    a, b, out = ints(10, 16), ints(16, 24), torch.ones(24)
    assert torch.equal(ct.gemm(a[:0], b, "sum(acc + 1, m)", out=out), torch.zeros(24))
    assert ct.gemm(a[:0], b, "amax(acc, n)").shape == (0,)
    assert torch.equal(ct.gemm(a[:, :0], b[:0], "sum(acc + 1, n)"), torch.full((10,), 24.0))


TERMS = "acc * g[m // 7, n] + x[n]"


@pytest.mark.parametrize("name", ["sum", "amax"])
@pytest.mark.parametrize(("axis", "dim"), [("n", -1), ("m", -2)])
def test_the_checker_takes_any_order_and_no_wrong_term(name, axis, dim, monkeypatch):
    monkeypatch.setattr(Reference, "_block_values", 2**16)  # several blocks
    problem = ct.GemmProblem(
        1001, 1000, 64, epilogue=f"{name}(tanh({TERMS}) + {TERMS}, {axis})", batch=2
    )
    reference = Reference(problem, CPU)
    a, b, g, x = (each.float() for each in reference.inputs)
    terms = a @ b * g.repeat_interleave(7, -2) + x
    terms = terms + terms.tanh()

    def mismatch(values):
        return reference.mismatch([getattr(values, name)(dim)])

    assert mismatch(terms) is None
    assert mismatch(terms.flip(dim)) is None
    assert reference.mismatch(reference.poisoned_outputs())
    assert "wrong result" in mismatch(terms.narrow(dim, 0, 999))
    assert "wrong result" in mismatch(terms.bfloat16().float())
    assert "wrong result" in mismatch(torch.cat([terms, terms.narrow(dim, 0, 1) * 2], dim))


def test_the_checker_wants_the_nan_of_one_term():
    problem = ct.GemmProblem(4, 8, 8, epilogue="y = acc + x[m,n]; sum(y, n), amax(y, n)")
    x = torch.zeros(4, 8).bfloat16()
    x[0, 0], x[1, :2], x[2, 0] = math.nan, torch.tensor([math.inf, -math.inf]), math.inf
    reference = Reference(problem, CPU, [ints(4, 8) * 0, ints(8, 8), x])
    right = [x.float().sum(1), x.float().amax(1)]
    assert reference.mismatch(right) is None
    assert "out[0][0] is 0" in reference.mismatch([x.float().nansum(1), right[1]])
    assert "out[1][0] is 0" in reference.mismatch([right[0], right[1].nan_to_num(0, math.inf)])


def test_the_baseline_computes_the_same():
    problem = ct.GemmProblem(10, 24, 16, epilogue="y = acc * g[m // 4, n]; sum(y, m), amax(y, n)")
    inputs = [ints(10, 16), ints(16, 24), ints(3, 24)]
    assert Reference(problem, CPU, inputs).mismatch(LibraryCalls(problem)(*inputs)) is None
