"""The order in which to try the configs of the kernel for quantised weights.

A time here is rough. It only has to put the best config among the first few.
"""

from collections import Counter
from collections.abc import Sequence

from cutlass_templates.space.quantized import Kernel, quantization_of
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.launch import ceil_div
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.quantized_config import QuantizedConfig
from cutlass_templates.spec.siblings import Siblings

_CYCLES_PER_US = 1700
#: A step is one WGMMA, of 64 x 16 weights. Its latency is shared among an SM's warpgroups.
_STEP_VALUES, _DECODE_CYCLES, _LATENCY_CYCLES = 1024, 20, 24
#: What a warpgroup spends on the barriers of a stage.
_STAGE_CYCLES = 30
_WAVE_CYCLES, _SPLIT_CYCLES = 2000, 450
#: What is saved where an SM has room for the next kernel to start beside this one.
_OVERLAP_CYCLES = 300
#: The sums that an SM's epilogue finishes in a cycle.
_EPILOGUE_RATE = 10
_DRAM_SHARE, _L2_BYTES_PER_US = 0.9, 5e6
#: Up to this many rows, all CTAs read the same few lines of A, which costs L2 next to nothing.
_FEW_ROWS = 32
#: For each ring of only two stages.
_SHALLOW_FACTOR = 1.12
#: Each further config with the same tile and split counts as this much slower, for variety.
_REPEAT_FACTOR = 1.04


def _usable_sms(cluster: int, device: Device) -> int:
    """A cluster lies within a GPC, so those of more than two CTAs leave some SMs unused."""
    return int(device.sm_count * (1 if cluster <= 2 else 0.91 if cluster % 4 == 0 else 0.87))


def time_us(kernel: Kernel, problem: GemmProblem, siblings: Siblings, device: Device) -> float:
    config, sizes = kernel.config, problem.sizes()
    m, n, k = (max(1, sizes[name]) for name in "mnk")
    products, value_bytes = len(problem.graph.products), quantization_of(problem).bits / 8
    rows, lines = min(m, config.tile_m) * (m > _FEW_ROWS), products * config.tile_n
    across = sum(ceil_div(each, config.tile_n) for each in siblings.sizes or [n])
    ctas = ceil_div(m, config.tile_m) * across * config.split_k
    load = ceil_div(ctas, _usable_sms(config.split_k, device))
    together, waves = min(load, config.ctas_per_sm), ceil_div(load, config.ctas_per_sm)
    slices, parts = config.sliced_k, config.sliced_k * config.split_k
    depth = ceil_div(ceil_div(k, config.tile_k), parts) * slices * config.tile_k

    decoding = _DECODE_CYCLES + _STAGE_CYCLES / (kernel.line_blocks * config.tile_k / 16)
    latency = _LATENCY_CYCLES / (together * config.warpgroups * kernel.line_blocks**0.5)
    step_cycles = (decoding**3 + (config.tile_m / 2) ** 3) ** (1 / 3) + latency
    loop_us = load * lines * depth / _STEP_VALUES * step_cycles / _CYCLES_PER_US
    loop_us *= _SHALLOW_FACTOR ** ((kernel.weight_stages, kernel.token_stages).count(2 * slices))
    dram_us = products * n * k * value_bytes / (1000 * _DRAM_SHARE * device.dram_gb_per_s)
    l2_us = ctas * depth * (lines * value_bytes + 2 * rows) / _L2_BYTES_PER_US

    end_cycles = _WAVE_CYCLES + _SPLIT_CYCLES * (config.split_k - 1) ** 0.5
    end_cycles += slices * config.tile_m * lines / _EPILOGUE_RATE * (1 + (config.split_k > 1))
    end_cycles -= _OVERLAP_CYCLES * (load < config.ctas_per_sm)
    # Where CTAs share an SM, one's ends hide behind another's main loop in all waves but one.
    ends_us = (1 + (waves - 1) / together) * end_cycles / _CYCLES_PER_US
    return float((loop_us**4 + dram_us**4 + l2_us**4) ** 0.25 + ends_us)


def rank(
    kernels: Sequence[Kernel], problem: GemmProblem, siblings: Siblings, device: Device
) -> list[QuantizedConfig]:
    times = {each.config: time_us(each, problem, siblings, device) for each in kernels}
    seen: Counter[tuple[int, ...]] = Counter()
    for config in sorted(times, key=times.__getitem__):
        tiling = config.tile_m, config.tile_n, config.split_k, config.sliced_k
        times[config] *= _REPEAT_FACTOR ** seen[tiling]
        seen[tiling] += 1
    return sorted(times, key=times.__getitem__)
