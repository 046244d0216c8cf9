"""`CuteDSLGemmTemplate`: the Hopper kernel in the CuTe DSL, which needs no nvcc."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from cutlass_templates.build.dsl import DSLJob
from cutlass_templates.build.package import TEMPLATES
from cutlass_templates.codegen import sources
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.codegen.families.family import Quotas
from cutlass_templates.codegen.families.hopper import (
    CuteGemmTemplate,
    cute_template,
    unrolls_chunks,
)
from cutlass_templates.codegen.printers.dsl import print_dsl_epilogue
from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.space import sm90
from cutlass_templates.spec.config import GemmConfig
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.dsl_config import CuteDSLGemmConfig, from_cute, to_cute
from cutlass_templates.spec.epilogue.expression import unparse
from cutlass_templates.spec.launch import ArgInfo, Launch, field_offsets, without_later_arguments
from cutlass_templates.spec.problem import Argument, GemmProblem
from cutlass_templates.spec.siblings import Siblings

_FOLDER = TEMPLATES / "dsl"
_PTX_TYPES = {"bf16": "bf16", "fp16": "f16"}
_OUTPUT_TYPES = (*_PTX_TYPES, "fp32", "bool")
_TYPES = {
    "operand": tuple(_PTX_TYPES),
    "input": (*_OUTPUT_TYPES, "e4m3", "e5m2", "int32", "int16", "int8", "uint8"),
    "output": _OUTPUT_TYPES,
}


def _check_types(problem: GemmProblem) -> None:
    for each in (*problem.inputs, *problem.outputs):
        if each.dtype and each.dtype.name not in (known := _TYPES[each.role]):
            raise CantImplementError(
                f"the DSL kernel takes {', '.join(known)} for {each.name}, not {each.dtype.name}"
            )


def _kind(kernel: sm90.Kernel, argument: Argument) -> str:
    """The class of ct_dsl that moves an epilogue's input or output."""
    is_buffered = argument.field in kernel.scratch
    if argument.role == "output":
        if kernel.tma_outputs:
            return "TmaOutput"
        return "StridedOutput" if is_buffered else "DirectOutput"
    if all(argument.dims):
        return "StagedMatrix" if kernel.tma_inputs else "StridedMatrix"
    if any(argument.dims):
        return "ColumnVector" if is_buffered else "RowVector"
    return "Scalar" if argument.dtype else "Number"


class CuteDSLGemmTemplate(CUTLASSTemplate):
    """bf16 and fp16 GEMMs of any layout and size, with any pointwise epilogue.

    It has the design, the arguments and the run-time knobs of `CuteGemmTemplate`, and builds to a
    cubin, so a warm cache serves it without the DSL. Its configs are `CuteDSLGemmConfig`s.
    """

    template_file = _FOLDER / "gemm.py.jinja"
    _job_type = DSLJob

    def __init__(
        self,
        problem: GemmProblem,
        gpu: str | Device | None = None,
        *,
        input_reorder: Sequence[int] | None = None,
    ) -> None:
        super().__init__(problem, gpu, input_reorder=input_reorder)
        _check_types(problem)
        sm90.check_problem(problem, self.device)

    @classmethod
    def supports_epilogue_fusion(cls) -> bool:
        return True

    def configs(self) -> list[CuteDSLGemmConfig]:
        return list(filter(None, map(from_cute, self._twin.configs())))

    def get_runtime_arg_info(self) -> list[ArgInfo]:
        return self._twin.get_runtime_arg_info()

    def get_runtime_arg_values(self, **given: Any) -> list[Any]:
        return self._twin.get_runtime_arg_values(**given)

    def generate(self, config: Any = None, **runtime_args: Any) -> CUTLASSTemplateCaller:
        config = self.configs()[0] if config is None else config
        twin = self._twin.generate(self._twin_config(config), **runtime_args)
        return super().generate(config, **twin.runtime_args)  # its defaults depend on the config

    def runtime_variants(self, config: CuteDSLGemmConfig) -> list[dict[str, Any]]:
        return self._twin.runtime_variants(self._twin_config(config))

    def launch(self, config: CuteDSLGemmConfig) -> Launch:
        return without_later_arguments(self._twin.launch(self._twin_config(config)))

    def context(self, config: CuteDSLGemmConfig) -> Mapping[str, Any]:
        problem = self.problem
        kernel = sm90.derive(problem, self._twin_config(config), self.device)
        args = self._full_launch(config).args
        offsets, params_bytes = field_offsets(args)
        return {
            "summary": [
                f"GEMM:     {problem.dtype}, layout {problem.layout}, {self.device.arch}",
                f"Epilogue: {unparse(problem.graph)}",
                f"Config:   {config}",
            ],
            "offsets": [(arg.name, at) for arg, at in zip(args, offsets, strict=True)],
            "params_bytes": params_bytes,
            "epilogue_function": print_dsl_epilogue(problem),
            "sides": {
                name: {**vars(side), "maps": [f"{name}{i}" for i in range(len(side.tensors))]}
                for name, side in (("lhs", kernel.lhs), ("rhs", kernel.rhs))
            },
            "element": _PTX_TYPES[problem.dtype],
            "constants": {
                "stages": kernel.stages,
                "members": self._siblings.count,
                "join_rows": (self._siblings.axis == "m") != config.swap_ab,
                "pingpong": config.schedule == "pingpong",
                "consumers": kernel.consumers,
                "row_blocks": kernel.row_blocks,
                "registers": kernel.registers,
                "chunk_cols": kernel.chunk_cols,
                "unroll_chunks": unrolls_chunks(problem, kernel),
                "input_slots": sm90.INPUT_SLOTS,
                "output_slots": kernel.output_slots,
                "scratch_bytes": kernel.scratch_bytes,
                "smem_bytes": kernel.smem_bytes,
            },
            "fused": {
                f"{role}s": [
                    {
                        "kind": _kind(kernel, each),
                        "field": each.field,
                        "dtype": each.dtype and each.dtype.name,
                        "offset": kernel.scratch.get(each.field),
                    }
                    for each in (*problem.inputs, *problem.outputs)
                    if each.role == role
                ]
                for role in ("input", "output")
            },
            "threads": kernel.threads,
        }

    @property
    def _twin(self) -> CuteGemmTemplate:
        return cute_template(self.problem, self.device, self._siblings)

    @staticmethod
    def _twin_config(config: CuteDSLGemmConfig) -> GemmConfig:
        if not isinstance(config, CuteDSLGemmConfig):
            raise InvalidInputError(f"the config must be a CuteDSLGemmConfig, not {config!r}")
        return to_cute(config)

    @cached_property
    def _headers(self) -> sources.Files:
        paths = sorted(_FOLDER.rglob("*.py"))
        return tuple((x.relative_to(_FOLDER).as_posix(), x.read_text("utf-8")) for x in paths)

    def _included(self, source: str) -> sources.Files:
        """Every kernel imports the whole of ct_dsl."""
        return self._headers

    def _sum_order(self, config: CuteDSLGemmConfig) -> int:
        return 1


def dsl_template(problem: GemmProblem, gpu: Device, siblings: Siblings) -> CuteDSLGemmTemplate:
    template = CuteDSLGemmTemplate(problem, gpu)
    template._siblings = siblings
    return template


def quotas(template: CuteDSLGemmTemplate) -> Quotas:
    """It shares the C++ kernel's design, so it seldom wins where that one can be built."""
    return {"max": 4}
