"""fp64, fp32, sparse and unaligned operands, and other libraries' arrays, as users reach them."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.bench.profile import kernel_counts
from cutlass_templates.runtime.sparse import SparseWeight
from tests.collective_cases import ALPHA_BETA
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


@pytest.mark.parametrize("kind", ["fp64", "fp32", "unaligned"])
def test_torch_compile_takes_them(kind, setting):
    setting("FORCE", 1)
    if kind == "fp64":
        function, inputs = lambda a, b, c: 0.01 * (a @ b) + c, doubles()
    elif kind == "fp32":
        function, inputs = lambda a, b: a @ b.T, [ints(200, 77, dtype=torch.float) for _ in "ab"]
    else:
        setting("FAMILY", "collective")
        function, inputs = lambda a, b: a @ b, [ints(100, 77), ints(77, 131)]
    with torch._inductor.config.patch(fx_graph_cache=False, shape_padding=False):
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
    assert counts.total() == our_launches(lambda: ct.gemm(x, packed)) == 1  # it is packed once
    with pytest.raises(ct.InvalidInputError, match="sparse along k"):
        ct.gemm(ints(8, 4096, dtype=torch.half), theirs)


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
