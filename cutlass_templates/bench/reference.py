"""The fp64 reference that a kernel must match before it may be timed."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from cutlass_templates.bench.evaluation import Interval, bound, spread
from cutlass_templates.bench.inputs import make_inputs
from cutlass_templates.bench.reduction_bounds import ReductionBounds
from cutlass_templates.runtime import tensors
from cutlass_templates.runtime.binding import product_shape
from cutlass_templates.runtime.formats import operands_of
from cutlass_templates.runtime.formats.dense import Block
from cutlass_templates.runtime.packed_weight import PackedWeight
from cutlass_templates.spec.epilogue.analysis import gelu_cores
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.signature import result_shape

#: The error that fp32 arithmetic and the hardware's approximations may add up to in an epilogue.
SLACK = 2.0**-14
WIDE_SLACK = 2.0**-42
_BLOCK_VALUES = 2**23  # bounds the memory of the fp64 temporaries


def _stored(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """fp8 saturates. Other types are rounded as they are assigned."""
    if dtype.itemsize > 1 or not dtype.is_floating_point:
        return values
    return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).float()


#: A range of bools is kept as bytes, so that a byte that was never written shows.
#: torch cannot order fp8.
_KEPT_AS = {torch.bool: torch.uint8, torch.float8_e4m3fn: torch.half, torch.float8_e5m2: torch.half}


class Reference:
    """The range that each output value must lie in, for inputs whose sums are exact in fp32.

    With no epilogue the range is one value: the exact product, rounded once. Otherwise the product
    may be out by SLACK, and each operation by its own error. Interval arithmetic carries that to
    the outputs, through any comparison or rounding that fp32 decides the other way, and the result
    is widened by SLACK. An epilogue in fp64 gets WIDE_SLACK, unless `slack` is given.
    `ReductionBounds` carries the ranges through a reduction. The scale of an added product counts
    as an epilogue.
    """

    def __init__(
        self,
        problem: GemmProblem,
        device: torch.device,
        inputs: Sequence[Any] | None = None,
        slack: float | None = None,
    ) -> None:
        self.problem = problem
        slack = slack or (WIDE_SLACK if problem.graph.is_wide else SLACK)
        self._operands = operands_of(problem)
        self._slack = 0.0 if problem.graph.is_identity and not self._operands.sum_error else slack
        self._is_fp32 = slack > WIDE_SLACK
        self.inputs = make_inputs(problem, device, exact=True) if inputs is None else inputs
        sizes = self._operands.sizes(self.inputs)
        self._shape = product_shape(problem, self.inputs)
        shape = (1, *self._shape)[-3:]
        self._dtypes = [tensors.torch_dtype(x.dtype) for x in problem.outputs if x.dtype]
        # Rows that belong to no group must keep their poison.
        self._low = [
            self._as_kept(out).view(shape[0], *each.extents(sizes))
            for each, out in zip(problem.outputs, self._poisoned(device), strict=True)
        ]
        self._reductions = {
            each.output: ReductionBounds(each, shape, device) for each in problem.graph.reductions
        }
        self._high = [low.clone() for low in self._low]
        self._may_be_nan = [low.isnan() for low in self._low]

        views = {}
        for argument, value in zip(problem.inputs, self.inputs, strict=True):
            value = value.to_dense() if isinstance(value, PackedWeight) else value
            if argument.dtype and argument.role != "offsets":
                view_of = self._operands.view if problem.grouped else tensors.view_of
                view = view_of(argument, value, sizes)
                value = value.as_strided(view.shape, view.strides)
            views[argument.field] = value
        depth = sum(sizes[name] for name in ("k", *problem._added_sizes))
        rows = max(1, _BLOCK_VALUES // max(sizes["n"], depth, 1))
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            for block in self._operands.blocks(sizes, self.inputs, rows):
                self._fill(views, block)
            for i, bounds in self._reductions.items():
                self._keep(i, ..., bounds.result())

    def _fill(self, views: dict[str, Any], block: Block) -> None:
        graph, (batches, rows) = self.problem.graph, block
        leaves = {}
        for each in self.problem.inputs:
            if each.role == "input":
                value = views[each.field]
                own_rows = rows if each.dims[0] == "m" else slice(None)
                leaves[each.name] = value[batches, own_rows] if each.dtype else value
        a = self._operands.values("a", views, block).double()
        products = {}
        for name, weight in zip(graph.products, self.problem.inputs[1:], strict=False):
            b = self._operands.values(weight.field, views, block)
            columns = max(1, _BLOCK_VALUES // max(1, b.shape[0] * b.shape[1]))
            sums = torch.cat([a @ part.double() for part in b.split(columns, -1)], -1)
            products[name] = self._operands.scaled(sums, views, block)

        cheap_cores = gelu_cores(graph) if self.problem.allows_cheap_forms else ()
        leaves = spread(graph, leaves | products, rows.start)
        ranges = bound(
            graph, leaves, self._slack, cheap_cores, self._is_fp32, self._operands.sum_error
        )
        place = (slice(None) if self.problem.format.has_row_groups else batches, rows)
        for i, found in enumerate(ranges):
            if i in self._reductions:
                self._reductions[i].add(found, batches, rows)
            else:
                self._keep(i, place, found)

    def _keep(self, i: int, place: Any, found: Interval) -> None:
        """Notes the range of a part of output `i`, as its type stores it."""
        dtype, slack = self._dtypes[i], self._slack
        low, high = found.low.double(), found.high.double()
        if dtype == torch.bool:
            may_be_zero, must_be_zero = (low <= 0) & (high >= 0), (low == 0) & (high == 0)
            low, high = (~may_be_zero).double(), (~must_be_zero).double()
        self._may_be_nan[i][place] = low.isnan() | (low == -math.inf) & (high == math.inf)
        if slack and dtype.is_floating_point:
            low = low - (slack * (1 + low.abs())).nan_to_num(posinf=0)
            high = high + (slack * (1 + high.abs())).nan_to_num(posinf=0)
        self._low[i][place] = _stored(low, dtype)
        self._high[i][place] = _stored(high, dtype)

    @staticmethod
    def _as_kept(out: torch.Tensor) -> torch.Tensor:
        kept = _KEPT_AS.get(out.dtype, out.dtype)
        return out.to(kept) if kept.is_floating_point else out.view(kept)

    def poisoned_outputs(self) -> list[torch.Tensor]:
        """Every byte is 0xff: a NaN in each float format, and no bool."""
        return self._poisoned(self._low[0].device)

    def _poisoned(self, device: torch.device) -> list[torch.Tensor]:
        outs = [
            torch.empty(result_shape(each.dims, self._shape), dtype=dtype, device=device)
            for each, dtype in zip(self.problem.outputs, self._dtypes, strict=True)
        ]
        for out in outs:
            out.view(torch.uint8).fill_(0xFF)
        return outs

    def mismatch(self, outs: Sequence[torch.Tensor]) -> str | None:
        """What is wrong with these outputs, if anything."""
        for argument, out, low, high, may_be_nan in zip(
            self.problem.outputs, outs, self._low, self._high, self._may_be_nan, strict=True
        ):
            found = self._as_kept(out).reshape(low.shape)
            right = (found >= low).logical_and_(found <= high)
            if not right.all() and not right.logical_or_(found.isnan() & may_be_nan).all():
                wrong = ~right
                first = int(wrong.flatten().byte().argmax())
                shape = result_shape(argument.dims, self._shape)
                where = list(map(int, torch.unravel_index(torch.tensor(first), shape)))
                return (
                    f"wrong result in {int(wrong.sum())} of {wrong.numel()} values: "
                    f"{argument.name}{where} is {found.flatten()[first].item():g}, "
                    f"not {low.flatten()[first].item():g}"
                )
        return None
