"""The configs of the kernel for quantised weights."""

import pytest

import cutlass_templates as ct
from cutlass_templates.codegen.families.quantized import QuantizedTemplate
from cutlass_templates.codegen.families.registry import candidate_families
from cutlass_templates.spec.device import named_device
from cutlass_templates.spec.quantized_config import QuantizedConfig

NARROW = ct.GemmProblem(16, 2048, 8192, "bf16", _quantized="int8-channel")


def parts_of_k(order):
    configs = candidate_families(NARROW, named_device("h100"), order=order).configs()
    return {(each.split_k, each.sliced_k) for each in configs}


def test_a_fixed_order_of_sums_holds_for_slices_as_for_splits():
    assert {(1, 1), (1, 4), (2, 1), (2, 4)} <= parts_of_k("any")
    assert parts_of_k("unsplit") == {(1, 1)}
    assert len(parts_of_k("repeatable")) == 1


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"tile_m": 16, "warpgroups": 3}, "sliced_k must divide the number of warpgroups"),
        ({"tile_m": 128, "warpgroups": 2}, "sliced-K needs under 96 rows"),
    ],
)
def test_slices_that_do_not_fit_are_refused(knobs, message):
    with pytest.raises(ct.CantImplementError, match=message):
        QuantizedTemplate(NARROW, "h100").generate(QuantizedConfig(tile_n=64, sliced_k=2, **knobs))
