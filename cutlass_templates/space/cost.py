"""The cost model: an estimate of a Hopper kernel's time, good enough to rank configs."""

from cutlass_templates.space.sm90 import TILE_K, Kernel
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.launch import ceil_div
from cutlass_templates.spec.problem import GemmProblem


def estimate_us(problem: GemmProblem, kernel: Kernel, device: Device) -> float:
    c = kernel.config
    s = problem.sizes()
    rows, cols = (s["n"], s["m"]) if c.swap_ab else (s["m"], s["n"])
    p = len(problem.graph.products)
    units = (
        s["batch"] * ceil_div(rows, c.tile_m * c.cluster_m) * ceil_div(cols, c.tile_n * c.cluster_n)
    )
    sms = device.sm_count if kernel.cluster <= 2 else 120
    waves = ceil_div(units, sms // kernel.cluster)
    kb = ceil_div(s["k"], TILE_K * c.split_k)
    mma = c.tile_m * c.tile_n * p * TILE_K / 2048
    l2 = kernel.lhs.stage_bytes / kernel.lhs.sharers + kernel.rhs.stage_bytes / kernel.rhs.sharers
    main = kb * (max(mma, l2 / 45, 100) + kernel.stage_bytes / 400 + l2 / 600)
    epi = 400 + kernel.accumulators * (4 + len(problem.graph.nodes)) * (
        1 if c.schedule == "pingpong" else 1.5
    )
    if c.split_k > 1:
        epi += 1500 + kernel.accumulators * 20
    t = (
        waves * max(main, (main + epi) / 2) + epi
        if c.schedule == "pingpong"
        else waves * (main + epi)
    )
    dram = 2 * s["batch"] * (s["m"] * s["k"] + p * s["n"] * s["k"]) / (device.dram_gb_per_s * 900)
    return float(((t / 1650) ** 4 + dram**4) ** 0.25)


def waves(problem, kernel, device):
    return 2


def rank(problem, kernels, device, instructions):
    return [k.config for k in sorted(kernels, key=lambda k: estimate_us(problem, k, device))]
