"""The pass, run by the real Inductor on the CPU. torch stands in for the fused kernel."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.select_algorithm import extern_kernels

from cutlass_templates.bench.reference import evaluate
from cutlass_templates.inductor import dispatch, fusion, survey
from cutlass_templates.runtime import tensors


def stand_in(spec, inputs):
    problem = dispatch.problem_of(spec)
    sizes = tensors.product_sizes(*inputs[:2])
    leaves = {}
    for argument, tensor in zip(problem.inputs, inputs, strict=True):
        assert tensor.dtype == tensors.torch_dtype(argument.dtype)
        leaves[argument.name] = tensor.as_strided(*tensors.view_of(argument, tensor, sizes))
    for name, weight in zip(problem.graph.products, problem.inputs[1:], strict=False):
        leaves[name] = leaves["a"].double() @ leaves[weight.name].double()
    shape = (*inputs[0].shape[:-1], sizes["n"])
    results = evaluate(problem.graph, leaves, torch.float64)
    return [
        result.to(tensors.torch_dtype(output.dtype)).reshape(shape).contiguous()
        for result, output in zip(results, problem.outputs, strict=True)
    ]


@pytest.fixture
def fused(monkeypatch):
    """The problems of the fused calls that generated code has made."""
    calls = []

    def record(spec, inputs):
        calls.append(dispatch.problem_of(spec))
        return stand_in(spec, inputs)

    monkeypatch.setattr(fusion, "require_usable", lambda device: None)
    monkeypatch.setattr(fusion, "_prebuild", lambda graph: None)
    monkeypatch.setattr(
        fusion, "choose", lambda problem, *_: json.dumps({"problem": problem.to_json()})
    )
    monkeypatch.setattr(extern_kernels, "cutlass_fused", record)
    with torch._inductor.config.patch(force_disable_caches=True):
        yield calls
    torch.compiler.reset()


def ints(*shape, dtype=torch.bfloat16):
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(sum(shape))).to(
        dtype
    )


def rewritten(function, *inputs):
    """Runs the pass on the function's graph, and checks that it still computes the same."""
    graph = survey.trace(function, *inputs)
    fusion.fuse(graph.graph)
    graph.graph.lint()
    for node in graph.graph.find_nodes(op="call_function", target=dispatch.FUSED_OP):
        node.target = extern_kernels.cutlass_fused
    graph.recompile()
    torch.testing.assert_close(
        graph(*inputs), function(*inputs), rtol=0.02, atol=0.02, equal_nan=True
    )
    return graph


X, W, BIAS = ints(2, 8, 16), ints(16, 16), ints(16)
A, SQUARE = X.view(16, 16), ints(17, 16)[1:].clone()


def test_bias_and_gelu_fuse_through_reshapes_and_casts(fused):
    graph = rewritten(lambda x, w, bias: F.gelu(F.linear(x, w, bias)), X, W, BIAS)
    (problem,) = fused
    assert (problem.m, problem.n, problem.k, problem.layout) == (16, 16, 16, "rc")
    assert "erf" in problem.epilogue
    assert [each.kind for each in problem.graph.inputs] == ["n"]
    assert "erf" not in str([node.target for node in graph.graph.nodes])


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((), ""),
        ((1, 1, 1), ""),
        ((16,), "n"),
        ((1, 1, 16), "n"),
        ((2, 8, 1), "m"),
        ((2, 8, 16), "m,n"),
    ],
)
def test_the_kind_of_an_input_follows_its_shape(fused, shape, kind):
    rewritten(lambda x, w, y: F.linear(x, w) * y, X, W, ints(*shape) + 2)
    assert [each.kind for each in fused[0].graph.inputs] == [kind]


@pytest.mark.parametrize("shape", [(8, 16), (2, 1, 16), (8, 1), (3, 2, 8, 16)])
def test_a_partial_broadcast_is_left_to_inductor(fused, shape):
    rewritten(lambda x, w, y: F.linear(x, w).relu() * y, X, W, ints(*shape))
    assert [problem.epilogue for problem in fused] == ["max(acc, 0.0)"]


def test_a_vector_along_a_reshaped_axis_is_no_column_vector(fused):
    rewritten(lambda a, w, y: (a @ w).relu().view(16, 2, 8) * y, A, W, ints(8))
    assert not fused[0].graph.inputs


@pytest.mark.parametrize(
    "function",
    [lambda y: y + y.T, lambda y: y - y.mean(1, keepdim=True), lambda y: y * y.flip(0)],
    ids=["transpose", "mean", "flip"],
)
def test_what_is_not_elementwise_is_not_fused(fused, function):
    rewritten(lambda a, w: function(a @ w), A, W)
    assert not fused


