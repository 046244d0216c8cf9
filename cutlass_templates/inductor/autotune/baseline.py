"""A task as the baseline would run it: to time ours against, and to run where it wins."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NoReturn

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from cutlass_templates import compat
from cutlass_templates.bench.library_calls import LibraryCalls
from cutlass_templates.compat import (
    ConstantSource,
    FakeTensorMode,
    V,
    disable_current_modes,
    tracing,
)
from cutlass_templates.inductor.task import Task
from cutlass_templates.runtime.tensors import torch_dtype
from cutlass_templates.spec.problem import Argument

Baseline = Callable[..., Sequence[torch.Tensor]]

#: `for_any_m` indexes in 32 bits, so none of its tensors may hold this many values.
MAX_VALUES = 2**31 - 1
_TYPICAL_M = 1000
_NESTED_OPTIONS = {
    "post_grad_custom_pre_pass": None,
    "post_grad_custom_post_pass": None,
    "cpp_wrapper": False,
    # A graph that is saved takes the Triton bundler, which the enclosing compilation holds.
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "pipeline_max_autotune_gemm": False,
    "distributed_max_autotune_gemm": False,
    "freezing": False,
    "triton.autotune_at_compile_time": None,
    "triton.cudagraphs": False,
    "triton.store_cubin": False,
}
#: Where Inductor's wrapper waits for its kernels as it is imported, and what makes that lazy.
_WAIT = "async_compile.wait(globals())"
_WAIT_LATER = "wait = __import__('functools').cache(lambda own=async_compile: own.wait(globals()))"
_WAITING_CALL = """
def call(args, call=call):
    wait()
    return call(args)
"""
UNTUNED = {"max_autotune": False, "max_autotune_gemm": False, "coordinate_descent_tuning": False}


@contextlib.contextmanager
def real_tensors(device: torch.device) -> Iterator[None]:
    """Steps out of the compilation in progress, and leaves its random state as it was."""
    with (
        disable_current_modes(),
        tracing(None),
        V.set_aot_compilation(False),
        V.set_real_inputs([]),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.cuda.device(device if device.type == "cuda" else -1),
        torch.autocast(device.type, enabled=False),
        torch.no_grad(),
    ):
        yield


def nested_compile(function: Baseline, inputs: Sequence[Any], **options: Any) -> Baseline:
    sizes = (size for each in inputs for size in getattr(each, "shape", ()))
    is_symbolic = any(isinstance(size, torch.SymInt) for size in sizes)  # else some ops fix them
    graph = make_fx(function, tracing_mode="symbolic" if is_symbolic else "fake")(*inputs)
    for node in graph.graph.nodes:
        node.meta.pop("val", None)  # these belong to a fake mode that Inductor may not share
    with compat.functorch_config.patch(bundled_autograd_cache=False):  # it takes the bundler too
        compiled: Baseline = compat.inductor_compile(graph, list(inputs), _NESTED_OPTIONS | options)
    return compiled


def cublas(a: torch.Tensor, b: torch.Tensor, *bias: torch.Tensor) -> list[torch.Tensor]:
    """A GEMM among Inductor's choices. For timing, since it leaves out alpha and beta."""
    return [torch.addmm(bias[0], a, b) if bias else a @ b]


def stacked_weight(gate: torch.Tensor) -> torch.Tensor:
    """The weight whose first half is `gate`."""
    return gate.as_strided((*gate.shape[:-1], 2 * gate.shape[-1]), gate.stride())


