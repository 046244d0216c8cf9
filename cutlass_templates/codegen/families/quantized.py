"""`QuantizedTemplate`: the Hopper kernel that decodes a quantised B in its registers."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import sympy

from cutlass_templates.build.package import TEMPLATES
from cutlass_templates.codegen.families.gemv_heads import describe_heads
from cutlass_templates.codegen.families.scalar_epilogue import describe_fusion
from cutlass_templates.codegen.printers.cpp import instruction_count
from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.errors import InvalidInputError, require
from cutlass_templates.space import quantized as space
from cutlass_templates.space import quantized_cost
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.epilogue.expression import unparse
from cutlass_templates.spec.features import Feature
from cutlass_templates.spec.launch import (
    A_EDGE,
    APPEND,
    EARLY_B,
    ArgInfo,
    EdgeMapArg,
    K,
    KernelArg,
    Launch,
    M,
    N,
    SizeArg,
    TensorArg,
    TensorMapArg,
)
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.quantization import NUMBERS, TILE_COLUMNS, TILE_DEPTH, Quantized
from cutlass_templates.spec.quantized_config import QuantizedConfig
from cutlass_templates.spec.siblings import ALONE, Siblings

#: A thread works on several rows of the epilogue at once, up to this many instructions a value.
_MAX_EPILOGUE_ROWS, _MAX_EPILOGUE_INSTRUCTIONS = 4, 64
#: Those rows' inputs take four registers each.
_MAX_EPILOGUE_INPUTS = 8
#: Up to here a kernel is short enough to gain from loading its epilogue's inputs first.
_MAX_DECODE_ROWS = 64


@lru_cache(maxsize=256)
def _kernels(any_size: GemmProblem, device: Device) -> list[space.Kernel]:
    return space.kernels(any_size, device)


class QuantizedTemplate(CUTLASSTemplate):
    template_file = TEMPLATES / "quantized" / "gemm.cu.jinja"
    include_dirs = (TEMPLATES / "quantized" / "include", TEMPLATES / "collective" / "include")
    _features = frozenset({Feature.QUANTIZED, Feature.HEADS})

    def __init__(self, problem: GemmProblem, gpu: str | Device, siblings: Siblings = ALONE) -> None:
        super().__init__(problem, gpu)
        space.check_problem(problem, self.device)
        require(siblings.axis == "n", "GEMMs that share a quantised B cannot be joined")
        siblings.require_whole_heads(problem)
        assert isinstance(problem.format, Quantized)
        self._format, self._siblings = problem.format, siblings

    @classmethod
    def supports_epilogue_fusion(cls) -> bool:
        return True

    def configs(self) -> list[QuantizedConfig]:
        kernels = _kernels(self.problem.with_free_sizes(), self.device)
        return quantized_cost.rank(kernels, self.problem, self._siblings, self.device)

    def launch(self, config: QuantizedConfig) -> Launch:
        kernel, box = self._kernel(config), (space.BOX_DEPTH, config.tile_m)
        args: list[KernelArg] = [TensorMapArg("a", "a", False, box)]
        args += [EdgeMapArg(A_EDGE, "a", False, box), *self._weight_args(kernel)]
        for each in (*self.problem.inputs, *self.problem.outputs):
            if each.role in ("input", "output"):
                field = each.field
                args.append(TensorArg(field, field) if each.dtype else ArgInfo(field, "float"))
        args += [SizeArg(name, "int", x) for name, x in {"rows": M, "cols": N, "depth": K}.items()]
        down = sympy.ceiling(M / config.tile_m, evaluate=False)
        across = sympy.ceiling(N / config.tile_n, evaluate=False)
        return Launch(
            args=(*args, EARLY_B, *[APPEND] * self.problem.is_appendable),
            grid=(down * across * config.split_k,),
            threads=kernel.threads,
            smem_bytes=kernel.smem_bytes,
            cluster=config.split_k,
            dependent=True,
        )

    def context(self, config: QuantizedConfig) -> Mapping[str, Any]:
        problem, kernel, own = self.problem, self._kernel(config), self._format.quantization
        fusion = describe_fusion(problem)
        heads = describe_heads(problem, self._siblings)
        loaded = len(heads["loaded"] if heads else fusion["tensors"])
        most_rows = min(
            _MAX_EPILOGUE_INSTRUCTIONS // max(1, instruction_count(problem)),
            _MAX_EPILOGUE_INPUTS // (loaded + len(fusion["weights"])),
        )
        rows = max(1, min(_MAX_EPILOGUE_ROWS, kernel.own_rows, most_rows))
        can_hold = 4 * rows * loaded + 2 * problem.is_appendable <= kernel.spare_registers
        return {
            "summary": [
                f"GEMM:     {problem.dtype} by {own}, {self.device.arch}",
                f"Epilogue: {unparse(problem.graph)}",
                f"Config:   {config}",
            ],
            "constants": {
                "kTileM": config.tile_m,
                "kTileN": config.tile_n,
                "kTileK": config.tile_k,
                "kProducts": len(problem.graph.products),
                "kMembers": self._siblings.count,
                "kSplitK": config.split_k,
                "kSlicedK": config.sliced_k,
                "kConsumers": config.warpgroups,
                "kLineBlocks": kernel.line_blocks,
                "kGroup": own.group or 0,
                "kGroups": kernel.groups,
                "kScaleLines": kernel.scale_lines,
                "kBatchDepth": kernel.batch_depth,
                "kTokenDepth": kernel.token_depth,
                "kWeightStages": kernel.weight_stages,
                "kTokenStages": kernel.token_stages,
                "kEpilogueRows": rows,
                "kLoadsFirst": can_hold and config.tile_m <= _MAX_DECODE_ROWS,
                "kConsumerRegisters": kernel.registers[0],
                "kProducerRegisters": kernel.registers[1],
                "kSmemBytes": kernel.smem_bytes,
            },
            "types": {
                "Number": NUMBERS[own.number].cpp,
                "Layout": self._layout_type,
                "Scales": self._scales_type,
            },
            "ptx_type": "f16" if problem.dtype == "fp16" else "bf16",
            "threads": kernel.threads,
            "heads": heads,
            **fusion,
        }

    def _sum_order(self, config: QuantizedConfig) -> object:
        parts = config.split_k, config.sliced_k
        return 1 if parts == (1, 1) else (*parts, config.tile_k)

    def _kernel(self, config: QuantizedConfig) -> space.Kernel:
        if not isinstance(config, QuantizedConfig):
            raise InvalidInputError(f"the config must be a QuantizedConfig, not {config!r}")
        return space.derive(self.problem, config, self.device)

    def _weight_args(self, kernel: space.Kernel) -> list[KernelArg]:
        """Those of a gated pair stand side by side, so that the kernel can index them."""
        own, weights, columns = (
            self._format.quantization,
            self._format.weights,
            kernel.config.tile_n,
        )
        box = (TILE_DEPTH // own.packing, columns)
        if own.is_tiled:
            box = (box[0] * TILE_COLUMNS, columns // TILE_COLUMNS)
        args: list[KernelArg] = [
            TensorMapArg(f"codes{i}", name, True, box) for i, name in enumerate(weights)
        ]
        factors = zip(*map(self._format.factors, weights), strict=True)
        for kind, each_weight in zip(("scales", "zeros"), factors, strict=False):
            for i, each in enumerate(each_weight):
                name, box = f"{kind}{i}", (2 * kernel.scale_lines, kernel.groups)
                is_staged = own.is_tiled
                args.append(
                    TensorMapArg(name, each.field, False, box)
                    if is_staged
                    else TensorArg(name, each.field)
                )
        return args

    @property
    def _layout_type(self) -> str:
        own = self._format.quantization
        if own.is_tiled:
            return "ct::Tiled"
        if own.bits == 8:
            return "ct::Bytes<Number::kAdjacent>"
        return f"ct::Nibbles</*HighFirst*/ {'true' if own.order else 'false'}>"

    @property
    def _scales_type(self) -> str:
        own = self._format.quantization
        if own.group is None:
            return "ct::Unscaled<Gemm>"
        zeros = "ct::Zeros::k" + {"": "None", "offsets": "Offsets"}.get(own.zeros, "Points")
        if own.is_tiled:
            return f"ct::PairedScales<Gemm, {zeros}>"
        factors = self._format.factors(self._format.weights[0])
        scale, *zero = (each.dtype.cutlass_type for each in factors if each.dtype)
        return f"ct::StridedScales<{', '.join(['Gemm', scale, zeros, *zero])}>"
