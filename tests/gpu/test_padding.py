"""Inductor's own padding of M and N."""

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from tests.gpu.helpers import assert_exact, exact, ints


def test_projections_that_inductor_pads_are_timed_as_one_launch(logged):
    def projections(x, *weights):
        return [F.linear(x, weight).relu() for weight in weights]

    x, weights = ints(4, 256), [ints(n, 256) for n in (512, 128, 128)]
    with torch._inductor.config.patch(force_shape_pad=True):
        found = torch.compile(projections, backend="cutlass")(x, *weights)
    for result, weight in zip(found, weights, strict=True):
        assert_exact(result, exact(x, weight.T).relu())
    assert "4x(512+128+128)x256" in logged.text
    assert {entry.gemm[:2] for entry in ct.report() if entry.kernel and entry.fused} <= {"4x"}


@pytest.mark.parametrize("is_forced", [True, False])
def test_a_head_with_an_odd_n_is_right_whoever_wins(setting, logged, is_forced):
    setting("FORCE", int(is_forced))
    x, weight, bias = ints(2, 63, 256), ints(1001, 256), ints(1001)
    with torch._inductor.config.patch(force_shape_pad=True):
        found = torch.compile(lambda *given: F.linear(*given), backend="cutlass")(x, weight, bias)
    assert_exact(found, exact(x, weight.T) + bias)
    assert "126x1001x256" in logged.text
    assert found.is_contiguous() or not is_forced