def test_every_value_that_is_read_elsewhere_is_an_output(fused):
    def function(a, w):
        y = a @ w
        z = y.relu()
        return y.sum(0), z, z * z > 0

    rewritten(function, A, W)
    assert fused[0].out_dtype == ("bf16", "bf16", "bool")


def test_the_cast_before_a_norm_stays_with_the_norm(fused):
    rewritten(lambda x, w: (F.linear(x, w) + x).float().square().mean(-1), X, W)
    assert (fused[0].epilogue, fused[0].out_dtype) == ("acc + x0[m,n]", ("bf16",))


def test_alpha_and_beta(fused):
    rewritten(lambda c, a, w: torch.addmm(c, a, w, alpha=0.5, beta=0.25).relu(), SQUARE, A, W)
    rewritten(lambda c, a, w: torch.addmm(c, a, w, beta=0).relu(), SQUARE * torch.nan, A, W)
    assert [x.epilogue for x in fused] == [
        "max((acc * 0.5) + (x0[m,n] * 0.25), 0.0)",
        "max(acc, 0.0)",
    ]


def test_only_one_producer_claims_an_add(fused):
    rewritten(lambda a, b, w: a @ w + b @ w, A, SQUARE, W)
    assert len(fused) == 1


def test_regions_that_read_each_other_make_no_cycle(fused):
    def function(a, b, w):
        y, z = a @ w, b @ w
        return y + z.flip(0), z + y.flip(0)

    rewritten(function, A, SQUARE, W)
    assert len(fused) == 1


def test_a_gated_pair_is_one_call(fused):
    rewritten(lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up), X, W, SQUARE)
    assert [problem.graph.products for problem in fused] == [("gate", "up")]


def test_a_weight_that_depends_on_its_sibling_makes_no_pair(fused):
    rewritten(lambda a, w: (y := a @ w) * (a @ y.flip(0)), A, W)
    assert [problem.graph.products for problem in fused] == [("acc",)]


def test_a_batch_may_have_its_own_vectors(fused):
    rewritten(lambda a, b, y: torch.bmm(a, b) * y, X, ints(2, 16, 8), ints(2, 1, 8))
    assert (fused[0].batch, fused[0].graph.inputs[0].kind) == (2, "n")


def test_a_threshold_sees_the_rounded_product(fused):
    a = torch.tensor([[256, 1, 0, 0, 0, 0, 0, 0]] * 8, dtype=torch.bfloat16)
    rewritten(
        lambda a, w: a @ w > 256, a, torch.ones(8, 8, dtype=torch.bfloat16)
    )  # 257 rounds to 256
    assert fused[0].epilogue == "bf16(acc) > 256.0"


def test_precision_casts_are_emulated_on_request(fused):
    with torch._inductor.config.patch(emulate_precision_casts=True):
        rewritten(lambda a, w: (a @ w) * 3 + 1, A, W)
    assert fused[0].epilogue == "bf16(bf16(acc) * 3.0) + 1.0"


def test_nothing_moves_past_a_mutation(fused):
    def function(a, w):
        a = a.clone()
        y = a @ w
        torch.ops.aten.copy_.default(a, w)
        return y.relu(), a

    rewritten(function, A, W)
    assert not fused


def test_an_operand_that_tma_cannot_address_is_logged(fused, logged):
    rewritten(lambda a, w: (a @ w).relu(), ints(8, 9), ints(9, 8))
    assert not fused
    assert "TMA cannot address A" in logged.text


def test_inductor_compiles_a_training_step_with_dynamic_shapes(fused):
    def function(x, up, bias, down):
        return F.linear(F.gelu(F.linear(x, up, bias)), down) + x

    compiled = torch.compile(function, backend="cutlass", dynamic=True)
    weights = [torch.nn.Parameter(each / 4) for each in (ints(32, 16), ints(32), ints(16, 32))]
    for i, shape in enumerate([(3, 5, 16), (7, 9, 16)]):
        x = ints(*shape).requires_grad_()
        torch._dynamo.mark_static(x, 2)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            results = [run(x, *weights) for run in (compiled, function)]
        found, expected = ((y, *torch.autograd.grad(y, (x, *weights), x.detach())) for y in results)
        torch.testing.assert_close(found, expected, rtol=0.05, atol=0.05)

    forward, _, backward = fused[:3]
    assert forward.out_dtype == ("bf16", "bf16")  # the activation, and its input for backward
    assert "erf" in backward.epilogue
    assert [dtype.name for _, dtype in backward.matrices] == ["bf16", "bf16"]