def as_compiled(task: Task, inputs: Sequence[Any], **options: Any) -> Baseline:
    """Inductor's code for the task, rebuilt from its epilogue, at these sizes. For timing."""
    stages = LibraryCalls(task.problem, is_stacked=task.is_stacked)

    def apart(*values: Any) -> list[torch.Tensor]:
        members = zip(task.siblings.shares(values), task.siblings.first_columns, strict=True)
        return [x for own, at in members for x in task.results_of(stages(*own, first_column=at))]

    def stacked(a: torch.Tensor, weight: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
        whole = a @ weight
        outputs = stages.finish(whole.chunk(2, -1), rest)
        others = [each for i, each in enumerate(outputs) if i not in task.packed]
        return [*others, whole] if task.packed else others

    if not task.is_stacked:
        return nested_compile(apart, inputs, **options)
    compiled = nested_compile(
        stacked, (inputs[0], stacked_weight(inputs[1]), *inputs[3:]), **options
    )
    return lambda a, gate, _up, *rest: compiled(a, stacked_weight(gate), *rest)


class _Stopped(BaseException):
    """Not an `Exception`, which Inductor would report as its own failure."""


def _stop(_: object) -> NoReturn:
    raise _Stopped


def lower_only(compile_with: Callable[..., Baseline]) -> None:
    """Takes a compilation only as far as lowering, which hands Triton's candidates to workers."""
    with contextlib.suppress(_Stopped):
        compile_with(_pre_fusion_custom_pass=_stop)


def _stop_at_the_wrapper(nodes: list[Any]) -> list[Any]:
    V.graph.wrapper_code.generate = _stop
    return nodes


def generate_only(compile_with: Callable[..., Baseline]) -> None:
    """Takes it on until its kernels are with the workers, which leave them in Triton's cache."""
    with contextlib.suppress(_Stopped):
        compile_with(_post_fusion_custom_pass=_stop_at_the_wrapper)


def _put_off_the_wait(nodes: list[Any]) -> list[Any]:
    generate = V.graph.wrapper_code.generate

    def edited(*args: Any, **kwargs: Any) -> Any:
        wrapper, *rest = generate(*args, **kwargs)
        if _WAIT in wrapper.value:
            wrapper.value = wrapper.value.replace(_WAIT, _WAIT_LATER) + _WAITING_CALL
        return wrapper, *rest

    V.graph.wrapper_code.generate = edited
    return nodes


def without_waiting(compile_with: Callable[..., Baseline]) -> Baseline:
    """Ends it while the workers still build its kernels. Its first call waits for them."""
    return compile_with(_post_fusion_custom_pass=_put_off_the_wait)


def _stop_searching(nodes: list[Any]) -> list[Any]:
    """Until the compilation's options are undone. Both halves of `max_autotune` stay on."""
    config = compat.config
    if config.max_autotune:
        config.max_autotune_gemm = config.max_autotune_pointwise = True
    config.max_autotune = config.coordinate_descent_tuning = False
    return nodes


def without_serial_searches() -> dict[str, Any]:
    """Options that leave out coordinate descent, and the search of a mixed-order reduction.

    Both stay on through lowering, so Triton's GEMM candidates share their timings with the model's.
    """
    undone = {name: getattr(compat.config, name) for name in (*UNTUNED, "max_autotune_pointwise")}
    return undone | {"_pre_fusion_custom_pass": _stop_searching}


def _shape(argument: Argument, m: Any, n: int) -> tuple[Any, ...]:
    """A weight stands for its product."""
    rows, cols = argument.dims
    return (m, n if cols else 1) if rows else (n,) if cols else ()


def with_symbolic_rows(
    kinds: Iterable[tuple[torch.dtype, Sequence[int | None]]], device: torch.device
) -> list[torch.Tensor]:
    """Contiguous fake tensors of these types and shapes, with one symbol for each None."""
    shape_env = ShapeEnv()
    symbol = shape_env.create_symbol(_TYPICAL_M, ConstantSource("m"), DimDynamic.DYNAMIC)
    m = shape_env.create_symintnode(symbol, hint=_TYPICAL_M)
    with FakeTensorMode(shape_env=shape_env):
        return [
            torch.empty([m if x is None else x for x in shape], dtype=dtype, device=device)
            for dtype, shape in kinds
        ]


def _pointwise(task: Task, stages: LibraryCalls, n: int, device: torch.device) -> Baseline:
    """Compiles the epilogue for contiguous tensors of any number of rows."""
    count = len(task.problem.graph.products)
    kinds = [(torch_dtype(x.dtype), _shape(x, None, n)) for x in task.problem.inputs[1:] if x.dtype]
    examples = with_symbolic_rows(kinds, device)

    def finish(*values: torch.Tensor) -> list[torch.Tensor]:
        return task.results_of(stages.finish(values[:count], values[count:]))

    # It gives real results, so it rounds as our kernel does. A running call must not search.
    exactly = {
        "emulate_precision_casts": True,
        "pattern_matcher": False,
        "eager_numerics.division_rounding": any(x.op == "div_rn" for x in task.problem.graph.nodes),
    }
    return nested_compile(finish, examples, **UNTUNED, **exactly)


@cache
def for_any_m(task: Task, device: torch.device) -> Baseline:
    """cuBLAS, then one pointwise kernel from Inductor. The task has a batch of 1, and one N."""
    on_matrices = _for_matrices(task, device)

    def run(*values: torch.Tensor) -> Sequence[torch.Tensor]:
        if values[0].dim() == 2:
            return on_matrices(*values)
        return [x[None] for x in on_matrices(*(x[0] if x.dim() == 3 else x for x in values))]

    return run


def _for_matrices(task: Task, device: torch.device) -> Baseline:
    stages = LibraryCalls(task.problem)
    if stages.is_one_call:
        return lambda *values: [x for own in task.siblings.shares(values) for x in stages(*own)]
    widths = [int(member.n) for member in task.siblings.members(task.problem)]
    with real_tensors(device):
        kernels = {n: _pointwise(task, stages, n, device) for n in set(widths)}
    first = 1 + len(task.problem.graph.products)

    def run(*values: torch.Tensor) -> list[torch.Tensor]:
        results: list[torch.Tensor] = []
        for own, n in zip(task.siblings.shares(values), widths, strict=True):
            pairs = zip(task.problem.inputs[first:], own[first:], strict=True)
            rest = [x.reshape(_shape(each, len(own[0]), n)).contiguous() for each, x in pairs]
            results += kernels[n](*stages.multiply(*own), *rest)
        return results

    return run
