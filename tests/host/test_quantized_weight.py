"""`ct.QuantizedWeight` and its problems, up to the launch."""

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.bench.library_calls import LibraryCalls
from cutlass_templates.bench.reference import Reference
from cutlass_templates.codegen.families.registry import candidate_families
from cutlass_templates.spec.device import named_device
from cutlass_templates.workload.reader import parse_workload
from tests.drawn import decoding
from tests.quantized_models import BF16, E4M3, scales, whole

K, N = 256, 24
CODES, POINTS = whole(0, 15, K, N, dtype=torch.int64), whole(0, 15, 4, N, dtype=torch.int64)
SCALES = scales(4, N, dtype=torch.float16)
DENSE = torch.randn(K, N, generator=torch.Generator().manual_seed(0)).to(BF16)
from_checkpoint = ct.QuantizedWeight.from_checkpoint


def words(values, order=range(8)):
    """Nibble i of a word holds value `order[i]` of eight along the last dimension."""
    return sum(values[:, place::8] << 4 * i for i, place in enumerate(order)).int()


AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
INT4 = {
    "awq": (words(CODES, AWQ_ORDER), SCALES, words(POINTS, AWQ_ORDER)),
    "gptq": (words(CODES.T).T, SCALES, words((POINTS - 1) % 16)),
    "gptq_v2": (words(CODES.T).T, SCALES, words(POINTS)),
}


