"""`CuteGemmTemplate`: the persistent TMA + WGMMA kernel for Hopper."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import sympy

from cutlass_templates.build.package import TEMPLATES
from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.codegen.families import hopper_reductions
from cutlass_templates.codegen.families.hopper_heads import describe_heads
from cutlass_templates.codegen.families.wgmma import describe_wgmma
from cutlass_templates.codegen.printers.cpp import instruction_count
from cutlass_templates.codegen.template import CUTLASSTemplate
from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.space import cost, sm90
from cutlass_templates.spec.collective import AlignedArg
from cutlass_templates.spec.config import GemmConfig
from cutlass_templates.spec.device import Device
from cutlass_templates.spec.dtypes import DTYPES
from cutlass_templates.spec.epilogue.expression import unparse
from cutlass_templates.spec.features import Feature
from cutlass_templates.spec.formats import ALONG_K, BlockScaled
from cutlass_templates.spec.launch import (
    A_EDGE,
    APPEND,
    BATCH,
    CONDITIONAL,
    EARLY_B,
    RESIDENT_CLUSTERS,
    ArgInfo,
    EdgeMapArg,
    K,
    KernelArg,
    Launch,
    M,
    N,
    ReducingLaunch,
    SizeArg,
    SlidingMapArg,
    TensorArg,
    TensorMapArg,
    WorkspaceArg,
)
from cutlass_templates.spec.problem import Argument, GemmProblem
from cutlass_templates.spec.siblings import Siblings

DEFAULT_SWIZZLE = 8
MAX_SWIZZLE = 2**16
TILE_ORDERS = [{"swizzle": x, "band_cols": cols} for cols in (False, True) for x in (4, 8, 16)]
#: Below this K, writing the result takes much of the time, and the order of tiles may change that.
_DEEP_K = 1024
#: From this M and N on, with more than a wave of tiles, multicast pays.
_LONG_SIDE = 1024
#: Past this many instructions a thread, the chunks stay a loop, to bound the time in nvcc.
_MAX_UNROLLED_INSTRUCTIONS = 3500
_STRIDED_ACCESS_INSTRUCTIONS = 10
#: What the edges of an output that TMA cannot store add to each chunk.
_STRIDED_CHUNK_INSTRUCTIONS = 150


@lru_cache(maxsize=256)
def _model(any_size: GemmProblem, device: Device) -> tuple[cost.Model, int]:
    """The cost model of the legal kernels, and the instructions of the epilogue."""
    return cost.Model(sm90.candidates(any_size, device), device), instruction_count(any_size)


@lru_cache(maxsize=256)
def _ranked(problem: GemmProblem, siblings: Siblings, device: Device) -> list[GemmConfig]:
    model, instructions = _model(problem.with_free_sizes(), device)
    ranked = model.rank(cost.Work.of(problem, instructions, siblings))
    if problem.is_appendable and problem.sizes()["m"] <= sm90.WGMMA_ROWS:
        # The others could not fill a KV cache, which saves more than any of them gains.
        appending = {each.config for each in model.kernels if each.can_append}
        return [each for each in ranked if each in appending] or ranked
    return ranked


def unrolls_chunks(problem: GemmProblem, kernel: sm90.Kernel) -> bool:
    values = kernel.accumulators // len(problem.graph.products)
    count = values * (1 + instruction_count(problem))
    strided = sum(x.run > 0 and x.field not in kernel.scratch for x in problem.inputs)
    count += values * strided * _STRIDED_ACCESS_INSTRUCTIONS
    if not kernel.tma_outputs:
        count += values * len(problem.matrices) * _STRIDED_ACCESS_INSTRUCTIONS
        if not kernel.config.swap_ab:
            stored = len(problem.outputs) - len(problem.reduced_outputs)
            chunks = 2 * values // kernel.chunk_cols
            count += chunks * stored * _STRIDED_CHUNK_INSTRUCTIONS
    return count <= _MAX_UNROLLED_INSTRUCTIONS or problem.graph.has_heads


class CuteGemmTemplate(CUTLASSTemplate):
    """GEMMs of any size with any epilogue: 16-bit in any layout, 8-bit and TF32 in rc.

    Its configs are `GemmConfig`s. Its run-time knobs set the order of the tiles: they are walked
    in bands `swizzle` tiles wide, of rows or, with `band_cols`, of columns.
    """

    template_file = TEMPLATES / "cute" / "gemm.cu.jinja"
    _is_batchable = True
    _features = frozenset(Feature) - {Feature.SPARSE, Feature.NORM, Feature.QUANTIZED}

    def __init__(
        self,
        problem: GemmProblem,
        gpu: str | Device | None = None,
        *,
        input_reorder: Sequence[int] | None = None,
    ) -> None:
        super().__init__(problem, gpu, input_reorder=input_reorder)
        sm90.check_problem(problem, self.device)

    @classmethod
    def supports_epilogue_fusion(cls) -> bool:
        return True

    def configs(self) -> list[GemmConfig]:
        return list(_ranked(self.problem, self._siblings, self.device))

    def get_runtime_arg_info(self) -> list[ArgInfo]:
        return [ArgInfo("swizzle", "int"), ArgInfo("band_cols", "bool")]

    def get_runtime_arg_values(self, **given: Any) -> list[Any]:
        swizzle = given.get("swizzle", DEFAULT_SWIZZLE)
        if type(swizzle) is not int or not 1 <= swizzle <= MAX_SWIZZLE:
            raise InvalidInputError(f"swizzle must be from 1 to {MAX_SWIZZLE}, not {swizzle!r}")
        # Each band reads all of the other operand again, so that one should be the smaller.
        sizes = self.problem.sizes()
        b_is_larger = sizes["n"] * len(self.problem.graph.products) > sizes["m"]
        return [swizzle, bool(given.get("band_cols", b_is_larger))]

    def generate(self, config: Any = None, **runtime_args: Any) -> CUTLASSTemplateCaller:
        config = self.configs()[0] if config is None else config
        if self.problem.format.has_row_groups:
            # Uneven groups put the CTAs out of step, so those that share weights must be adjacent.
            runtime_args = {"swizzle": 1, "band_cols": True} | runtime_args
        elif isinstance(config, GemmConfig) and config.cluster_m != config.cluster_n:
            # Neighbouring clusters should share the operand that multicast does not.
            order = {"swizzle": 2 * DEFAULT_SWIZZLE, "band_cols": config.cluster_m > 1}
            runtime_args = order | runtime_args
        return super().generate(config, **runtime_args)

    def _has_waves(self, config: GemmConfig, work: cost.Work) -> bool:
        (tiles,) = cost.Model([self._kernel(config)], self.device).cta_tiles(work)
        return bool(tiles > self.device.sm_count)

    def _seldom_beats(self, config: Any, others: Sequence[Any]) -> bool:
        """In a large GEMM, a tile with no cluster seldom beats the same tile with one."""
        work = cost.Work.of(self.problem, 0, self._siblings)
        return (
            work.batch == 1
            and min(sum(work.m), sum(work.n)) >= _LONG_SIDE
            and any(replace(x, cluster_m=1, cluster_n=1) == config for x in others)
            and self._has_waves(config, work)
        )

    def runtime_variants(self, config: GemmConfig) -> list[dict[str, Any]]:
        work = cost.Work.of(self.problem, 0, self._siblings)
        if config.swap_ab or not self._has_waves(config, work):
            return []  # one wave, or one column of tiles, has no order to choose
        is_deep = sum(work.depths) >= _DEEP_K
        if is_deep and work.a_bytes + work.b_bytes <= self.device.l2_bytes:
            return []  # any order reads them from memory about once
        return [*map(dict, TILE_ORDERS)]

    def launch(self, config: GemmConfig) -> Launch:
        kernel = self._kernel(config)
        added = range(1, len(self.problem._added_k) + 1)
        maps = self._operand_maps(kernel)
        args: list[KernelArg] = [*maps]
        args += (
            replace(x, name=f"{x.name}_{i}", source=f"{x.source}{i}") for i in added for x in maps
        )
        fused = [self._fused(kernel, each)[1] for each in self._epilogue_arguments]
        args += sorted(fused, key=lambda arg: not isinstance(arg, TensorMapArg))
        args += hopper_reductions.partials_args(self.problem, kernel)
        if kernel.is_scaled:
            lhs, rhs = ("b_blocks", "a_blocks") if config.swap_ab else ("a_blocks", "b_blocks")
            args += [TensorArg("lhs_scales", lhs, config.swap_ab)]
            args += [TensorArg("rhs_scales", rhs, not config.swap_ab)]
        if self.problem.grouped:
            args += [TensorArg("offsets", "offsets")]
        if kernel.gathers:
            args += [AlignedArg("table", "a"), TensorArg("indices", "indices")]
            args += [SizeArg("tokens", "int", sympy.Symbol("tokens"))]
        if self._clips(kernel):
            args += [TensorArg(f"{x.field}_rows", x.field) for x in self.problem.outputs]

        rows, cols = (N, M) if config.swap_ab else (M, N)
        depths = {"depth": K} | {f"depth_{i}": sympy.Symbol(f"k{i}") for i in added}
        sizes = {"rows": rows, "cols": cols, **depths, "batches": BATCH}
        args += [SizeArg(name, "int", value) for name, value in sizes.items()]
        args += [EARLY_B] * (not added) + [CONDITIONAL] * bool(self._condition)
        args += [APPEND] * self._appends(kernel)
        if kernel.workspace_bytes:
            args.append(WorkspaceArg("workspace", "uint64_t", kernel.workspace_bytes, kernel.team))
        down = sympy.ceiling(rows / (config.tile_m * config.cluster_m), evaluate=False)
        across = sympy.ceiling(cols / (config.tile_n * config.cluster_n), evaluate=False)
        teams = BATCH * down * across
        if self.problem.format.has_row_groups:  # at most, each offset adds one tile along M
            teams = (across + BATCH) * down if config.swap_ab else (down + BATCH) * across
        if config.split_k == 1:
            teams = sympy.Min(teams, RESIDENT_CLUSTERS, evaluate=False)
        launch = Launch(
            args=tuple(args),
            grid=(teams * kernel.team,),
            threads=kernel.threads,
            smem_bytes=kernel.smem_bytes,
            cluster=kernel.cluster,
            dependent=True,
        )
        finish = hopper_reductions.finish_launch(self.problem, kernel)
        return ReducingLaunch(**vars(launch), finish=finish) if finish else launch

    def context(self, config: GemmConfig) -> Mapping[str, Any]:
        problem, kernel = self.problem, self._kernel(config)
        products = len(problem.graph.products)
        b_block = problem.format.columns if isinstance(problem.format, BlockScaled) else 1
        rhs_block = 1 if config.swap_ab else b_block
        fused = {
            role: [
                {
                    "field": each.field,
                    "index": problem.outputs.index(each) if role == "output" else None,
                    "type": self._fused(kernel, each)[0],
                    "members": f"params.{each.field}_rows" if self._clips(kernel) else "",
                }
                for each in self._epilogue_arguments
                if each.role == role
            ]
            for role in ("input", "output")
        }
        return {
            **hopper_reductions.describe_reductions(problem, kernel),
            "heads": describe_heads(problem.graph),
            "cached_type": self._appends(kernel) and problem.matrices[-1][1].cutlass_type,
            "condition": self._condition,
            "has_run_inputs": Feature.RUN_INPUTS in problem.features,
            "added_scale": problem._added_scale,
            "summary": [
                f"GEMM:     {problem.dtype}, layout {problem.layout}, {self.device.arch}"
                + f", a sum of {1 + len(problem._added_k)} products" * bool(problem._added_k),
                f"Epilogue: {unparse(problem.graph)}",
                f"Config:   {config}",
            ],
            "sides": [
                {"alias": alias, **vars(side)}
                for alias, side in (("Lhs", kernel.lhs), ("Rhs", kernel.rhs))
            ],
            "constants": {
                "kTileM": config.tile_m,
                "kTileN": config.tile_n,
                "kTileK": kernel.lhs.depth,
                "kStages": kernel.stages,
                "kProducts": products,
                "kPairs": 1 + len(problem._added_k),
                "kRescales": problem._added_scale != 1,
                "kMembers": self._siblings.count,
                "kSwapped": config.swap_ab,
                "kJoinRows": (self._siblings.axis == "m") != config.swap_ab,
                "kGrouped": problem.format.has_row_groups,
                "kGroupsK": ALONG_K in problem._grouping,
                "kFills": "filled" in problem._grouping,
                "kGathers": kernel.gathers,
                "kInterleaved": "interleaved" in problem._grouping,
                "kPromotes": kernel.promotes,
                "kScaled": kernel.is_scaled,
                "kLhsBlock": b_block if config.swap_ab else 1,
                "kRhsBlock": rhs_block,
                "kSameColumnScales": rhs_block % config.tile_n == 0,
                "kStoresSums": sm90.stores_sums(problem),
                "kPingPong": config.schedule == "pingpong",
                "kConsumers": kernel.consumers,
                "kRowBlocks": kernel.row_blocks,
                "kConsumerRegisters": kernel.registers[0],
                "kProducerRegisters": kernel.registers[1],
                "kClusterM": config.cluster_m,
                "kClusterN": config.cluster_n,
                "kSharers": config.cluster_m * config.cluster_n,
                "kSplitK": config.split_k,
                "kClusterSize": kernel.cluster,
                "kWorkspaceBytes": kernel.workspace_bytes,
                "kChunkCols": kernel.chunk_cols,
                "kUnrollChunks": unrolls_chunks(problem, kernel),
                "kTmaStores": kernel.tma_outputs and bool(fused["output"]),
                "kInputSlots": sm90.INPUT_SLOTS,
                "kOutputSlots": kernel.output_slots,
                "kScratchBytes": kernel.scratch_bytes,
                "kSmemBytes": kernel.smem_bytes,
            },
            "mma": describe_wgmma(problem, kernel),
            "inputs": fused["input"],
            "outputs": fused["output"],
            "threads": kernel.threads,
            "ctas_per_sm": kernel.ctas_per_sm,
        }

    def _operand_maps(self, kernel: sm90.Kernel) -> list[TensorMapArg]:
        maps, edge = list[TensorMapArg](), list[TensorMapArg]()
        kind = SlidingMapArg if ALONG_K in self.problem._grouping else TensorMapArg
        for name, side in (("lhs", kernel.lhs), ("rhs", kernel.rhs))[kernel.gathers :]:
            for part, field in enumerate(side.tensors):
                # K is the columns of A, and the rows of B.
                transposed = (field == "a") == bool(side.panel)
                maps.append(kind(f"{name}{part}", field, transposed, side.box))
                if field == "a" and self._has_edge_map:
                    edge = [EdgeMapArg(A_EDGE, field, transposed, side.box)]
        return maps + edge

    def _sum_order(self, config: GemmConfig) -> object:
        """A `sum` in the epilogue has an order too. With the usual spans and no swap, it is 1."""
        axes = [each.axis for each in self.problem.graph.reductions if each.name == "sum"]
        spans = tuple(self._kernel(config).span(axis) for axis in axes)
        usual = tuple(sm90.ROW_SPAN if axis == "n" else sm90.CHUNK_ROWS for axis in axes)
        if axes and (config.swap_ab or spans != usual):
            return config.split_k, config.swap_ab, spans
        return config.split_k

    def _kernel(self, config: GemmConfig) -> sm90.Kernel:
        if not isinstance(config, GemmConfig):
            raise InvalidInputError(f"the config must be a GemmConfig, not {config!r}")
        return sm90.derive(self.problem, config, self.device)

    @property
    def _epilogue_arguments(self) -> list[Argument]:
        """Its inputs, and its m x n outputs."""
        inputs = [each for each in self.problem.inputs if each.role == "input"]
        return inputs + [each for each in self.problem.outputs if not each.reduced_axis]

    @property
    def _condition(self) -> str | None:
        """The input that says whether to run again, where a first run's reductions decide that."""
        scalars = (x for x in self.problem.inputs if x.dtype and not any(x.dims))
        flags = (x.field for x in scalars if x.dtype == DTYPES["bool"])
        return next(flags, None) if self.problem.reduced_outputs else None

    @property
    def _has_edge_map(self) -> bool:
        """A group ends where its next begins, and an A that is M-major has M along its lines."""
        return self.problem.layout[0] == "r" and not self.problem.grouped

    def _appends(self, kernel: sm90.Kernel) -> bool:
        return self.problem.is_appendable and kernel.can_append

    def _clips(self, kernel: sm90.Kernel) -> bool:
        """Whether plain stores must stand in for TMA at the end of a group."""
        return self.problem.format.has_row_groups and kernel.tma_outputs

    def _fused(self, kernel: sm90.Kernel, argument: Argument) -> tuple[str, KernelArg]:
        """The C++ class that moves an epilogue's input or output, and its field of `Params`."""
        field = argument.field
        if argument.dtype is None:
            return "ct::Number<Gemm>", ArgInfo(field, "float")
        offset = kernel.scratch.get(field)
        uses_tma, knobs = False, ""
        if argument.role == "output":
            uses_tma = kernel.tma_outputs
            if uses_tma:
                name = "GroupOutput" if self._clips(kernel) else "TmaOutput"
            else:
                name = "DirectOutput" if offset is None else "StridedOutput"
        elif argument.run:
            name, knobs = "StridedRuns", f", /*Run*/ {argument.run}"
            if offset is not None:
                name = "StagedRuns"
                knobs += f", /*Runs*/ {sm90.runs_in_tile(kernel.config, argument.run)}"
        elif all(argument.dims):
            uses_tma = kernel.tma_inputs
            name = "StagedMatrix" if uses_tma else "StridedMatrix"
        elif any(argument.dims):
            name = "RowVector" if offset is None else "ColumnVector"
        else:
            name = "Scalar"
        place = "" if offset is None else f", /*Offset*/ {offset}"
        place += f", /*Head*/ {argument.head}" if argument.head else ""
        cpp = f"ct::{name}<Gemm, {argument.dtype.cutlass_type}{knobs}{place}>"
        if uses_tma:
            return cpp, TensorMapArg(field, field, False, (kernel.chunk_cols, sm90.CHUNK_ROWS))
        return cpp, TensorArg(field, field, transposed=kernel.config.swap_ab)


class SiblingTemplate(CuteGemmTemplate):
    """One launch for all the members of `problem`. Its kernels take one `Params` for each."""

    def __init__(self, problem: GemmProblem, gpu: str | Device, siblings: Siblings) -> None:
        super().__init__(problem, gpu)
        if lacking := [each for each in problem.features if each != Feature.HEADS]:
            raise CantImplementError(f"a horizontal fusion cannot {lacking[0].value}")
        siblings.require_whole_heads(problem)
        self._siblings = siblings


def cute_template(problem: GemmProblem, gpu: Device, siblings: Siblings) -> CuteGemmTemplate:
    if siblings.sizes:
        return SiblingTemplate(problem, gpu, siblings)
    return CuteGemmTemplate(problem, gpu)
