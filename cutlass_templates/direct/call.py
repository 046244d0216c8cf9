"""`ct.gemm`. A warm call is one lookup and one launch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.sparse import SparseSemiStructuredTensor

from cutlass_templates import settings
from cutlass_templates.codegen.caller import as_outputs
from cutlass_templates.direct import folding, tracing
from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.runtime import driver, tensors
from cutlass_templates.runtime.program import Outputs, Plan, Program, remember
from cutlass_templates.runtime.sparse import SparseWeight, from_semi_structured
from cutlass_templates.spec.epilogue import GATED, PLAIN, Epilogue
from cutlass_templates.spec.expression import parse
from cutlass_templates.spec.problem import TMA_ALIGNMENT_BYTES, GemmProblem
from cutlass_templates.tune import api, loop, winners
from cutlass_templates.workload import recorder
from cutlass_templates.workload.row import Row

_SEQUENCES = (list, tuple)  # a union would be built anew in each call
#: By the signature of a call: its plan, and the order in which the plan takes its named inputs.
_plans: dict[Any, tuple[Plan, tuple[str, ...]]] = {}
#: By the problem that was tuned, and the GPU.
_programs: dict[tuple[GemmProblem, torch.device], Program] = {}
recorder.on_switch += [_plans.clear, _programs.clear]


def gemm(
    a: torch.Tensor,
    b: torch.Tensor | Sequence[torch.Tensor] | SparseWeight,
    epilogue: str | Callable[..., Any] | None = None,
    *,
    out: torch.Tensor | Sequence[torch.Tensor] | None = None,
    out_dtype: Any = None,
    stream: Any = None,
    **inputs: Any,
) -> Any:
    """`epilogue(a @ b)` on one of our kernels, which is tuned on first use.

    Args:
        a: (..., m, k), in bf16, fp16, fp32 or fp64.
        b: (..., k, n), or a pair of weights whose products the epilogue calls `gate` and `up`.
            A `SparseWeight`, or one of torch's semi-structured tensors, takes the 2:4 kernel.
        epilogue: An expression such as "gelu(acc + bias[n])", or a function of the product and
            the named inputs that uses torch's pointwise operations.
        out: Where to write the result, or a tuple for several.
        out_dtype: The result's type, or a tuple for several. The default is that of `a`.
        stream: A `torch.cuda.Stream` or a raw handle. The default is the current stream.
        inputs: The epilogue's tensors and numbers.

    Returns:
        The result, or a tuple when the epilogue has several. It has no gradient.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(gemm)(
            a, b, epilogue, out=out, out_dtype=out_dtype, stream=stream, **inputs
        )
    if stream is not None:
        tensors.require_on_gpu("a", tensors.require_tensor("a", a), a.device)
        with driver.on_stream(stream, a.device):
            return gemm(a, b, epilogue, out=out, out_dtype=out_dtype, **inputs)
    weights = b if isinstance(b, _SEQUENCES) else (b,)
    if callable(epilogue):
        products = PLAIN if len(weights) == 1 else GATED
        epilogue, inputs = tracing.trace(epilogue, products, inputs, a.dtype == torch.float64)
    elif epilogue is not None and not isinstance(epilogue, str):
        raise InvalidInputError(f"the epilogue must be a string or a function, not {epilogue!r}")
    if isinstance(out_dtype, list):
        out_dtype = tuple(out_dtype)

    results = _run(a, weights, epilogue, inputs, as_outputs(out), out_dtype)
    if out is None and torch.is_grad_enabled():
        values = (a, *weights, *inputs.values())
        if torch._C._any_requires_grad(*values):
            tracked = [each for each in values if isinstance(each, torch.Tensor)]
            results = _NoGradient.apply(results, *tracked)
    return results[0] if len(results) == 1 else tuple(results)


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass through `gemm` an error, rather than a gradient that is missing."""

    @staticmethod
    def forward(ctx: Any, results: Sequence[torch.Tensor], *tracked: torch.Tensor) -> Any:
        return tuple(each.detach() for each in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise CantImplementError(
            'ct.gemm has no gradient; train with torch.compile(backend="cutlass")'
        )


def _run(
    a: torch.Tensor,
    weights: Sequence[Any],
    epilogue: str | None,
    inputs: Mapping[str, Any],
    outs: Outputs,
    out_dtype: Any,
) -> Sequence[torch.Tensor]:
    values = (a, *weights, *inputs.values(), *(outs or ()))
    key = (epilogue, out_dtype, len(weights), tuple(inputs), tensors.signature(values))
    if (entry := _plans.get(key)) is None:
        if len(weights) == 1 and isinstance(weights[0], SparseSemiStructuredTensor):
            return _run(a, [from_semi_structured(weights[0])], epilogue, inputs, outs, out_dtype)
        _check_operands(a, weights, epilogue)
        if folding.needs_folding(a, weights[0]):
            return _run_folded(a, weights, epilogue, inputs, outs, out_dtype)
        problem = describe(a, weights, epilogue, inputs, outs, out_dtype)
        order = tuple(each.name for each in problem.graph.inputs)
        ordered = (a, *weights, *[inputs[name] for name in order])
        tensors.bind(problem, ordered, outs)  # bad input is refused before anything is tuned
        program, is_final = _program(problem, a.device)
        entry = (program.plan(ordered, outs), order)
        if is_final:
            remember(_plans, key, entry)
    plan, order = entry
    return plan((a, *weights, *[inputs[name] for name in order]), outs)


def _run_folded(
    a: torch.Tensor,
    weights: Sequence[torch.Tensor],
    epilogue: str | None,
    inputs: Mapping[str, Any],
    outs: Outputs,
    out_dtype: Any,
) -> Sequence[torch.Tensor]:
    a, weights, inputs, shape = folding.fold(a, weights, _graph(epilogue), inputs)
    for out in outs or ():
        tensors.check_output("out", tensors.require_tensor("out", out), shape)
    flat = outs and [out.detach().reshape(*a.shape[:-1], shape[-1]) for out in outs]
    results = _run(a, weights, epilogue, inputs, flat, out_dtype)
    if outs is None:
        return [result.view(shape) for result in results]
    for out, result in zip(outs, results, strict=True):
        if out.data_ptr() != result.data_ptr():  # its strides allowed no view
            out.detach().copy_(result.view(shape))
    return outs


def _graph(epilogue: str | None) -> Epilogue:
    return parse((epilogue or "").strip() or "acc")


def _check_operands(a: object, weights: Sequence[object], epilogue: str | None) -> None:
    if len(weights) != len(_graph(epilogue).products):
        raise InvalidInputError(
            "b must be one tensor for an epilogue of `acc`, and a pair for one of `gate` and `up`"
        )
    dtype = tensors.require_tensor("a", a).dtype
    for weight in weights:
        if isinstance(weight, SparseWeight | SparseSemiStructuredTensor):
            if len(weights) > 1:
                raise CantImplementError("the sparse kernel cannot multiply a gated pair")
            other = weight.dtype
        else:
            other = tensors.require_tensor("b", weight).dtype
        if other != dtype:
            raise InvalidInputError(
                f"a and b must have one dtype, but a is {dtype} and b is {other}"
            )


def _operand_form(a: torch.Tensor, b: Any) -> dict[str, Any]:
    """Wider types are loaded a value at a time, and what is not contiguous is copied anyway."""
    if isinstance(b, SparseWeight):
        return {"layout": tensors.layout_of(a.stride(), (1, 0)), "sparse": True}
    layout = tensors.layout_of(a.stride(), b.stride())
    found = tensors.operand_alignments(layout, a.itemsize, *((x.shape, x.stride()) for x in (a, b)))
    if a.itemsize != 2 or None in found:
        return {"layout": layout}
    return {"layout": layout, "operand_alignment": min(filter(None, found))}


def describe(
    a: torch.Tensor,
    weights: Sequence[torch.Tensor],
    epilogue: str | None,
    inputs: Mapping[str, Any],
    outs: Outputs,
    out_dtype: Any,
) -> GemmProblem:
    """The problem that a call poses."""
    names = [each.name for each in _graph(epilogue).inputs]
    if missing := [name for name in names if name not in inputs]:
        raise InvalidInputError(f"the epilogue uses `{missing[0]}`, but no value is given for it")
    if unused := [name for name in inputs if name not in names]:
        raise InvalidInputError(f"`{unused[0]}` is given, but the epilogue does not use it")
    if outs is not None and out_dtype is None:
        if len(outs) != len(_graph(epilogue).outputs):
            raise InvalidInputError(f"out has {len(outs)} tensor(s), not one for each result")
        out_dtype = [tensors.dtype_of("out", tensors.require_tensor("out", x)).name for x in outs]
    sizes: dict[str, Any] = tensors.product_sizes(a, weights[0])
    return GemmProblem(
        **sizes,
        dtype=tensors.dtype_of("a", a).name,
        **_operand_form(a, weights[0]),
        epilogue=epilogue,
        out_dtype=out_dtype,
        input_dtypes={
            name: tensors.dtype_of(name, value).name
            for name, value in inputs.items()
            if isinstance(value, torch.Tensor)
        },
    )


def _program(problem: GemmProblem, device: torch.device) -> tuple[Program, bool]:
    """A program for any M, and whether it is the tuned one."""
    sizes = problem.sizes()
    is_empty = not all(sizes.values())
    template = api.template_for(problem, device)
    if problem.operand_alignment < TMA_ALIGNMENT_BYTES and not winners.is_known(template):
        # A workload need not give alignments, and any kernel can serve through a copy.
        aligned = api.template_for(replace(problem, operand_alignment=TMA_ALIGNMENT_BYTES), device)
        if winners.is_known(aligned):
            problem, template = aligned.problem, aligned
    if not is_empty:
        problem = problem.with_sizes(winners.representative(template))
        recorder.note(Row.of(problem))
        if program := _programs.get((problem, device)):
            return program, True
        template = api.template_for(problem, device)

    is_final = True
    if is_empty:
        winner = template.generate()
    elif torch.cuda.is_current_stream_capturing() and not settings.frozen():
        result = loop.stored(template)
        winner, is_final = (result.winner, True) if result else (template.generate(), False)
    else:
        winner = api.tuned(template, device, "none" if recorder.targets() else None)
    program = winner.request._program.for_any_size
    return remember(_programs, (problem, device), program) if is_final else program, is_final