@pytest.mark.parametrize("name", INT4)
def test_an_int4_checkpoint_keeps_its_values(name):
    weight = from_checkpoint(name, *INT4[name], g_idx=torch.arange(K) // 64)
    points, factors = (x.repeat_interleave(64, 0) for x in (POINTS, SCALES))
    assert torch.equal(weight.to_dense(), (CODES - points) * factors)


@pytest.mark.parametrize("shape", [(), (N,), (N, 1), (N, 2)], ids=str)
@pytest.mark.parametrize(("name", "dtype"), [("int8", torch.int8), ("e4m3", E4M3)])
def test_bytes_are_wrapped_with_no_copy(name, dtype, shape):
    codes, factors = whole(-15, 15, N, K, dtype=dtype), scales(*shape, dtype=torch.float32)
    weight = from_checkpoint(name, codes, factors)
    spread = factors.reshape(N if shape else 1, -1)
    expected = codes.float() * spread.repeat_interleave(K // spread.shape[1], 1)
    assert torch.equal(weight.to_dense(), expected.T.to(BF16))
    assert weight._codes.data_ptr() == codes.data_ptr()


def test_mxfp4_is_read_as_gpt_oss_holds_it():
    blocks = whole(0, 255, N, K // 32, 16, dtype=torch.uint8)
    exponents = whole(0, 255, N, K // 32, dtype=torch.uint8)
    exponents[0, :2] = torch.tensor([0, 255])
    expected = decoding.decoded("e2m1-g32-e8m0", blocks.flatten(1).T, exponents.T).to(BF16)
    found = from_checkpoint("mxfp4", blocks, exponents).to_dense()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "group", "steps"),
    [("int4", 32, 15), ("int4", K, 15), ("int8", None, 127), ("e4m3", 64, 14), ("mxfp4", None, 4)],
)
def test_quantising_rounds_to_the_nearest_code(name, group, steps):
    """The error is at most half a step, which is 1 / `steps` of a group's greatest value."""
    dense = DENSE.clone()
    dense[:, 0] = 0
    error = (ct.QuantizedWeight(dense, name, group).to_dense().float() - dense).abs()
    size = group or (32 if name == "mxfp4" else K)
    most = dense.abs().view(-1, size, N).amax(1).repeat_interleave(size, 0)
    assert (error <= 1.07 * most / steps).all() and error.mean() > 0


@pytest.mark.parametrize("name", ["int4", "int8", "e4m3", "mxfp4"])
def test_gemm_takes_one_and_a_gated_pair(direct, name):
    gate, up = (ct.QuantizedWeight(x, name) for x in (DENSE, DENSE.flip(0)))
    a, bias = whole(-1, 1, 2, 3, K), whole(-3, 3, N)
    products = [a.double() @ each.to_dense().double() for each in (gate, up)]
    assert torch.equal(ct.gemm(a, gate, "acc + bias[n]", bias=bias), (products[0] + bias).to(BF16))
    found = ct.gemm(a[0], (gate, up), lambda gate, up: gate * up)
    assert torch.equal(found, (products[0] * products[1])[0].to(BF16))
    assert ct.gemm(a[0, :0], gate).shape == (0, N)
    assert len(direct.launches) == 2 and all(x._quantized for x in direct.problems)


WEIGHT, A = ct.QuantizedWeight(DENSE), whole(-1, 1, 3, K)
BAD_INPUTS = {
    "unknown format 'nf4'": lambda: ct.QuantizedWeight(DENSE, "nf4"),
    "no whole number of groups of 128": lambda: ct.QuantizedWeight(DENSE[:192]),
    "group_size must be one of": lambda: ct.QuantizedWeight(DENSE, group_size=16),
    "k to be a multiple of 16, not 40": lambda: ct.QuantizedWeight(DENSE[:40], "int8"),
    "bf16 or fp16, not torch.float32": lambda: ct.QuantizedWeight(DENSE.float()),
    "not finite": lambda: ct.QuantizedWeight(DENSE / 0),
    "out of order": lambda: from_checkpoint("gptq", *INT4["gptq"], g_idx=torch.arange(K) % 4),
    "scales must be torch.float16 of": lambda: from_checkpoint("awq", *INT4["gptq"]),
    "zeros must be torch.int32 of .* missing": lambda: from_checkpoint("awq", *INT4["awq"][:2]),
    "scales must be torch.bfloat16 or": lambda: from_checkpoint("awq", *INT4["awq"], dtype=BF16),
    "there are 3 scales": lambda: from_checkpoint("int8", CODES.T.char(), scales(N, 3)),
    "quantised for torch.bfloat16": lambda: ct.gemm(A.half(), WEIGHT),
    r"b is \(256, 24\)": lambda: ct.gemm(A[:, :128], WEIGHT),
    "one quantised format": lambda: ct.gemm(A, (WEIGHT, DENSE), "gate * up"),
    "have one quantised format": lambda: ct.gemm(A, (DENSE, WEIGHT), "gate * up"),
    "cannot reduce": lambda: ct.gemm(A, WEIGHT, "sum(acc, n)"),
    "cannot name an input": lambda: ct.gemm(A, WEIGHT, "acc * b_scales", b_scales=2),
    "neither groups": lambda: ct.grouped_gemm(A, WEIGHT, torch.tensor([3], dtype=torch.int32)),
}


@pytest.mark.parametrize("message", BAD_INPUTS)
def test_bad_input_names_its_cause(direct, message):
    with pytest.raises((ct.InvalidInputError, ct.CantImplementError), match=message):
        BAD_INPUTS[message]()


@pytest.mark.parametrize(
    "form",
    [
        "uint4b8-tiled-g32-offsets",
        "int4-swapped-g64-int8points",
        "e4m3-channel-fp32",
        "e2m1-g32-e8m0",
    ],
)
def test_the_tuners_check_passes_the_right_weights_and_no_others(form):
    problem = ct.GemmProblem(3, N, K, epilogue="gate - up", out_dtype="fp32", _quantized=form)
    reference = Reference(problem, torch.device("cpu"))
    inputs = {x.name: value for x, value in zip(problem.inputs, reference.inputs, strict=True)}

    def result():
        weights = decoding.weights_of(problem, inputs)
        return inputs["a"].float() @ (weights["gate"].float() - weights["up"].float())

    assert reference.mismatch([result()]) is None
    torch.testing.assert_close(
        LibraryCalls(problem)(*reference.inputs)[0], result(), atol=0.1, rtol=0
    )
    inputs["up_scales"] = inputs["gate_scales"]
    assert "wrong result" in reference.mismatch([result()])


def test_a_workload_row_names_the_format_after_the_dtype():
    rows = [
        "bf16 INT8 channel",
        "fp16 uint4-tiled-g128-points",
        "bf16 int8-g48",
        "bf16 int8-swapped",
    ]
    found = parse_workload("\n".join(["m,n,k,dtype", *(f"1,64,256,{x}" for x in rows)]).encode())
    forms = [row.to_fields()["dtype"] for _, row in found.rows]
    assert forms == ["bf16 int8-channel", rows[1]]
    assert ["no quantised format" in error for _, error in found.errors] == [True, True]


def test_only_hopper_has_a_kernel():
    problem = ct.GemmProblem(1, N, K, _quantized="int8")
    assert candidate_families(problem, named_device("h100")).entered == ["quantized"]
    with pytest.raises(ct.CantImplementError, match="is for a Hopper GPU"):
        candidate_families(problem, named_device("a100"))
