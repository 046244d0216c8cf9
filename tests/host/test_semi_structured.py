"""torch's semi-structured weights under the backend. A model of cuSPARSELt runs on the CPU."""

import math

import pytest
import torch
from torch.sparse import semi_structured

import cutlass_templates as ct
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.autotune import contenders
from cutlass_templates.inductor.lowering import dispatch, eager
from cutlass_templates.inductor.task import Task
from cutlass_templates.runtime import cusparselt
from cutlass_templates.runtime.sparse import SparseWeight, pruned
from cutlass_templates.workload.reader import read_workload
from tests.host.stand_in import ints, rewritten

M, N, K = 24, 192, 128
A, BIAS = ints(M, K), ints(N)
WEIGHT = pruned(ints(K, N), torch.Generator().manual_seed(0))


def compress(weight):
    stored = SparseWeight(weight)._packed.view(weight.dtype)
    width = math.ceil(len(stored) / weight.shape[1])
    return torch.cat([stored, stored.new_zeros(-len(stored) % weight.shape[1])]).view(-1, width)


PACKED = compress(WEIGHT)


def sparse_mm(packed, b, bias=None, alpha=None, out_dtype=None, transpose_result=False, *_):
    result = SparseWeight._around(packed, len(b)).to_dense().T @ b
    result = result if bias is None else result + bias[:, None]
    return result.T.contiguous() if transpose_result else result


@pytest.fixture(autouse=True)
def _cusparselt(monkeypatch, setting):
    setting("FORCE", 1)
    monkeypatch.setattr(cusparselt, "compress", compress)
    cusparselt._packs_like_us.cache_clear()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_cslt_sparse_mm", sparse_mm, "CPU")
        yield


def by_columns(a, packed, bias):
    return torch._cslt_sparse_mm(packed, a.T, bias).T


def by_rows(a, packed, bias):
    return torch._cslt_sparse_mm(packed, a.T, bias, transpose_result=True)


def wrapped(a, packed, bias):
    if not hasattr(semi_structured, "_ensure_cusparselt_mm_registered"):
        pytest.skip("this torch calls cuSPARSELt directly")
    semi_structured._ensure_cusparselt_mm_registered()
    return torch.ops.semi_structured.cusparselt_mm(a, packed, bias, N, 8, 8, True, 0, True)


@pytest.mark.parametrize(("linear", "layout"), [(by_columns, "c"), (by_rows, "r"), (wrapped, "r")])
def test_a_layer_and_its_activation_become_one_launch(gpu, linear, layout):
    def function(a, packed, bias, scale):
        return linear(a, packed, bias).view(2, -1, N).relu() * scale

    inputs = (A, PACKED, BIAS, ints(N, seed=1))
    expected = function(*inputs)
    assert torch.equal(expected.reshape(M, N), (A @ WEIGHT + BIAS).relu() * inputs[-1])
    found = torch.compile(function, backend="cutlass")(*inputs)
    assert torch.equal(found, expected) and found.stride() == expected.stride()
    ((problem,), (values,)) = gpu.problems, gpu.values
    assert (problem.sparse, problem.out_layout) == (True, layout)
    assert problem.epilogue == "max(bf16(acc + x0[n]), 0.0) * x1[n]"
    assert (values[1].data_ptr(), values[-1].data_ptr()) == (PACKED.data_ptr(), found.data_ptr())
    assert [bool(each.kernel) for each in ct.report()] == [True]


def test_cusparselt_no_longer_runs(gpu):
    graph = rewritten(by_columns, A, PACKED, BIAS)
    assert "cslt" not in graph.code


@pytest.mark.parametrize("linear", [by_columns, by_rows])
def test_m_may_be_symbolic(gpu, linear):
    compiled = torch.compile(lambda a: linear(a, PACKED, BIAS).relu(), backend="cutlass")
    for m in (24, 40, 4096):
        assert torch.equal(compiled(a := ints(m, K)), (a @ WEIGHT + BIAS).relu())
    assert len(gpu.launches) == 3


@pytest.mark.parametrize(
    "function",
    [
        lambda a, packed: torch._cslt_sparse_mm(packed, a.T),
        lambda a, packed: torch._cslt_sparse_mm(packed, a.T, alg_id=3).T,
        lambda a, packed: ((y := torch._cslt_sparse_mm(packed, a.T)).T + 1, y + 2),
    ],
)
def test_other_uses_are_left_to_the_baseline(gpu, function):
    rewritten(function, A, PACKED)
    assert not gpu.launches
    assert [each.notes for each in ct.report()] == [("we have no kernel for it",)]


def test_one_transposition_may_end_a_product_and_begin_the_next(gpu):
    def function(a, packed):
        return torch._cslt_sparse_mm(packed, torch._cslt_sparse_mm(packed, a.T).T).T

    rewritten(function, ints(K, K), PACKED)
    assert len(gpu.launches) == 1


def test_a_partial_block_of_metadata_is_left_to_the_baseline(gpu):
    rewritten(by_rows, A[:, :96], compress(WEIGHT[:96]), BIAS)
    assert not gpu.launches
    assert "no multiple of 64" in str(ct.report())


def in_another_order(monkeypatch):
    def swapped(weight):
        packed = compress(weight)
        metadata = packed.view(-1).view(torch.uint8)[weight.numel() :]
        metadata.copy_(metadata << 4 | metadata >> 4)
        return packed

    monkeypatch.setattr(cusparselt, "compress", swapped)
    cusparselt._packs_like_us.cache_clear()


def test_another_order_of_metadata_is_left_to_the_baseline(gpu, monkeypatch):
    in_another_order(monkeypatch)
    rewritten(by_rows, A, PACKED, BIAS)
    assert not gpu.launches
    assert "an order that we cannot read" in str(ct.report())


@pytest.mark.parametrize("linear", [by_columns, by_rows])
def test_compiled_code_that_meets_another_order_calls_cusparselt(
    gpu, linear, monkeypatch, setting, logged
):
    graph = rewritten(lambda *values: linear(*values).relu(), A, PACKED, BIAS)
    in_another_order(monkeypatch)
    dispatch._runners.cache_clear()
    setting("STRICT", 0)
    assert torch.equal(graph(A, PACKED, BIAS), (A @ WEIGHT + BIAS).relu())
    assert len(gpu.launches) == 1
    assert "an order that we cannot read" in logged.text


@pytest.mark.parametrize("layout", "rc")
def test_the_baseline_pads_a_as_torch_does(layout):
    task = Task(ct.GemmProblem(5, N, K, epilogue="acc + x[n]", sparse=True, out_layout=layout))
    inputs = contenders.as_in_a_graph(task, (A[:5], SparseWeight(WEIGHT), BIAS))
    eager.compute(task, inputs, outs := task.empty_results(inputs))
    assert torch.equal(outs[0], A[:5] @ WEIGHT + BIAS)


def test_a_recorded_layer_is_read_back(gpu, tmp_path):
    with ct.record(path := tmp_path / "model.csv"):
        torch.compile(by_columns, backend="cutlass")(A, PACKED, BIAS)
    ((_, row),) = read_workload(path).rows
    (region,) = survey.regions(
        survey.trace(lambda *values: by_columns(*values).relu(), A, PACKED, BIAS).graph
    )
    assert "rc>c" in path.read_text()
    assert (row.race, row.problem().form) == ("inductor", region.problem.form)


def test_only_a_sparse_product_has_column_major_outputs():
    with pytest.raises(ct.InvalidInputError, match="'c' with a sparse B"):
        ct.GemmProblem(M, N, K, out_layout="c")
