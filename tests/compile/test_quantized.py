"""Real builds of the kernel for quantised weights, read back as SASS."""

import re

import pytest

import cutlass_templates as ct
from cutlass_templates.build.binaries import get_binary
from cutlass_templates.codegen.families.quantized import QuantizedTemplate
from cutlass_templates.spec.quantized_config import QuantizedConfig
from tests.compile.test_kernels import sass

ROTATED = "acc * cos[m,n%64] + swap(acc, 32, 64) * sum(acc * acc, n // 64)"
#: Each layout and kind of scale, with split-K, sliced-K, a KV cache, a gated pair and setmaxnreg.
CASES = [
    ("uint4b8-tiled-g128-offsets", "bf16", ROTATED, {"tile_m": 16, "split_k": 2, "ctas_per_sm": 2}),
    ("e2m1-g32-e8m0", "fp16", "silu(gate) * up", {"tile_m": 64, "tile_n": 64}),
    (
        "uint4-g256-points",
        "bf16",
        None,
        {"tile_m": 8, "tile_n": 64, "warpgroups": 4, "sliced_k": 4},
    ),
    ("int8-channel-int8points", "bf16", "acc + other[m,n]", {"tile_m": 256}),
]


@pytest.mark.parametrize(("form", "dtype", "epilogue", "knobs"), CASES, ids=[x[0] for x in CASES])
def test_weights_go_from_registers_to_wgmmas_that_stay_in_flight(form, dtype, epilogue, knobs):
    problem = ct.GemmProblem(8, 256, 256, dtype, epilogue=epilogue, _quantized=form)
    config = QuantizedConfig(**{"tile_n": 128} | knobs)
    request = QuantizedTemplate(problem, "h100").generate(config).request
    binary = get_binary(request._job)
    code = sass(binary.path)
    assert re.search(rf"HGMMA.64x{config.tile_m}x16\S* R\d+, R\d+, gdesc", code)
    assert not re.search(r"\s(RED|ATOM)[GS]?\.", code)  # no atomics, so that results repeat
    assert "Performance Loss" not in binary.report and " 0 bytes spill stores" in binary.report
    # setmaxnreg would wait for ever, if the kernel started with fewer registers than it shares out.
    assert ("USETMAXREG" in code) == (config.tile_m == 256)
    assert "USETMAXREG" not in code or "Used 168 registers" in binary.report
