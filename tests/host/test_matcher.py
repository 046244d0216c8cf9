"""Which regions the pass finds behind a GEMM."""

import pytest
import torch
import torch.nn.functional as F

from cutlass_templates.inductor.passes import residual
from tests.host.stand_in import ints, rewritten

X, W, BIAS = ints(2, 8, 16), ints(16, 16), ints(16)
A, SQUARE = X.view(16, 16), ints(17, 16)[1:].clone()


def test_bias_and_gelu_fuse_through_reshapes_and_casts(gpu):
    graph = rewritten(lambda x, w, bias: F.gelu(F.linear(x, w, bias)), X, W, BIAS)
    (problem,) = gpu.problems
    assert problem.layout == "rc"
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
def test_the_kind_of_an_input_follows_its_shape(gpu, shape, kind):
    rewritten(lambda x, w, y: F.linear(x, w) * y, X, W, ints(*shape) + 2)
    assert [each.kind for each in gpu.problems[0].graph.inputs] == [kind]


@pytest.mark.parametrize("shape", [(8, 16), (1, 8, 16), (8, 1), (3, 2, 8, 16)])
def test_a_partial_broadcast_is_left_to_inductor(gpu, shape):
    rewritten(lambda x, w, y: F.linear(x, w).relu() * y, X, W, ints(*shape))
    assert [problem.epilogue for problem in gpu.problems] == ["max(acc, 0.0)"]


def test_a_vector_along_a_reshaped_axis_is_no_column_vector(gpu):
    rewritten(lambda a, w, y: (a @ w).relu().view(16, 2, 8) * y, A, W, ints(8))
    assert not gpu.problems[0].graph.inputs


@pytest.mark.parametrize(
    "function",
    [lambda y: y + y.T, lambda y: y - y.mean(1, keepdim=True), lambda y: y * y.flip(0)],
    ids=["transpose", "mean", "flip"],
)
def test_what_is_not_elementwise_is_not_fused(gpu, function):
    rewritten(lambda a, w: function(a @ w), A, W)
    assert not gpu.problems


def test_every_value_that_is_read_elsewhere_is_an_output(gpu):
    def function(a, w):
        y = a @ w
        z = y.relu()
        return y.sum(0), z, z * z > 0

    rewritten(function, A, W)
    assert gpu.problems[0].out_dtype == ("bf16", "bf16", "bool")


def test_the_cast_before_a_large_norm_stays_with_the_norm(gpu, monkeypatch):
    monkeypatch.setattr(residual, "MAX_SMALL_VALUES", 0)
    rewritten(lambda x, w: F.rms_norm((F.linear(x, w) + x).float(), (16,)), X, W)
    (problem,) = gpu.problems
    assert (problem.epilogue, problem.out_dtype) == ("bf16(acc) + x0[m,n]", ("bf16",))


def test_a_tail_that_stores_more_is_left_to_the_reductions_that_read_it(gpu):
    def function(a, w, other, scale):
        y = a @ w + other
        return (y * scale).view(16, 4, 4).sum(1), (y * a).sum(1)

    rewritten(function, A, W, SQUARE, BIAS)
    assert [problem.epilogue for problem in gpu.problems] == ["bf16(acc) + x0[m,n]"]


def test_the_order_of_a_sum_does_not_change_the_problem(gpu):
    rewritten(lambda a, w, bias: (bias + a @ w).relu(), A, W, BIAS)
    assert gpu.problems[0].epilogue == "max(bf16(acc) + x0[n], 0.0)"


def test_alpha_and_beta(gpu):
    rewritten(lambda c, a, w: torch.addmm(c, a, w, alpha=0.5, beta=0.25).relu(), SQUARE, A, W)
    rewritten(lambda c, a, w: torch.addmm(c, a, w, beta=0).relu(), SQUARE * torch.nan, A, W)
    assert [x.epilogue for x in gpu.problems] == [
        "max((acc * 0.5) + (x0[m,n] * 0.25), 0.0)",
        "max(acc, 0.0)",
    ]


def test_only_one_producer_claims_an_add(gpu):
    rewritten(lambda a, b, w: a @ w + b @ w, A, SQUARE, W)
    assert len(gpu.problems) == 1


