"""How a kernel is launched, as plain data that can travel to another process.

A kernel takes one `Params` struct, with a field for each argument described here. Sizes are sympy
expressions in the symbols below, and get their values from the tensors of each call.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy

from cutlass_templates.errors import InvalidInputError

BATCH, M, N, K = sympy.symbols("batch m n k")
#: How many clusters of this kernel the GPU can hold at once: the grid of a persistent kernel.
RESIDENT_CLUSTERS = sympy.Symbol("resident_clusters")

#: The `struct` format of each C++ type that an `ArgInfo` may have.
SCALAR_FORMATS = {
    "bool": "?",
    "int": "i",
    "int32_t": "i",
    "uint32_t": "I",
    "int64_t": "q",
    "uint64_t": "Q",
    "float": "f",
    "double": "d",
}
TENSOR_FORMAT = "Qqqq"
APPEND_FORMAT = "QQqqqiiii"
TENSOR_MAP_BYTES = 128
FINISH_SUFFIX = "_finish"


@dataclass(frozen=True)
class ArgInfo:
    """A number passed at launch: its field in `Params`, and its C++ type."""

    name: str
    ty: str

    def __post_init__(self) -> None:
        if self.ty not in SCALAR_FORMATS:
            raise InvalidInputError(
                f"{self.name} has type {self.ty!r}; use one of {', '.join(SCALAR_FORMATS)}"
            )


@dataclass(frozen=True)
class SizeArg(ArgInfo):
    """A number worked out from the sizes of the call."""

    value: Any


#: A kernel that has this argument may be told to load B before it waits for the previous kernel.
EARLY_B = SizeArg("early_b", "bool", 0)
#: A kernel that has this one may be told to do nothing unless its scalar bool input is true.
CONDITIONAL = SizeArg("is_conditional", "bool", 0)


@dataclass(frozen=True)
class WorkspaceArg(SizeArg):
    """The address of `value` bytes for each CTA, which are new in each call, and not cleared."""

    #: How many neighbouring CTAs wait for one another through it, and so must run at once.
    team: int = 1


@dataclass(frozen=True)
class TensorArg:
    """A `ct::Tensor`: the pointer and the three strides of the problem's argument `source`."""

    name: str
    source: str
    transposed: bool = False


@dataclass(frozen=True)
class PartialsArg(TensorArg):
    """A `ct::Tensor<float>` of (batch, parts, values) for the reduced output `source`.

    Each part covers `span` of the rows or columns that are reduced. The memory is new in each call,
    and not cleared.
    """

    span: int = 1


@dataclass(frozen=True)
class TensorMapArg:
    """A three-dimensional TMA descriptor of `source`, swizzled over the box's inner extent."""

    name: str
    source: str
    #: Whether the contiguous dimension is the rows rather than the columns.
    transposed: bool
    #: Values along the contiguous dimension, then along the other.
    box: tuple[int, int]


@dataclass(frozen=True)
class EdgeMapArg(TensorMapArg):
    """Its box has only the rows that are left over at the tensor's end, if any are."""


@dataclass(frozen=True)
class SlidingMapArg(TensorMapArg):
    """Of one matrix. Its layer i starts at row i, and TMA gives zeros for the rows before that."""


#: The name of A's.
A_EDGE = "a_edge"


@dataclass(frozen=True)
class AppendArg:
    """A `ct::Append`: where in a KV cache the result goes too. It is zero unless a call asks."""

    name: str


APPEND = AppendArg("append")
KernelArg = ArgInfo | TensorArg | TensorMapArg | AppendArg


@dataclass(frozen=True, kw_only=True)
class Launch:
    """A kernel's arguments and geometry.

    Args:
        args: The fields of `Params`. The template's run-time arguments are added after them.
        grid: One to three counts of CTAs, each a number or a sympy expression.
        threads: The threads of one CTA.
        smem_bytes: Dynamic shared memory.
        cluster: The CTAs of one cluster, along x.
        dependent: The kernel may start early, and runs `griddepcontrol.wait` before it touches
            global memory (programmatic dependent launch).
    """

    args: tuple[KernelArg, ...]
    grid: tuple[Any, ...]
    threads: int
    smem_bytes: int = 0
    cluster: int = 1
    dependent: bool = False


@dataclass(frozen=True, kw_only=True)
class FinishLaunch(Launch):
    """Of a second function in the same binary, which combines the partials of reductions."""


@dataclass(frozen=True, kw_only=True)
class ReducingLaunch(Launch):
    #: Launched next, with parameters of its own.
    finish: FinishLaunch


def without_later_arguments(launch: Launch) -> Launch:
    """Less those that only make a kernel faster, and that the first release did not have."""
    kept = (x for x in launch.args if x != EARLY_B and not isinstance(x, EdgeMapArg))
    return replace(launch, args=tuple(kept))


def entry_suffix(launch: Launch) -> str:
    """What follows the kernel's name in the name of the function that is launched."""
    return FINISH_SUFFIX if isinstance(launch, FinishLaunch) else ""


def field_offsets(args: Sequence[KernelArg]) -> tuple[list[int], int]:
    """Where each field of `Params` starts, and the size of the struct."""
    offsets = []
    end = 0
    widest = 1
    for arg in args:
        if isinstance(arg, TensorMapArg):
            size = alignment = TENSOR_MAP_BYTES
        elif isinstance(arg, TensorArg):
            size, alignment = struct.calcsize(TENSOR_FORMAT), 8
        elif isinstance(arg, AppendArg):
            size, alignment = struct.calcsize(APPEND_FORMAT), 8
        else:
            size = alignment = struct.calcsize(SCALAR_FORMATS[arg.ty])
        offsets.append(round_up(end, alignment))
        end = offsets[-1] + size
        widest = max(widest, alignment)
    return offsets, round_up(end, widest)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
