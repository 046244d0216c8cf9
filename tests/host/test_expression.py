import pytest
import sympy
import torch

import cutlass_templates as ct
from cutlass_templates.spec.epilogue.expression import parse, unparse
from tests.graphs import random_epilogue


@pytest.mark.parametrize("seed", range(50))
def test_text_reads_back_as_the_same_graph(seed):
    graph = parse(random_epilogue(seed))
    assert parse(unparse(graph)) == graph


@pytest.mark.parametrize(
    "text",
    [
        *("(-2) ** acc", "acc * -0.0", "acc + nan - inf", "y = acc * t0; y * y"),
        "where(~(n % 6 < 2), swap(acc * g[n % 32], 8, 32), n) / sum(acc, n // 32) * t[m, n % 32]",
        *(f"a = rms_norm(a, {gain}, 1e-6); acc" for gain in ("g[k]", "1 + g[k]", "1")),
    ],
)
def test_awkward_text_reads_back(text):
    assert parse(unparse(parse(text))) == parse(text)


def test_a_long_chain_reads_back():
    graph = parse("x = acc; " + "x = sin(x); " * 100 + "x")
    assert parse(unparse(graph)) == graph


def test_equal_values_are_computed_once_and_unused_ones_never():
    graph = parse("unused = exp(other[n]); relu(acc + bias[n]) * relu(acc + bias[n])")
    assert unparse(graph) == "t0 = max(acc + bias[n], 0.0); t0 * t0"
    assert [str(each) for each in graph.inputs] == ["bias[n]"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gelu(acc", "never closed"),
        ("geul(acc)", "no function `geul`; did you mean `gelu`"),
        ("relu(acc, 1)", "relu.. does not take 2"),
        ("tanh()", "tanh.. takes 1"),
        ("acc + bias[k]", r"indexed by \[n\]"),
        ("acc + x[n] + x[m]", r"both x\[n\] and x\[m\]"),
        ("sum(acc, n // 32) * g[n % 64]", "heads of 32 columns and of 64"),
        ("sum(acc, n // 24)", "a multiple of 16 columns, up to 256"),
        ("sum(acc, n // 0)", "a multiple of 16 columns"),
        ("swap(acc, 4, 32)", "a distance of 1 or a multiple of 8"),
        ("swap(acc, 32, 32)", "within its head"),
        ("swap(acc, 1, 32) + swap(acc, 8, 32)", "the same distance"),
        ("swap(acc, 8)", r"write swap\(x, distance, head\)"),
        ("swap(acc, 8.0, 32)", "`8.0` must be a whole number"),
        ("swap(acc + x[m,n], 8, 32)", "cannot read `x`"),
        ("sum(swap(acc, 8, 32), n // 32)", "cannot read a swap"),
        ("acc * (n % 8 < 8)", "within the period"),
        ("y = acc; a = rms_norm(a, g[k], 1e-6); y", "a norm is the first statement"),
        ("a = rms_norm(a, g[n], 1e-6); acc", "a norm is the first statement"),
        ("a = rms_norm(a, g[k], -1); acc", "a norm is the first statement"),
        ("bias[n]", "must use `acc`"),
        ("silu(gate)", "both `gate` and `up`"),
        ("acc * gate * up", "must use `acc`, or both"),
        ("acc + out[m,n]", "`out` is reserved"),
        ("acc + größe", "ASCII"),
        ("acc + \uff49f", "`if` is reserved"),
        ("x = acc", "must end with an expression"),
        ("__import__('os').system('true')", "not allowed"),
        ("acc + '{{ 7 * 7 }}'", "not allowed"),
        ("acc; } __global__ void f() {", "bad epilogue"),
        ("-" * 5000 + "acc", "deep"),
        ("acc" + " + 1" * 5000, "longer than"),
        ("x = acc; " + "x = sin(x); " * 200 + "x", "more than 128 operations"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_epilogue_names_its_cause(text, cause):
    with pytest.raises(ct.InvalidInputError, match=cause):
        ct.GemmProblem(8, 8, 8, epilogue=text)


def test_a_comment_never_reaches_the_source():
    problem = ct.GemmProblem(8, 8, 8, epilogue="relu(acc)  # \\ {{ boom }} */")
    assert "boom" not in ct.CuteGemmTemplate(problem, "h100").generate().source


def test_an_fp64_constant_keeps_its_whole_range():
    assert unparse(parse(f"acc * 1e308, acc * {10**400}", True)) == "acc * 1e+308, acc * inf"


def test_a_problem_takes_torch_dtypes_and_reads_its_own_json():
    problem = ct.GemmProblem(
        8,
        16,
        24,
        torch.float16,
        "cr",
        "acc * s, acc > x[n]",
        batch=2,
        input_dtypes={"s": "float32"},
    )
    assert [x.dtype.name for x in (*problem.inputs, *problem.outputs)] == [
        *("fp16", "fp16", "fp32", "fp16"),
        *("fp16", "bool"),
    ]
    assert ct.GemmProblem(**problem.to_json()).to_json() == problem.to_json()


def test_alignment_follows_n_unless_it_is_given():
    assert ct.GemmProblem(8, 50256, 8).is_aligned
    assert not ct.GemmProblem(8, 50257, 8).is_aligned
    assert not ct.GemmProblem(8, sympy.Symbol("n"), 8).is_aligned
    assert ct.GemmProblem(8, sympy.Symbol("n"), 8, aligned=True).is_aligned


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"m": -1}, "m must be a whole number"),
        ({"k": 8.5}, "k must be a whole number"),
        ({"dtype": "bf17"}, "unknown dtype 'bf17'"),
        ({"layout": "nt"}, "unknown layout 'nt'"),
        ({"out_dtype": ("bf16", "fp32")}, "2 types"),
        ({"input_dtypes": {"bias": "fp32"}}, "'bias', which the epilogue lacks"),
    ],
)
def test_a_bad_problem_names_its_cause(change, cause):
    with pytest.raises(ct.InvalidInputError, match=cause):
        ct.GemmProblem(**{"m": 8, "n": 8, "k": 8} | change)