def test_regions_that_read_each_other_make_no_cycle(gpu):
    def function(a, b, w):
        y, z = a @ w, b @ w
        return y + z.flip(0), z + y.flip(0)

    rewritten(function, A, SQUARE, W)
    assert len(gpu.problems) == 1


def test_a_gated_pair_is_one_call(gpu):
    rewritten(lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up), X, W, SQUARE)
    assert [problem.graph.products for problem in gpu.problems] == [("gate", "up")]


def test_a_weight_that_depends_on_its_sibling_makes_no_pair(gpu):
    rewritten(lambda a, w: (y := a @ w) * (a @ y.flip(0)), A, W)
    assert [problem.graph.products for problem in gpu.problems] == [("acc",)]


def test_a_batch_may_have_its_own_vectors(gpu):
    rewritten(lambda a, b, y: torch.bmm(a, b) * y, X, ints(2, 16, 8), ints(2, 1, 8))
    assert gpu.problems[0].graph.inputs[0].kind == "n"


def test_a_threshold_sees_the_rounded_product(gpu):
    a = torch.tensor([[256, 1, 0, 0, 0, 0, 0, 0]] * 8, dtype=torch.bfloat16)
    rewritten(
        lambda a, w: a @ w > 256, a, torch.ones(8, 8, dtype=torch.bfloat16)
    )  # 257 rounds to 256
    assert gpu.problems[0].epilogue == "bf16(acc) > 256.0"


def test_precision_casts_are_emulated_on_request(gpu):
    with torch._inductor.config.patch(emulate_precision_casts=True):
        rewritten(lambda a, w: (a @ w) * 3 + 1, A, W)
    assert gpu.problems[0].epilogue == "bf16(bf16(acc) * 3.0) + 1.0"


def test_nothing_moves_past_a_mutation(gpu):
    def function(a, w):
        a = a.clone()
        y = a @ w
        torch.ops.aten.copy_.default(a, w)
        return y.relu(), a

    rewritten(function, A, W)
    assert not gpu.problems


def test_an_operand_that_tma_cannot_address_is_posed_as_such(gpu):
    rewritten(lambda a, w: (a @ w).relu(), ints(8, 9), ints(9, 8))
    rewritten(lambda a, w: (a[:, 2:10] @ w).relu(), ints(8, 16), ints(8, 8))
    assert [each.operand_alignment for each in gpu.problems] == [2, 4]


def test_an_operand_with_nothing_contiguous_is_logged(gpu, logged):
    rewritten(lambda a, w: (a[:, ::2] @ w).relu(), ints(8, 16), ints(8, 8))
    assert not gpu.problems
    assert "neither the rows nor the columns of A" in logged.text


@pytest.mark.parametrize(
    "threshold",
    [torch.tensor(0.999), torch.full((32,), 257, dtype=torch.int16)],
    ids=["0-d", "int"],
)
def test_a_threshold_is_converted_to_the_products_type(gpu, threshold):
    def function(a, b, threshold):
        return (a @ b) * (256 if threshold.dim() else 1) >= threshold, (a @ b) > threshold

    rewritten(function, ints(24, 16), ints(16, 32), threshold)
    assert [str(each.outputs[0].dtype.name) for each in gpu.problems] == ["bool"] * 2


def test_equal_results_that_are_both_returned_do_not_share_memory(gpu):
    def function(a, b):
        y = a @ b
        z = y.relu()
        return z, z.view(-1), y.relu().T, y.relu().sum()

    inputs = (ints(24, 16), ints(16, 32))
    z, flat, twin, _ = rewritten(function, *inputs)(*inputs)
    assert z.data_ptr() == flat.data_ptr() != twin.data_ptr()
    assert len(gpu.problems[0].outputs) == 3


def test_equal_values_that_only_gemms_read_are_stored_once(gpu):
    def function(a, w):
        y = a @ w
        return y.sign() @ w, y.sign() @ w.T

    found = torch.compile(function, backend="cutlass")(A, W)
    torch.testing.assert_close(found, function(A, W), rtol=0, atol=0)
    assert len(gpu.problems[0].outputs) == 1


def test_readers_of_several_views_of_one_output_stay_after_them(gpu):
    def function(a, w):
        y = (a @ w).relu()
        return y.flip(0), y.view(-1).flip(0), y.view(8, 32).flip(0), y.view(32, 8)

    rewritten(function, A, W)
    assert len(gpu.problems[0].outputs) == 1
