"""Kernels of the collective family that between them cover its code. Each takes long to build."""

from dataclasses import dataclass, field, replace

import sympy

import cutlass_templates as ct
from cutlass_templates.codegen.families.collective import CollectiveGemmTemplate
from cutlass_templates.spec.collective import CollectiveConfig

ALPHA_BETA = "alpha * acc + beta * c[m,n]"
EVERY_INPUT = "y = acc * s + row[m] - col[n] + x[m,n]; relu(y), y > 0, y"
EVERY_INPUT_TYPES = {
    "input_dtypes": {"s": "fp32", "x": "int8"},
    "out_dtype": ("fp32", "bool", "fp16"),
}
GATED = "gate * up + col[n]"


@dataclass(frozen=True)
class Case:
    gpu: str
    config: CollectiveConfig
    options: dict = field(default_factory=dict)

    def template(self):
        batch, m, n, k = sympy.symbols("batch m n k")
        batch = 1 if self.options.get("sparse") else batch
        return CollectiveGemmTemplate(
            ct.GemmProblem(m, n, k, batch=batch, aligned=True, **self.options), self.gpu
        )

    def on_hopper(self, **knobs):
        """The caller of its source, built for sm_90a whichever GPU it was written for."""
        caller = self.template().generate(self.config, **knobs)
        job = replace(caller.request._job, arch="sm_90a")
        return replace(caller, request=replace(caller.request, _job=job))


def multistage(m, n, k, warps, stages, alignment_bytes):
    return CollectiveConfig(
        tile_m=m, tile_n=n, tile_k=k, warps=warps, stages=stages, alignment_bytes=alignment_bytes
    )


def builder(kernel, m, n, cluster_m=1, cluster_n=1):
    return CollectiveConfig(
        kernel=kernel, tile_m=m, tile_n=n, tile_k=64, cluster_m=cluster_m, cluster_n=cluster_n
    )


def dmma(m, stages):
    return CollectiveConfig(kernel="dmma", tile_m=m, tile_n=64, tile_k=16, stages=stages)


def case(gpu, config, dtype, layout, epilogue=None, **options):
    options |= EVERY_INPUT_TYPES if epilogue == EVERY_INPUT else {}
    return Case(gpu, config, {"dtype": dtype, "layout": layout, "epilogue": epilogue, **options})


CASES = {
    "fp64": case("h100", multistage(64, 64, 16, 4, 3, 8), "fp64", "rr", ALPHA_BETA),
    "fp64_wide": case("h100", multistage(128, 128, 16, 8, 3, 8), "fp64", "cc"),
    "fp64_gated": case("h100", multistage(64, 32, 16, 4, 3, 8), "fp64", "rc", GATED),
    "fp64_sm80": case("a100", multistage(128, 64, 16, 8, 3, 8), "fp64", "cr", EVERY_INPUT),
    "dmma": case("h100", dmma(64, 4), "fp64", "rr", ALPHA_BETA),
    "dmma_plain": case("h100", dmma(64, 4), "fp64", "cc"),
    "dmma_fused": case("h100", dmma(64, 2), "fp64", "cr", EVERY_INPUT),
    "dmma_small": case("h100", dmma(32, 3), "fp64", "rc", "acc * row[m] + x[m,n]"),
    "fp32": case("a100", multistage(128, 128, 8, 8, 4, 4), "fp32", "rc"),
    "fp32_tall": case("a100", multistage(128, 64, 8, 4, 4, 4), "fp32", "rr", EVERY_INPUT),
    "fp32_gated": case("a100", multistage(64, 64, 8, 2, 4, 4), "fp32", "cr", GATED),
    "sm80": case("a100", multistage(128, 256, 32, 8, 3, 16), "bf16", "rc"),
    "sm80_fused": case("a100", multistage(128, 128, 32, 4, 4, 16), "fp16", "rr", EVERY_INPUT),
    "sm80_gated": case("l40s", multistage(128, 64, 32, 4, 4, 16), "bf16", "cr", GATED),
    "sm80_8_bytes": case("a100", multistage(64, 128, 32, 4, 4, 8), "bf16", "cc"),
    "sm80_4_bytes": case("a100", multistage(64, 64, 64, 4, 4, 4), "fp16", "rr"),
    "sm80_2_bytes": case("h100", multistage(128, 128, 32, 4, 2, 2), "bf16", "rr"),
    "sm80_2_bytes_gated": case("a100", multistage(64, 64, 32, 4, 2, 2), "fp16", "cc", GATED),
    "pingpong": case("h100", builder("pingpong", 64, 128), "bf16", "cr", EVERY_INPUT),
    "cooperative": case("h100", builder("cooperative", 128, 256, 2), "fp16", "rc", "acc + col[n]"),
    "sparse": case("h100", builder("cooperative", 128, 256, 2), "fp16", "rc", sparse=True),
    "sparse_columns": case(
        "h100", builder("cooperative", 256, 128, 1, 2), "bf16", "rc", sparse=True, out_layout="c"
    ),
    "sparse_fused": case(
        "h100", builder("pingpong", 64, 32), "bf16", "cc", EVERY_INPUT, sparse=True
    ),
}
#: No GPU at hand runs these.
BLACKWELL_CASES = {
    "sm100": case("b200", builder("tcgen05", 256, 128, 2), "bf16", "rc", "relu(acc + col[n])"),
    "sm120": case(
        "rtx5090", multistage(128, 128, 32, 4, 4, 16), "bf16", "rc", "relu(acc + col[n])"
    ),
}
