"""fp64, fp32, sparse and unaligned operands, and other libraries' arrays, as users reach them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.bench.profile import kernel_counts, ours_among
from cutlass_templates.runtime.cusparselt import from_semi_structured
from cutlass_templates.runtime.sparse import SparseWeight
from tests.collective_cases import ALPHA_BETA, CASES
from tests.gpu.helpers import assert_exact, exact, ints, our_launches


def doubles():
    shapes = ((256, 64), (64, 256), (256, 256))
    return [torch.randn(shape, dtype=torch.double, device="cuda") for shape in shapes]


def assert_fp64(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-13, atol=1e-13)


def two_of_four(n, k):
    keep = torch.rand(n, k // 4, 4, device="cuda").argsort() < 2
    return ints(n, k, dtype=torch.half) * keep.view(n, k)


def test_fp64_has_fp64_constants_and_functions():
    a, b, c = doubles()
    assert_fp64(ct.gemm(a, b, ALPHA_BETA, alpha=0.1, beta=1 / 3, c=c), 0.1 * (a @ b) + c / 3)
    assert_fp64(ct.gemm(a, b, lambda acc: F.gelu(acc / 3.3)), F.gelu(a @ b / 3.3))


@pytest.mark.parametrize("kind", ["fp64", "fp64 unaligned", "fp32", "unaligned"])
def test_torch_compile_takes_them(kind, setting):
    setting("FORCE", 1)
    if kind == "fp64":
        function, inputs = lambda a, b, c: 0.01 * (a @ b) + c, doubles()
    elif kind == "fp64 unaligned":
        a, b, c = doubles()
        function, inputs = lambda a, b, c: 0.01 * (a @ b) + c, (a[:, :63].clone(), b[:63], c)
    elif kind == "fp32":
        function, inputs = lambda a, b: a @ b.T, [ints(200, 77, dtype=torch.float) for _ in "ab"]
    else:
        setting("FAMILY", "collective")
        function, inputs = lambda a, b: a @ b, [ints(100, 77), ints(77, 131)]
    compiled = torch.compile(function, backend="cutlass")
    found = compiled(*inputs)
    assert_fp64(found.double(), function(*(x.double() for x in inputs)))
    assert our_launches(lambda: compiled(*inputs)) == 1


def test_a_sparse_weight_may_be_dense_or_torchs():
    x, weight = ints(4, 512, 256, dtype=torch.half), two_of_four(4096, 256)
    packed, theirs = SparseWeight(weight.T), torch.sparse.to_sparse_semi_structured(weight)
    assert_exact(ct.gemm(x, packed), exact(x, weight.T))
    assert_exact(ct.gemm(x, theirs.t()), exact(x, weight.T))
    counts = kernel_counts(lambda: ct.gemm(x, theirs.t()))
    assert counts.total() == our_launches(lambda: ct.gemm(x, packed)) == 1
    with pytest.raises(ct.InvalidInputError, match="sparse along k"):
        ct.gemm(ints(8, 4096, dtype=torch.half), theirs)


@pytest.mark.parametrize(("n", "k"), [(64, 64), (192, 320), (2112, 2240), (4096, 4160)])
def test_torchs_packed_weight_is_read_in_place(n, k):
    weight = two_of_four(n, k)
    theirs = torch.sparse.to_sparse_semi_structured(weight)
    ours = from_semi_structured(theirs.t())
    assert ours.data_ptr() == theirs.packed.data_ptr()
    assert_exact(ours.to_dense(), weight.T)


@pytest.mark.parametrize(("n", "k"), [(16, 16), (64, 80), (144, 208), (2112, 1040)])
def test_any_of_torchs_packed_weights_gives_the_right_product(n, k):
    x, weight = ints(24, k, dtype=torch.half), two_of_four(n, k)
    theirs = torch.sparse.to_sparse_semi_structured(weight)
    caller = CASES["sparse"].on_hopper()
    assert_exact(caller(x, from_semi_structured(theirs.t())), exact(x, weight.T))


def sparse_layer(x, weight, bias):
    return F.linear(x, weight, bias).relu()


def sparse_layer_by_rows(x, weight, bias):
    """The call that later versions of torch make for `F.linear`."""
    return torch._cslt_sparse_mm(weight.packed, x.T, bias, transpose_result=True).relu()


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (sparse_layer, [(2, 1024), (3, 1000)]),
        (sparse_layer, [(2043,)]),
        (sparse_layer_by_rows, [(2048,)]),
    ],
)
def test_torch_compile_takes_a_semi_structured_weight(function, shapes, setting):
    setting("FORCE", 1)
    weight, bias = two_of_four(4096, 256), ints(4096, dtype=torch.half)
    theirs = torch.sparse.to_sparse_semi_structured(weight)
    compiled = torch.compile(function, backend="cutlass", dynamic=False)
    for shape in shapes:
        x = ints(*shape, 256, dtype=torch.half)
        with torch.no_grad():
            found = compiled(x, theirs, bias)
            assert_exact(found, (exact(x, weight.T) + bias).relu())
            assert found.stride() == function(x, theirs, bias).stride()
            counts = kernel_counts(partial(compiled, x, theirs, bias))
        assert ours_among(counts).total() == 1
        assert counts.total() == 1 or shape == (2043,)  # torch may pad such an A


def test_cupy_arrays_go_in_and_come_out():
    cupy = pytest.importorskip("cupy")
    tensors = doubles()
    a, b, c = map(cupy.from_dlpack, tensors)
    found = ct.gemm(a, b, ALPHA_BETA, alpha=0.01, beta=1, c=c)
    assert isinstance(found, cupy.ndarray)
    assert_fp64(torch.from_dlpack(found), 0.01 * (tensors[0] @ tensors[1]) + tensors[2])
    counts = kernel_counts(lambda: ct.gemm(a, b, ALPHA_BETA, alpha=0.01, beta=1, c=c, out=found))
    assert counts.total() == 1
    with pytest.raises(ct.InvalidInputError, match="negative stride"):
        ct.gemm(a[::-1], b)


@pytest.mark.parametrize("is_named", [False, True])
def test_the_launch_is_on_cupys_stream(is_named):
    cupy = pytest.importorskip("cupy")
    tensors = doubles()
    a, b, c = map(cupy.from_dlpack, tensors)
    d, stream = cupy.zeros_like(c), cupy.cuda.Stream(non_blocking=True)
    options = {"alpha": 1, "beta": 0, "c": c, "stream": stream if is_named else None}
    ct.gemm(a, b, ALPHA_BETA, **options)
    torch.cuda.synchronize()
    with stream:
        stream.begin_capture()
        assert ct.gemm(a, b, ALPHA_BETA, out=d, **options) is d
        graph = stream.end_capture()
    torch.cuda.synchronize()
    assert not torch.from_dlpack(d).any()  # on any other stream it would have run by now
    graph.launch(stream)
    stream.synchronize()
    assert_fp64(torch.from_dlpack(d), tensors[0] @ tensors[1])
