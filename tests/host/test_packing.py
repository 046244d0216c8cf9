"""The bytes and the grid that a launch is given, and CUDA's limits on them."""

import ctypes
import struct
from types import SimpleNamespace

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.runtime import calls, packing, tensors
from cutlass_templates.runtime.binding import bind
from cutlass_templates.spec.launch import BATCH, M

PROBLEM = ct.GemmProblem(8, 8, 8, epilogue="acc * alpha").with_free_sizes()


@pytest.fixture(autouse=True)
def _anywhere(monkeypatch):
    monkeypatch.setattr(tensors, "require_on_gpu", lambda *_: None)


def bound(batch=1, m=24):
    a, b = (torch.empty(x, dtype=torch.bfloat16, device="meta") for x in ((batch, m, 16), (16, 8)))
    return [bind(PROBLEM, (a, b, 0.1), None)]


def launch(*args, grid=(1,), cluster=1):
    return ct.Launch(args=args, grid=grid, threads=32, cluster=cluster)


@pytest.mark.parametrize(("ty", "code"), [("float", "f"), ("double", "d")])
def test_each_call_changes_only_pointers_and_numbers(ty, code):
    args = (ct.TensorArg("a", "a"), ct.SizeArg("m", "int64_t", M), ct.ArgInfo("in_alpha", ty))
    layout = packing.layout(PROBLEM, launch(*args), {}, bound(batch=2))
    params = calls.Params(layout, ())
    for address, alpha in ((4096, 0.1), (8192, -3)):
        params.fill([SimpleNamespace(data_ptr=address.__int__), None, alpha])
        expected = struct.pack(f"Qqqqq{code}", address, 24 * 16, 16, 1, 24, alpha)
        assert ctypes.string_at(params.address, len(expected)) == expected


@pytest.mark.parametrize(
    ("grid", "cluster", "cause"),
    [((1, 1, BATCH), 1, "65535"), ((M - 24,), 1, "from"), ((M + 1,), 2, "whole clusters")],
)
def test_a_grid_that_cuda_would_refuse_is_named(grid, cluster, cause):
    with pytest.raises(ct.CantImplementError, match=cause):
        packing.geometry(launch(grid=grid, cluster=cluster), bound(batch=65536), 132)


@pytest.mark.parametrize(
    ("box", "m", "cause"),
    [((4, 8), 24, "16 bytes"), ((64, 257), 24, "256"), ((64, 8), 2**31 - 1, "a size of more")],
)
def test_a_tensor_map_past_tmas_limits_is_named(box, m, cause):
    with pytest.raises(ct.CantImplementError, match=cause):
        packing.layout(PROBLEM, launch(ct.TensorMapArg("a", "a", False, box)), {}, bound(m=m))
