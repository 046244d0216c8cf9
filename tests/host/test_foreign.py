"""`ct.gemm` on another library's arrays, with NumPy's standing in for arrays on a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest

import cutlass_templates as ct
from cutlass_templates.direct import foreign
from tests.host.stand_in import StandIn

A, B, C = np.random.default_rng(0).standard_normal((3, 16, 16))


@pytest.fixture
def gpu(monkeypatch, fake_nvcc, setting):
    setting("EFFORT", "none")
    monkeypatch.setattr(foreign, "_device_of", lambda *_: None)
    return StandIn(monkeypatch, real_stores=True)


def test_arrays_are_not_copied_and_results_are_of_their_library(gpu):
    first, second = ct.gemm(A, B.T, "alpha * acc + c[m,n], acc > 0", alpha=0.1, c=C)
    np.testing.assert_allclose(first, 0.1 * (A @ B.T) + C, atol=1e-14, rtol=0)
    assert (type(first), second.dtype) == (np.ndarray, bool)
    out = np.empty_like(C)
    assert ct.gemm(A, B, out=out) is out
    assert [x.data_ptr() for x in gpu.values[-1]] == [x.ctypes.data for x in (A, B, out)]


def test_a_negative_stride_is_refused(gpu):
    with pytest.raises(ct.InvalidInputError, match="b has a negative stride"):
        ct.gemm(A, B[::-1])


def test_an_array_on_the_host_is_refused():
    with pytest.raises(ct.InvalidInputError, match="a is a ndarray that is not on a CUDA GPU"):
        ct.gemm(A, B)


def test_streams_of_other_libraries_become_handles():
    streams = (SimpleNamespace(__cuda_stream__=lambda: (0, 7)), SimpleNamespace(ptr=7), 7)
    assert [foreign.stream_handle(each) for each in streams] == [7, 7, 7]
