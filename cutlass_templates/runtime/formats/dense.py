"""Dense operands, and the methods that another format may override."""

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from cutlass_templates import compat
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.runtime import tensors
from cutlass_templates.spec.dtypes import FP8
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.signature import Argument

#: Fills a tensor with an input's random values, and returns it.
Draw = Callable[[torch.Tensor], torch.Tensor]


class Block(NamedTuple):
    """A part of the product: these rows, in these matrices of the batch."""

    batches: slice
    rows: slice


class Folded(NamedTuple):
    """What the baseline's GEMM call takes over from the epilogue."""

    a_scale: torch.Tensor | None
    b_scale: torch.Tensor | None
    bias: torch.Tensor | None
    out_dtype: torch.dtype


class Operands:
    #: Whether the baseline's call can take anything over from the epilogue.
    baseline_folds: ClassVar[bool] = True
    #: Which of a graph's inputs has M, and in which dimension.
    rows_at = (0, -2)

    def __init__(self, problem: GemmProblem) -> None:
        self.problem = problem

    # Binding

    def check_type(self, argument: Argument, value: Any) -> None:
        if argument.dtype is None:
            if not isinstance(value, numbers.Real):
                raise InvalidInputError(
                    f"{argument.name} must be a number, not {type(value).__name__}; "
                    "a scalar tensor needs its type in input_dtypes"
                )
        else:
            tensors.require_dtype(argument, tensors.require_tensor(argument.name, value))

    def check_device(self, argument: Argument, value: Any, device: torch.device) -> None:
        tensors.require_on_gpu(argument.name, value, device)

    def sizes(self, inputs: Sequence[Any]) -> dict[str, int]:
        """Those of a call, by name."""
        return self.product_sizes(*inputs[:2])

    def product_sizes(self, a: Any, b: Any) -> dict[str, int]:
        """Those that A and B show."""
        return tensors.product_sizes(a, b)

    def view(self, argument: Argument, value: Any, sizes: Mapping[str, int]) -> tensors.View:
        """Raises InvalidInputError for a shape that does not fit the sizes."""
        return tensors.view_of(argument, value, sizes)

    # Test inputs

    def has_batch(self, argument: Argument) -> bool:
        """Whether a matrix among them gets a leading dimension."""
        return self.problem.sizes()["batch"] > 1

    def shape(self, argument: Argument) -> tuple[int, ...]:
        sizes = self.problem.sizes() | self.problem._added_sizes
        rows, cols = argument.extents(sizes)
        if all(argument.dims):
            return (sizes["batch"], rows, cols) if self.has_batch(argument) else (rows, cols)
        return (rows, 1) if argument.dims[0] else (cols,) if argument.dims[1] else ()

    def as_drawn(self, inputs: list[Any]) -> list[Any]:
        """Inputs that were drawn one by one, made to agree."""
        return inputs

    def draw_extra(self, argument: Argument, generator: torch.Generator, exact: bool) -> Any:
        """A value for one of the format's `extras`. With `exact`, sums must stay exact in fp32."""
        raise NotImplementedError

    def pack(self, argument: Argument, draw: Draw, generator: torch.Generator) -> Any:
        """A random operand, or None if it is a plain tensor."""
        return None

    # The reference

    @property
    def sum_error(self) -> float:
        """How far out a product of a check's inputs may be, even where it is near 0."""
        return 0.0

    def blocks(self, sizes: Mapping[str, int], inputs: Sequence[Any], rows: int) -> Iterator[Block]:
        """The parts of the product that are computed, each with up to this many rows in all."""
        batches = max(1, rows // sizes["m"])
        for first in range(0, sizes["batch"], batches):
            for row in range(0, sizes["m"], rows):
                yield Block(slice(first, first + batches), slice(row, row + rows))

    def values(self, field: str, views: Mapping[str, Any], block: Block) -> torch.Tensor:
        """What an operand stands for in a block. `views` are (batch, rows, columns), by field."""
        own: torch.Tensor = views[field][block.batches]
        return own[:, block.rows] if field == "a" else own

    def scaled(self, sums: torch.Tensor, views: Mapping[str, Any], block: Block) -> torch.Tensor:
        """The product, from the exact sums of a block's `values`."""
        return sums

    # The baseline, and compiled graphs

    def baseline(
        self, a: torch.Tensor, b: torch.Tensor, extras: Sequence[Any], folded: Folded
    ) -> Any:
        """The library call that torch makes, on operands as a graph holds them."""
        if self.problem.dtype == "int8":
            return compat.int_mm(a, b)
        if self.problem.dtype not in FP8:
            return a @ b if folded.bias is None else torch.addmm(folded.bias, a, b)
        scales = [a.new_ones((), dtype=torch.float32) if x is None else x for x in folded[:2]]
        if any(each.numel() > 1 for each in scales):  # torch takes no mixture of the two kinds
            shapes = ((a.shape[0], 1), (1, b.shape[1]))
            scales = [x.expand(to).contiguous() for x, to in zip(scales, shapes, strict=True)]
        return compat.scaled_mm(
            a, b, *scales, folded.bias, None, folded.out_dtype, self.problem.fast_accum
        )

    def extras_of(self, product: int, extras: Sequence[Any]) -> Sequence[Any]:
        """Those that `baseline` needs for one product of a gated pair."""
        return extras

    def epilogue_input(self, value: Any, rows: int, extras: Sequence[Any]) -> Any:
        """As it broadcasts against the baseline's product."""
        return value

    def graph_shape(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """That of the product, from the inputs as a graph holds them."""
        return (*inputs[0].shape[:-1], self.columns(inputs[1]))

    def columns(self, b: torch.Tensor) -> Any:
        """N, from B as a graph holds it."""
        return b.shape[-1]

    def require_graph_format(self, device: torch.device) -> None:
        """Raises CantImplementError unless `from_graph` works on this device."""

    def from_graph(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """A graph's inputs as our kernel takes them, with no copy."""
        return inputs

    def to_graph(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The reverse of `from_graph`."""
        return inputs
