"""The order in which to try the configs of the kernel for quantised weights."""

from collections.abc import Sequence

from cutlass_templates.space.quantized import Kernel, quantization_of
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.launch import ceil_div
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.quantized_config import QuantizedConfig
from cutlass_templates.spec.siblings import Siblings

_CYCLES_PER_US = 1700


def time_us(kernel: Kernel, problem: GemmProblem, siblings: Siblings, device: Device) -> float:
    config, own, sizes = kernel.config, quantization_of(problem), problem.sizes()
    m, n, k = (max(1, sizes[name]) for name in "mnk")
    products = len(problem.graph.products)
    across = sum(ceil_div(each, config.tile_n) for each in siblings.sizes or [n])
    ctas = ceil_div(m, config.tile_m) * across * config.split_k
    load = ceil_div(ctas, device.sm_count if config.split_k <= 2 else device.sm_count * 10 // 11)
    together, waves = min(load, config.ctas_per_sm), ceil_div(load, config.ctas_per_sm)
    depth = ceil_div(ceil_div(k, config.tile_k), config.split_k) * config.tile_k
    steps = load * products * config.tile_n // 64 * depth // 16
    step = max(config.tile_m / 2, 22) + 30 / (together * config.warpgroups)
    ends = waves * (
        1500 + 600 * (config.split_k > 1) + config.tile_m * config.tile_n / 12 / together
    )
    dram_us = products * n * k * own.bits / 8 / device.dram_gb_per_s / 900
    return max(steps * step / _CYCLES_PER_US, dram_us) + ends / _CYCLES_PER_US


def rank(
    kernels: Sequence[Kernel], problem: GemmProblem, siblings: Siblings, device: Device
) -> list[QuantizedConfig]:
    return [x.config for x in sorted(kernels, key=lambda x: time_us(x, problem, siblings, device))]
