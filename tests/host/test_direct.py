"""What `ct.gemm` and a caller do before they need a GPU."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.bench.evaluation import evaluate
from cutlass_templates.bench.reference import Reference
from cutlass_templates.direct import folding, tracing
from cutlass_templates.runtime.tensors import View
from cutlass_templates.spec.epilogue.expression import parse


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


A, B = zeros(8, 16), zeros(16, 24)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ct.gemm(A, B), "a is on cpu, and must be on a CUDA GPU"),
        (lambda: ct.gemm(A, A), r"cannot be multiplied: a is \(8, 16\) and b is \(8, 16\)"),
        (lambda: ct.gemm(A, B.half()), r"a is torch\.bfloat16 and b is torch\.float16"),
        (lambda: ct.gemm(A[0], B), "must have 2 dimensions"),
        (lambda: ct.gemm(zeros(2, 8, 16), zeros(3, 16, 8)), "batch sizes differ"),
        (lambda: ct.gemm(zeros(2, 8, 12), B), "cannot be multiplied"),
        (lambda: ct.gemm(A.tolist(), B), "a must be a torch tensor"),
        (lambda: ct.gemm(A, B, stream=3), "a is on cpu"),
        (lambda: ct.gemm(A, B, "acc +"), "bad epilogue"),
        (lambda: ct.gemm(A, B, 3), "a string or a function"),
        (lambda: ct.gemm(A, B, "acc + bias[n]"), "uses `bias`, but no value"),
        (lambda: ct.gemm(A, B, bias=B), "`bias` is given, but the epilogue does not use it"),
        (lambda: ct.gemm(A, B, "acc + bias[n]", bias=zeros(8)), r"bias has shape \(8,\).*\(24,\)"),
        (lambda: ct.gemm(A, B, "acc + bias[n]", bias=1.0), "bias must be a torch tensor"),
        (lambda: ct.gemm(A, B, "acc * s", s="2"), "s must be a number"),
        (lambda: ct.gemm(A, B, "gate * up"), "a pair for one of `gate` and `up`"),
        (lambda: ct.gemm(A, (B, zeros(16, 8)), "gate * up"), "up has shape"),
        (lambda: ct.gemm(A, B, out=zeros(8, 8)), r"out has shape \(8, 8\)"),
        (lambda: ct.gemm(A, B, out=zeros(1, 24).expand(8, 24)), "out overlaps itself"),
        (lambda: ct.gemm(A, B, out=zeros(8, 24), out_dtype="fp32"), r"must be torch\.float32"),
        (lambda: ct.gemm(A, B, lambda acc: acc if acc > 0 else -acc), "cannot branch"),
        (lambda: ct.gemm(A, B, lambda acc: acc.cumsum(0)), r"cannot use `\.cumsum`"),
        (lambda: ct.gemm(A, B, lambda acc, bias: acc), "missing 1 required"),
        (lambda: ct.gemm(A, B, lambda acc: 1.0), "must return values"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(ct.InvalidInputError, match=cause):
        call()


def test_a_caller_checks_its_arguments():
    problem = ct.GemmProblem(8, 24, 16, epilogue="acc + bias[n]")
    caller = ct.CuteGemmTemplate(problem, "h100", input_reorder=(2, 0, 1)).generate()
    for args, cause in [
        ((zeros(24), A, B), "a is on cpu"),
        ((zeros(24), zeros(9, 16), B), "m = 9, but the problem has m = 8"),
        ((zeros(24), A), "no value is given for `b`"),
        ((zeros(24).float(), A, B), r"bias is torch\.float32"),
    ]:
        with pytest.raises(ct.InvalidInputError, match=cause):
            caller(*args)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_the_current_gpu_must_exist():
    with pytest.raises(ct.DeviceError, match='gpu="h100"'):
        ct.autotune(ct.GemmProblem(8, 8, 8))


CAPTURED = torch.linspace(-1, 1, 5, dtype=torch.float64)


@pytest.mark.parametrize(
    "function",
    [
        lambda acc, x: torch.relu(acc + x),
        lambda acc, x: F.gelu(acc, approximate="tanh") - F.gelu(x) * F.silu(acc),
        lambda acc, x: 2 / (1 - acc).exp() + 3**x - acc**-2 + (-acc).abs() ** 0.5,
        lambda acc, x: torch.where((acc > x) & ~(x <= 0), acc, 0.5).where(x != 1, x),
        lambda acc, x: (CAPTURED - acc) / CAPTURED.exp() + (acc < CAPTURED) + CAPTURED**2 * acc,
        lambda acc, x: torch.add(acc, x, alpha=3).clamp(max=1).masked_fill(x > 0, -2),
        lambda acc, x: F.leaky_relu(acc, 0.25) + F.hardswish(x) + F.softplus(acc) + F.relu(x),
        lambda acc, x: ((acc > 0) + (x > 0)) * acc.maximum(x),
    ],
)
def test_a_traced_function_computes_what_torch_does(function):
    acc, x = torch.randn(2, 4, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    text, inputs = tracing.trace(function, ("acc",), {"x": x})
    (found,) = evaluate(parse(text), {"acc": acc, **inputs}, torch.float64)
    torch.testing.assert_close(found, function(acc, x), rtol=1e-6, atol=1e-6)


def test_a_function_may_not_reduce():
    with pytest.raises(ct.CantImplementError, match="cannot use `softmax`"):
        tracing.trace(lambda acc: torch.softmax(acc, -1), ("acc",), {})


@pytest.mark.parametrize(
    ("b_lead", "x_shape", "kind", "folded_dims"),
    [
        ((), (6,), "n", 2),
        ((), (2, 3, 4, 1), "m", 2),
        ((), (4, 6), "m,n", 2),
        ((), (2, 1, 1, 6), "n", 3),
        ((3,), (2, 1, 4, 6), "m,n", 3),
        ((2, 1), (1, 1, 4, 1), "m", 3),
    ],
)
def test_folding_keeps_the_result(b_lead, x_shape, kind, folded_dims):
    a, b, x = torch.randn(2, 3, 4, 5), torch.randn(*b_lead, 5, 6), torch.randn(x_shape)
    flat_a, (flat_b,), inputs, shape = folding.fold(a, [b], parse(f"acc * x[{kind}]"), {"x": x})
    assert flat_a.dim() == folded_dims
    torch.testing.assert_close((flat_a @ flat_b * inputs["x"]).view(shape), a @ b * x)


@pytest.mark.parametrize(
    ("view", "strides"),
    [
        (View((1, 4, 513), (0, 520, 1)), (1040, 1040)),
        (View((1, 4, 513), (0, 513, 1)), None),
        (View((1, 1, 513), (0, 0, 1)), (1040, 1040)),
        (View((3, 4, 8), (0, 8, 1)), (16, 0)),
        (View((3, 4, 8), (36, 8, 1)), None),
        (View((1, 4, 8), (0, 16, 2)), None),
        (View((1, 4, 8), (0, 0, 1)), None),
    ],
)
def test_what_tma_can_address(view, strides):
    assert view.tma_strides_bytes(2) == strides


@pytest.mark.parametrize("epilogue", [None, "gelu(acc + bias[n]), acc > 0.1", "log(acc)"])
def test_the_reference_accepts_fp32_and_rejects_each_fault(epilogue):
    problem = ct.GemmProblem(40, 48, 256, epilogue=epilogue, batch=2)
    reference = Reference(problem, torch.device("cpu"))
    a, b, *rest = reference.inputs

    def outputs(acc):
        leaves = {"acc": acc, "bias": rest and rest[0]}
        results = evaluate(problem.graph, leaves, torch.float32)
        return [
            x.to(out.dtype) for x, out in zip(results, reference.poisoned_outputs(), strict=True)
        ]

    acc = a.float() @ b.float()
    assert reference.mismatch(outputs(acc)) is None
    assert "is nan" in reference.mismatch(reference.poisoned_outputs())
    assert reference.mismatch(outputs(a[..., 1:].float() @ b[:, 1:].float()))
    assert reference.mismatch(outputs(acc * 1.01))
    acc[1, 39, 47] += 9
    assert "1 of 3840 values" in reference.mismatch(outputs(acc))


@pytest.mark.parametrize(
    "epilogue",
    [
        "log(1 + tanh(3 * acc))",
        "log(1 - sigmoid(9 * acc))",
        "exp(30 * acc) / (1 + exp(30 * acc))",
        "bf16(gelu(bf16(acc))) * bf16(silu(bf16(acc) * 1.1))",
    ],
)
def test_the_reference_accepts_what_fp32_makes_of_a_delicate_epilogue(epilogue):
    problem = ct.GemmProblem(256, 256, 256, epilogue=epilogue, out_dtype="fp32")
    reference = Reference(problem, torch.device("cpu"))
    acc = reference.inputs[0].float() @ reference.inputs[1].float()
    assert reference.mismatch(evaluate(problem.graph, {"acc": acc}, torch.float32)) is None
    assert reference.mismatch(evaluate(problem.graph, {"acc": acc * 1.01}, torch.float32))
