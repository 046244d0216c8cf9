"""`CollectiveGemmTemplate`: CUTLASS's own main loops, each in a library with one C interface."""

from collections.abc import Mapping, Sequence
from typing import Any

from cutlass_templates.build.library import LibraryJob
from cutlass_templates.build.package import TEMPLATES
from cutlass_templates.codegen.families.family import Quotas
from cutlass_templates.codegen.families.scalar_epilogue import describe_fusion
from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.space import collective as space
from cutlass_templates.spec.collective import AlignedArg, CollectiveConfig
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.dtypes import DTYPES
from cutlass_templates.spec.epilogue.expression import unparse
from cutlass_templates.spec.features import Feature
from cutlass_templates.spec.launch import (
    BATCH,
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

SWIZZLES = (1, 2, 4, 8)
_CANDIDATES_AT_MAX_EFFORT = 4
_MAX_THIN_SIDE, _MIN_COPIED_VALUES = 128, 2**20
_LAYOUTS = {"r": "cutlass::layout::RowMajor", "c": "cutlass::layout::ColumnMajor"}


def _schedules(config: CollectiveConfig) -> tuple[str, str]:
    """Of a builder's main loop and of its epilogue."""
    if config.kernel == "tcgen05":
        sms = config.cluster_m
        return f"KernelTmaWarpSpecialized{sms}SmSm100", f"TmaWarpSpecialized{sms}Sm"
    if config.kernel == "pingpong":
        return "KernelTmaWarpSpecializedPingpong", "TmaWarpSpecialized"
    return "KernelTmaWarpSpecializedCooperative", "TmaWarpSpecializedCooperative"


def _gemm_shape(*sizes: int) -> str:
    return f"cutlass::gemm::GemmShape<{', '.join(map(str, sizes))}>"


def _cute_shape(*sizes: int) -> str:
    return f"cute::Shape<{', '.join(f'cute::_{size}' for size in sizes)}>"


class CollectiveGemmTemplate(CUTLASSTemplate):
    """fp64, exact fp32, bf16 and fp16 from Ampere to Blackwell, and 2:4 sparse on Hopper.

    Its configs are `CollectiveConfig`s. Its run-time knob `swizzle` (1, 2, 4 or 8) is the width of
    the bands in which tiles are walked.
    """

    template_file = TEMPLATES / "collective" / "gemm.cu.jinja"
    include_dirs = (TEMPLATES / "collective" / "include",)

    _job_type = LibraryJob
    _features = frozenset({Feature.SPARSE})

    def __init__(
        self,
        problem: GemmProblem,
        gpu: str | Device | None = None,
        *,
        input_reorder: Sequence[int] | None = None,
    ) -> None:
        super().__init__(problem, gpu, input_reorder=input_reorder)
        space.check_problem(problem, self.device)

    @classmethod
    def supports_epilogue_fusion(cls) -> bool:
        return True

    def configs(self) -> list[CollectiveConfig]:
        return space.candidates(self.problem, self.device)

    def get_runtime_arg_info(self) -> list[ArgInfo]:
        return [ArgInfo("swizzle", "int")]

    def get_runtime_arg_values(self, **given: Any) -> list[Any]:
        swizzle = given.get("swizzle", SWIZZLES[-1])
        if type(swizzle) is not int or swizzle not in SWIZZLES:
            raise InvalidInputError(f"swizzle must be one of {SWIZZLES}, not {swizzle!r}")
        return [swizzle]

    def runtime_variants(self, config: CollectiveConfig) -> list[dict[str, Any]]:
        return [{"swizzle": swizzle} for swizzle in SWIZZLES]

    def launch(self, config: CollectiveConfig) -> Launch:
        """Only the arguments: the library works out its own geometry."""
        if not isinstance(config, CollectiveConfig):
            raise InvalidInputError(f"the config must be a CollectiveConfig, not {config!r}")
        space.check_config(self.problem, config, self.device)
        every = (*self.problem.inputs, *self.problem.outputs)
        sizes = [SizeArg(size.name, "int64_t", size) for size in (BATCH, M, N, K)]
        return Launch(args=(*(self._arg(x, config) for x in every), *sizes), grid=(), threads=0)

    def context(self, config: CollectiveConfig) -> Mapping[str, Any]:
        problem = self.problem
        kind = "2:4 sparse " * problem.sparse + problem.dtype
        parts = {"multistage": self._multistage, "dmma": self._dmma}
        own = parts.get(config.kernel, self._builder)(config)
        own["types"] = {
            "Element": DTYPES[problem.dtype].cutlass_type,
            "LayoutA": _LAYOUTS[problem.layout[0]],
            "LayoutB": _LAYOUTS[problem.layout[1]],
            **own["types"],
        }
        return {
            "summary": [
                f"GEMM:     {kind}, layout {problem.layout}, {self.device.arch}",
                f"Epilogue: {unparse(problem.graph)}",
                f"Config:   {config}",
            ],
            "ctas_per_sm": space.ctas_per_sm(problem, config, self.device),
            **own,
            **describe_fusion(problem),
        }

    @property
    def _number_type(self) -> str:
        return "double" if self.problem.graph.is_wide else "float"

    def _sum_order(self, config: CollectiveConfig) -> object:
        """No kernel splits K, but the matrix instructions of the kinds differ."""
        return 1 if config.is_multistage or self.problem.sparse else config.kernel

    def _arg(self, argument: Argument, config: CollectiveConfig) -> KernelArg:
        field = argument.field
        if argument.dtype is None:
            return ArgInfo(field, self._number_type)
        if argument.role == "operand":
            transposed = self.problem.layout[field != "a"] == "c"
            is_whole = config.is_multistage and transposed == (field != "a")
            return AlignedArg(field, field, transposed, config.alignment_bytes, is_whole)
        if field == "out0" and not config.is_multistage and not config.is_dmma:
            transposed = self.problem.out_layout == "c"
            return AlignedArg(field, field, transposed, TMA_ALIGNMENT_BYTES, has_whole_rows=True)
        return TensorArg(field, field)

    def _multistage(self, config: CollectiveConfig) -> dict[str, Any]:
        problem = self.problem
        unit = "Simt" if problem.dtype == "fp32" else "TensorOp"
        return {
            "kernel": "Multistage",
            "macros": [],
            "types": {
                "OperatorClass": f"cutlass::arch::OpClass{unit}",
                "Tile": _gemm_shape(config.tile_m, config.tile_n, config.tile_k),
                "WarpTile": _gemm_shape(*space.warp_tile(config), config.tile_k),
                "Instruction": _gemm_shape(*space.instruction(problem, config, self.device)),
            },
            "constants": {
                "kStages": config.stages,
                "kAlignment": config.alignment_bytes // DTYPES[problem.dtype].size_bytes,
                "kDependent": self.device.capability >= 90,
            },
        }

    def _dmma(self, config: CollectiveConfig) -> dict[str, Any]:
        constants = {"kTileM": config.tile_m, "kStages": config.stages}
        return {"kernel": "Dmma", "macros": [], "types": {}, "constants": constants}

    def _builder(self, config: CollectiveConfig) -> dict[str, Any]:
        mainloop, epilogue = _schedules(config)
        is_hopper = self.device.capability == 90
        return {
            "kernel": "Builder",
            "macros": ["CUTLASS_ENABLE_GDC_FOR_SM90"] * is_hopper,
            "types": {
                "Arch": f"cutlass::arch::Sm{self.device.capability}",
                "OperatorClass": f"cutlass::arch::OpClass{'Sparse' * self.problem.sparse}TensorOp",
                "LayoutD": _LAYOUTS[self.problem.out_layout],
                "Tile": _cute_shape(config.tile_m, config.tile_n, config.tile_k),
                "Cluster": _cute_shape(config.cluster_m, config.cluster_n, 1),
                "Schedule": f"cutlass::gemm::{mainloop}",
                "EpilogueSchedule": f"cutlass::epilogue::{epilogue}",
            },
            "constants": {"kDependent": is_hopper},
        }


def collective_template(
    problem: GemmProblem, gpu: Device, siblings: Siblings
) -> CollectiveGemmTemplate:
    if siblings.sizes:
        raise CantImplementError("the collective kernels cannot run several GEMMs in one launch")
    return CollectiveGemmTemplate(problem, gpu)


def quotas(template: CollectiveGemmTemplate) -> Quotas:
    """These kernels are slow to build, so most are tried only at effort `max`.

    The Hopper kernel copies an unaligned operand. Where a large one is otherwise read only once,
    that triples the traffic, so kernels that read it in place compete at every effort.
    """
    if template.problem.operand_alignment == TMA_ALIGNMENT_BYTES:
        builders = sum(not each.is_multistage for each in template.configs())
        return {"max": min(builders, _CANDIDATES_AT_MAX_EFFORT)}
    sizes = template.problem.sizes()
    thin, wide = sorted((sizes["m"], sizes["n"]))
    is_read_once = thin <= _MAX_THIN_SIDE and wide * sizes["k"] >= _MIN_COPIED_VALUES
    return {"none": 1, "default": 1} if is_read_once else {"max": _CANDIDATES_AT_MAX_EFFORT}
