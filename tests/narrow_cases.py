"""Hopper kernels for fp8, int8, TF32 and groups that between them cover their code."""

import torch

import cutlass_templates as ct
from cutlass_templates.space import sm90
from tests.kernel_cases import config

SCALED = "acc * a_scale[m] * b_scale[n]"
PROBLEMS = {
    "fp8": {"dtype": "e4m3", "epilogue": f"{SCALED} + bias[n]"},
    "fp8_fast": {"dtype": "e4m3", "fast_accum": True, "out_dtype": "fp32"},
    "fp8_mixed": {"dtype": "e5m2", "b_dtype": "e4m3", "epilogue": "acc * 300", "out_dtype": "e4m3"},
    "fp8_gated": {"dtype": "e4m3", "epilogue": "gate * up", "out_dtype": "e5m2"},
    "blocks": {"dtype": "e4m3", "block_scales": "128x128", "out_dtype": "fp32"},
    "column_blocks": {"dtype": "e4m3", "block_scales": "1x128", "out_dtype": "fp32"},
    "int8": {"dtype": "int8"},
    "dequantised": {"dtype": "int8", "epilogue": SCALED},
    "tf32": {"dtype": "tf32"},
    "grouped": {"grouped": True},
    "grouped_rr": {"grouped": True, "layout": "rr", "epilogue": "acc * w[m] + bias[n] + x[m,n]"},
    "grouped_gated": {"grouped": True, "epilogue": "silu(gate) * up"},
    "grouped_fp8": {"grouped": True, "dtype": "e4m3", "epilogue": SCALED},
}
#: Each problem takes those of these that are legal for it.
CONFIGS = [
    config(128, 96, cluster_m=2),
    config(128, 128, "cooperative", cluster_n=2),
    config(256, 96, "cooperative", cluster_m=2),
    config(128, 64, "cooperative", split_k=2),
    config(64, 16, "cooperative", swap_ab=True),
    config(64, 32, "cooperative", swap_ab=True, split_k=3),
]


def problem(name, batch=1, m=256, n=256, k=256):
    return ct.GemmProblem(m, n, k, batch=batch, **PROBLEMS[name]).with_usual_types()


def callers(name):
    template = ct.CuteGemmTemplate(problem(name).with_free_sizes(), "h100")
    legal = {each.config for each in sm90.candidates(template.problem, template.device)}
    return [template.generate(each) for each in CONFIGS if each in legal]


def lowest(reference):
    """The least that the result may be, for a problem of one matrix or of groups of rows."""
    return torch.cat([each.low[0] for each in reference.ranges()])
