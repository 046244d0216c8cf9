"""`GemvTemplate`: the kernel for one row of A, as in decoding with a batch of one."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import sympy

from cutlass_templates.build.package import TEMPLATES
from cutlass_templates.codegen.families.family import Quotas
from cutlass_templates.codegen.families.gemv_heads import describe_heads
from cutlass_templates.codegen.families.scalar_epilogue import describe_fusion
from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.space import gemv as space
from cutlass_templates.spec.collective import AlignedArg
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.epilogue.expression import unparse
from cutlass_templates.spec.features import Feature
from cutlass_templates.spec.gemv_config import GemvConfig
from cutlass_templates.spec.launch import (
    APPEND,
    BATCH,
    EARLY_B,
    ArgInfo,
    K,
    KernelArg,
    Launch,
    M,
    N,
    SizeArg,
    TensorArg,
)
from cutlass_templates.spec.problem import TMA_ALIGNMENT_BYTES, Argument, GemmProblem
from cutlass_templates.spec.siblings import Siblings


class GemvTemplate(CUTLASSTemplate):
    """It is right for any M, but reads all of B for each row, so it competes only for one."""

    template_file = TEMPLATES / "gemv" / "gemv.cu.jinja"
    _is_batchable = True
    include_dirs = (TEMPLATES / "gemv" / "include", TEMPLATES / "collective" / "include")
    _features = frozenset({Feature.NORM, Feature.HEADS})

    def __init__(self, problem: GemmProblem, gpu: str | Device, siblings: Siblings) -> None:
        super().__init__(problem, gpu)
        space.check_problem(problem, self.device)
        siblings.require_whole_heads(problem)
        self._siblings = siblings

    @classmethod
    def supports_epilogue_fusion(cls) -> bool:
        return True

    def configs(self) -> list[GemvConfig]:
        return space.candidates(self.problem, self.device)

    def launch(self, config: GemvConfig) -> Launch:
        if not isinstance(config, GemvConfig):
            raise InvalidInputError(f"the config must be a GemvConfig, not {config!r}")
        if not space.is_legal(self.problem, config):
            raise CantImplementError(
                f"{config} does not fit a CTA's threads and registers, or a head"
            )
        sizes = {"rows": M, "cols": N, "depth": K, "batches": BATCH}
        return Launch(
            args=(
                *map(_arg, (*self.problem.inputs, *self.problem.outputs)),
                *(SizeArg(name, "int", value) for name, value in sizes.items()),
                EARLY_B,
                *[APPEND] * self.problem.is_appendable,
            ),
            grid=(BATCH * M * sympy.ceiling(N / config.columns, evaluate=False),),
            threads=32 * config.warps,
            cluster=space.cluster(self.problem, config),
            dependent=True,
        )

    def context(self, config: GemvConfig) -> Mapping[str, Any]:
        return {
            "summary": [
                f"GEMM:     {self.problem.dtype}, layout rc, {self.device.arch}",
                f"Epilogue: {unparse(self.problem.graph)}",
                f"Config:   {config}",
            ],
            "constants": {
                "kWarps": config.warps,
                "kCols": config.columns,
                "kUnroll": config.unroll,
                "kMembers": self._siblings.count,
            },
            "norm": self.problem.graph.norm and asdict(self.problem.graph.norm),
            "heads": describe_heads(self.problem, self._siblings),
            **describe_fusion(self.problem),
        }

    def _sum_order(self, config: GemvConfig) -> object:
        return config.warps, config.unroll


def quotas(template: GemvTemplate) -> Quotas:
    """It is the likely winner where M is 1 and it can read the rows in place."""
    problem = template.problem
    is_aligned = problem.operand_alignment == TMA_ALIGNMENT_BYTES
    has_whole_rows = 2 * problem.sizes()["k"] % TMA_ALIGNMENT_BYTES == 0
    is_gemv = problem.m == 1 and is_aligned and has_whole_rows
    more = 6 if problem.graph.has_heads else 2  # the Hopper kernel cannot swap A and B for those
    return {"none": 3, "fast": 1, "default": more} if is_gemv else {}


def _arg(argument: Argument) -> KernelArg:
    field = argument.field
    if argument.dtype is None:
        return ArgInfo(field, "float")
    if argument.role == "operand":
        return AlignedArg(field, field, field != "a", has_whole_rows=True)
    return (AlignedArg if argument.role == "gain" else TensorArg)(field, field)
