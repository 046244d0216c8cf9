"""The fp64 reference that a kernel must match before it may be timed."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from cutlass_templates.bench.evaluation import Interval, bound, spread
from cutlass_templates.bench.fingerprint import fingerprint
from cutlass_templates.bench.inputs import make_inputs
from cutlass_templates.bench.reduction_bounds import ReductionBounds
from cutlass_templates.bench.timer import tensor_bytes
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
#: A block's temporaries, about 24 of fp64, take this much or a fifth of the problem's own memory.
_BLOCK_BYTES, _BYTES_PER_VALUE = 2**26, 24 * 8
#: Where a problem is small, they may fill up this much.
_SMALL_BYTES = 3 * 2**27


def _stored(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """fp8 saturates. Other types are rounded as they are assigned."""
    if dtype.itemsize > 1 or not dtype.is_floating_point:
        return values
    return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).float()


#: A range of bools is kept as bytes, so that a byte that was never written shows.
#: torch cannot order fp8.
_KEPT_AS = {torch.bool: torch.uint8, torch.float8_e4m3fn: torch.half, torch.float8_e5m2: torch.half}


def _as_kept(out: torch.Tensor) -> torch.Tensor:
    kept = _KEPT_AS.get(out.dtype, out.dtype)
    return out.to(kept) if kept.is_floating_point else out.view(kept)


def _poisoned(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Every byte is 0xff: a NaN in each float format, and no bool."""
    out = torch.empty(shape, dtype=dtype, device=device)
    out.view(torch.uint8).fill_(0xFF)
    return out


class Range(NamedTuple):
    """Where the values of a block of one output must lie."""

    output: int
    block: Block
    low: torch.Tensor
    high: torch.Tensor
    may_be_nan: torch.Tensor


_EVERYWHERE = Block(slice(0, None), slice(0, None))


