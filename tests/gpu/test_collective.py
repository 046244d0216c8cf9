import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.bench.profile import kernel_counts
from cutlass_templates.bench.reference import Reference
from cutlass_templates.runtime.sparse import SparseWeight
from tests.collective_cases import CASES
from tests.gpu.helpers import assert_exact, exact, ints

CUDA = torch.device("cuda", 0)
#: (batch, m, n, k): one value, edges on every side, a batch, and several tiles for each SM.
SIZES = [
    (1, 1, 1, 1),
    (1, 63, 264, 200),
    (1, 129, 67, 513),
    (3, 300, 400, 320),
    (1, 2100, 3088, 136),
]
SPARSE_SIZES = [(1, 1, 8, 16), (1, 129, 67, 528), (1, 65, 264, 208), (1, 2100, 3088, 1024)]
PLAIN = [name for name, case in CASES.items() if case.options["epilogue"] is None]
DENSE = [name for name in PLAIN if "sparse" not in name]


def operands(name, m, n, k, make=ints):
    options = CASES[name].options
    dtype = getattr(torch, ct.GemmProblem(1, 1, 1, options["dtype"]).inputs[0].dtype.torch_name)
    a, b = (
        make(*shape, dtype=dtype) if order == "r" else make(*shape[::-1], dtype=dtype).T
        for shape, order in zip(((m, k), (k, n)), options["layout"], strict=True)
    )
    return a, b


def pruned(b):
    keep = torch.rand(len(b) // 4, 4, b.shape[1], device=b.device).argsort(1) < 2
    return b * keep.view(b.shape)


def normal(*shape, dtype):
    return torch.randn(shape, dtype=dtype, device="cuda")


@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_fp64(name):
    options, caller = CASES[name].options, CASES[name].on_hopper()
    for batch, m, n, k in SPARSE_SIZES if "sparse" in options else SIZES:
        reference = Reference(ct.GemmProblem(m, n, k, batch=batch, **options), CUDA)
        outs = reference.poisoned_outputs()
        caller(*reference.inputs, out=outs)
        assert reference.mismatch(outs) is None, (batch, m, n, k)


@pytest.mark.parametrize("name", [name for name in CASES if "dmma" in name or "sparse" in name])
def test_no_stage_is_refilled_while_it_is_read(name):
    """Such a race shows in few calls, and only while stores keep the memory system busy."""
    options, caller = CASES[name].options, CASES[name].on_hopper()
    reference = Reference(ct.GemmProblem(2104, 3088, 144, **options), CUDA)
    outs = reference.poisoned_outputs()
    for _ in range(200):
        caller(*reference.inputs, out=outs)
        assert reference.mismatch(outs) is None


@pytest.mark.parametrize("name", DENSE)
def test_views_are_read_and_written_and_nothing_else(name):
    caller = CASES[name].on_hopper()
    for m, n, k, start in [(129, 264, 200, 8), (65, 131, 77, 1), (70, 66, 34, 2), (8, 8, 0, 0)]:
        a, b = (x.fill_(torch.nan) for x in operands(name, 400, 400, 400))
        a, b = a[start : start + m, start : start + k], b[start : start + k, start : start + n]
        a.copy_(ints(m, k)), b.copy_(ints(k, n))
        framed = torch.full((m + 2, n + 16), 7.0, device="cuda", dtype=a.dtype)
        expected = framed.clone()
        expected[1:-1, 8:-8] = exact(a, b)
        caller(a, b, out=framed[1:-1, 8:-8].fill_(torch.nan))
        assert torch.equal(framed, expected), (m, n, k)


@pytest.mark.parametrize(("name", "k"), [("sm80_2_bytes", 513), ("sm80_4_bytes", 514)])
def test_operands_that_tma_cannot_address_are_not_copied(name, k):
    caller, (a, b) = CASES[name].on_hopper(), operands(name, 100, k + 200, k)
    assert_exact(caller(a, b), exact(a, b))
    assert kernel_counts(lambda: caller(a, b)) == {caller.name: 1}


def test_a_batch_may_share_an_operand():
    a, b = operands("fp64_wide", 70, 90, 50)
    batched = torch.stack([a.T, -a.T]).mT
    assert_exact(CASES["fp64_wide"].on_hopper()(batched, b), exact(batched, b))
    a, b, col = ints(3, 70, 64, dtype=torch.half), ints(88, 64, dtype=torch.half).T, ints(88).half()
    assert_exact(CASES["cooperative"].on_hopper()(a, b, col), exact(a, b) + col)


def test_fp32_is_not_rounded_to_tf32():
    a, b = operands("fp32", 200, 200, 512, normal)
    error = CASES["fp32"].on_hopper()(a, b) - exact(a, b)
    assert error.norm() / exact(a, b).norm() < 2e-6  # TF32 gives 3e-4


@pytest.mark.parametrize("name", ["fp64", "dmma"])
def test_fp64_keeps_every_bit_of_its_products_and_numbers(name):
    def large(*shape, dtype):
        return torch.randint(-(2**20), 2**20, shape, device="cuda").to(dtype)

    (a, b), c = operands(name, 100, 130, 300, large), large(100, 130, dtype=torch.double)
    product = (a.cpu().long() @ b.cpu().long()).double().cuda()
    caller = CASES[name].on_hopper()
    assert_exact(caller(a, b, alpha=1, beta=-2, c=c), product - 2 * c)
    assert_exact(caller(a, b, alpha=0.01, beta=0, c=c), product * 0.01)


@pytest.mark.parametrize("swizzle", [1, 2, 4])
@pytest.mark.parametrize("name", ["fp32", "dmma_plain", "sparse"])
def test_every_tile_order_covers_the_output(name, swizzle):
    a, b = operands(name, 1700, 2120, 64)
    b, caller = pruned(b), CASES[name].on_hopper(swizzle=swizzle)
    out = torch.full((1700, 2120), torch.nan, device="cuda", dtype=a.dtype)
    assert_exact(caller(a, SparseWeight(b) if name == "sparse" else b, out=out), exact(a, b))


@pytest.mark.parametrize("name", ["sm80", "sparse"])
def test_offsets_past_32_bits(name):
    caller, (a, b) = CASES[name].on_hopper(), operands(name, 65536, 32776, 64)
    b, pack = pruned(b), SparseWeight if name == "sparse" else lambda x: x
    out = caller(a, pack(b))
    assert_exact(out[-200:], exact(a[-200:], b))
    assert_exact(caller(out[:, :64], pack(b[:, :64]))[-200:], exact(out[-200:, :64], b[:, :64]))


@pytest.mark.parametrize("name", ["fp64_wide", "dmma_plain", "sparse"])
def test_a_graph_of_dependent_launches_sees_fresh_inputs(name):
    caller, (a, b) = CASES[name].on_hopper(), operands(name, 200, 256, 256)
    b = pruned(b)
    weight = SparseWeight(b) if name == "sparse" else b
    middle, out = torch.empty_like(a), torch.empty_like(a)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        caller(caller(a, weight, out=middle), weight, out=out)
    for _ in range(50):
        a.copy_(ints(200, 256))
        graph.replay()
        assert_exact(out, exact(exact(a, b), b))