class Reference:
    """The range that each output value must lie in, for inputs whose sums are exact in fp32.

    With no epilogue the range is one value: the exact product, rounded once. Otherwise the product
    may be out by SLACK, and each operation by its own error. Interval arithmetic carries that to
    the outputs, through any comparison or rounding that fp32 decides the other way, and the result
    is widened by SLACK. An epilogue in fp64 gets WIDE_SLACK, unless `slack` is given.
    `ReductionBounds` carries the ranges through a reduction. The scale of an added product counts
    as an epilogue.

    Ranges are worked out a block at a time, and only those of reductions are kept. Most candidates
    give the bits of an earlier one that passed, and need no others.
    """

    def __init__(
        self,
        problem: GemmProblem,
        device: torch.device,
        inputs: Sequence[Any] | Callable[[], Sequence[Any]] | None = None,
        slack: float | None = None,
    ) -> None:
        self.problem, self._device = problem, device
        slack = slack or (WIDE_SLACK if problem.graph.is_wide else SLACK)
        self._operands = operands_of(problem)
        self._slack = 0.0 if problem.graph.is_identity and not self._operands.sum_error else slack
        self._is_fp32 = slack > WIDE_SLACK
        self._source = inputs or partial(make_inputs, problem, device, exact=True)
        self._sizes = self._operands.sizes(self.inputs)
        self._shape = product_shape(problem, self.inputs)
        self._dtypes = [tensors.torch_dtype(x.dtype) for x in problem.outputs if x.dtype]
        #: By the fingerprint of the unreduced outputs that have passed, the ranges of the others.
        self._passed: dict[tuple[int, ...], list[Range]] = {}

    @cached_property
    def inputs(self) -> Sequence[Any]:
        return self._source() if callable(self._source) else self._source

    def release(self) -> None:
        """Frees the inputs, which are drawn again if they are needed."""
        vars(self).pop("inputs", None)

    def poisoned_outputs(self) -> list[torch.Tensor]:
        pairs = zip(self.problem.outputs, self._dtypes, strict=True)
        return [_poisoned(result_shape(x.dims, self._shape), y, self._device) for x, y in pairs]

    @cached_property
    def _block_values(self) -> int:
        own_bytes = tensor_bytes(self.inputs) + sum(
            math.prod(result_shape(each.dims, self._shape)) * dtype.itemsize
            for each, dtype in zip(self.problem.outputs, self._dtypes, strict=True)
        )
        return max(_BLOCK_BYTES, own_bytes // 5, _SMALL_BYTES - own_bytes) // _BYTES_PER_VALUE

    def _views(self) -> dict[str, Any]:
        views = {}
        for argument, value in zip(self.problem.inputs, self.inputs, strict=True):
            value = value.to_dense() if isinstance(value, PackedWeight) else value
            if argument.dtype and argument.role != "offsets":
                view_of = self._operands.view if self.problem.grouped else tensors.view_of
                view = view_of(argument, value, self._sizes)
                value = value.as_strided(view.shape, view.strides)
            views[argument.field] = value
        return views

    def ranges(self) -> Iterator[Range]:
        """They cover every output, and those of reductions come last."""
        problem, sizes, views = self.problem, self._sizes, self._views()
        shape, has_row_groups = (1, *self._shape)[-3:], problem.format.has_row_groups
        reductions = {
            x.output: ReductionBounds(x, shape, self._device) for x in problem.graph.reductions
        }
        depth = sum(sizes[name] for name in ("k", *problem._added_sizes))
        rows, end = max(1, self._block_values // max(sizes["n"], depth, 1)), 0
        for block in self._operands.blocks(sizes, self.inputs, rows):
            place, end = (
                Block(slice(0, 1), block.rows) if has_row_groups else block,
                block.rows.stop,
            )
            for i, found in enumerate(self._intervals(views, block)):
                if i in reductions:
                    reductions[i].add(found, *block)
                else:
                    yield self._range(i, place, found)
        if has_row_groups and end < sizes["m"]:  # rows of no group must keep their poison
            for i, dtype in enumerate(self._dtypes):
                poison = _as_kept(_poisoned((1,), dtype, self._device))
                yield Range(i, Block(slice(0, 1), slice(end, None)), poison, poison, poison.isnan())
        for i, bounds in reductions.items():
            yield self._range(i, _EVERYWHERE, bounds.result())

    @torch.no_grad()
    def _intervals(self, views: dict[str, Any], block: Block) -> list[Interval]:
        graph, (batches, rows) = self.problem.graph, block
        leaves = {}
        for each in self.problem.inputs:
            if each.role == "input":
                value = views[each.field]
                own_rows = rows if each.dims[0] == "m" else slice(None)
                leaves[each.name] = value[batches, own_rows] if each.dtype else value
        with torch.autocast(self._device.type, enabled=False):
            a = self._operands.values("a", views, block).double()
            products = {}
            for name, weight in zip(graph.products, self.problem.inputs[1:], strict=False):
                b = self._operands.values(weight.field, views, block)
                columns = max(1, 8 * self._block_values // max(1, b.shape[0] * b.shape[1]))
                sums = torch.cat([a @ part.double() for part in b.split(columns, -1)], -1)
                products[name] = self._operands.scaled(sums, views, block)

            cheap_cores = gelu_cores(graph) if self.problem.allows_cheap_forms else ()
            leaves = spread(graph, leaves | products, rows.start)
            error = self._operands.sum_error
            return bound(graph, leaves, self._slack, cheap_cores, self._is_fp32, error)

    def _range(self, i: int, block: Block, found: Interval) -> Range:
        """As the type of output `i` stores it."""
        dtype, slack = self._dtypes[i], self._slack
        low, high = found.low.double(), found.high.double()
        if dtype == torch.bool:
            may_be_zero, must_be_zero = (low <= 0) & (high >= 0), (low == 0) & (high == 0)
            low, high = (~may_be_zero).double(), (~must_be_zero).double()
        may_be_nan = low.isnan() | (low == -math.inf) & (high == math.inf)
        if slack and dtype.is_floating_point:
            low = low - (slack * (1 + low.abs())).nan_to_num(posinf=0)
            high = high + (slack * (1 + high.abs())).nan_to_num(posinf=0)
        low, high = (_stored(x, dtype).to(_KEPT_AS.get(dtype, dtype)) for x in (low, high))
        return Range(i, block, low, high, may_be_nan)

    def mismatch(self, outs: Sequence[torch.Tensor]) -> str | None:
        """What is wrong with these outputs, if anything."""
        arguments, reduced = self.problem.outputs, list[Range]()
        key = fingerprint(
            [x for x, own in zip(outs, arguments, strict=True) if not own.reduced_axis]
        )
        if key in self._passed:
            return self._outside(outs, self._passed[key])

        def noting() -> Iterator[Range]:
            for each in self.ranges():
                reduced.extend([each] if arguments[each.output].reduced_axis else [])
                yield each

        if not (reason := self._outside(outs, noting())):
            self._passed[key] = reduced
        return reason

    def _outside(self, outs: Sequence[torch.Tensor], ranges: Iterable[Range]) -> str | None:
        """It waits for the GPU only once, at the end."""
        batch, arguments = (1, *self._shape)[-3], self.problem.outputs
        shapes = [(batch, *each.extents(self._sizes)) for each in arguments]
        places, faults = [], []
        for i, block, low, high, may_be_nan in ranges:
            found = _as_kept(outs[i].reshape(shapes[i])[block])
            wrong = ~((found >= low) & (found <= high) | found.isnan() & may_be_nan)
            first = wrong.flatten().byte().argmax(0, keepdim=True)
            values = (x.expand(found.shape).flatten()[first] for x in (found, low))
            faults.append(torch.cat([x.double() for x in (wrong.sum()[None], first, *values)]))
            places.append((i, block, found.shape))
        listed = list(zip(places, torch.stack(faults).tolist() if faults else [], strict=True))
        for (i, (batches, rows), shape), (count, first, value, wanted) in listed:
            if count:
                layer, row, column = map(int, np.unravel_index(int(first), shape))
                flat = np.ravel_multi_index(
                    (batches.start + layer, rows.start + row, column), shapes[i]
                )
                where = map(
                    int, np.unravel_index(flat, result_shape(arguments[i].dims, self._shape))
                )
                total = sum(int(fault[0]) for place, fault in listed if place[0] == i)
                return (
                    f"wrong result in {total} of {math.prod(shapes[i])} values: "
                    f"{arguments[i].name}{[*where]} is {value:g}, not {wanted:g}"
                )
        return None
