"""`ct.gemm`. A warm call is one lookup and one launch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.sparse import SparseSemiStructuredTensor

from cutlass_templates import compat, settings
from cutlass_templates.codegen.caller import as_outputs
from cutlass_templates.direct import folding, foreign, problem_inference, tracing
from cutlass_templates.direct.problem_inference import Variant
from cutlass_templates.errors import CantImplementError, InvalidInputError, TooFewSMsError
from cutlass_templates.runtime import driver, tensors
from cutlass_templates.runtime.binding import bind
from cutlass_templates.runtime.cusparselt import from_semi_structured
from cutlass_templates.runtime.program import Outputs, Plan, Program, remember
from cutlass_templates.runtime.quantized_weight import QuantizedWeight, unwrapped
from cutlass_templates.runtime.switches import sum_order
from cutlass_templates.spec.config import Order
from cutlass_templates.spec.epilogue.ir import GATED, PLAIN
from cutlass_templates.spec.problem import TMA_ALIGNMENT_BYTES, GemmProblem
from cutlass_templates.spec.signature import result_shape
from cutlass_templates.tune import api, loop, winners
from cutlass_templates.workload import recorder
from cutlass_templates.workload.row import Row

_SEQUENCES = (list, tuple)  # a union would be built anew in each call
_FP32 = torch.float32
_NO_EXTRAS: Mapping[str, Any] = {}
#: By the signature of a call: its plan, and the order in which the plan takes its named inputs.
_plans: dict[Any, tuple[Plan, tuple[str, ...]]] = {}
#: By the problem that was tuned, the GPU and the order of summation.
_programs: dict[tuple[GemmProblem, torch.device, Order], Program] = {}
recorder.on_switch += [_plans.clear, _programs.clear]


def gemm(
    a: Any,
    b: Any,
    epilogue: str | Callable[..., Any] | None = None,
    *,
    out: Any = None,
    out_dtype: Any = None,
    stream: Any = None,
    **inputs: Any,
) -> Any:
    """`epilogue(a @ b)` on one of our kernels, which is tuned on first use.

    Args:
        a: (..., m, k), in fp8, int8, bf16, fp16, fp32 or fp64. fp32 is rounded to TF32 only where
            torch is set to allow it. If it is a CuPy or other DLPack array, the other arguments
            may be too, and so is the result.
        b: (..., k, n), or a pair of weights whose products the epilogue calls `gate` and `up`.
            A `SparseWeight`, or one of torch's semi-structured tensors, takes the 2:4 kernel.
            A `QuantizedWeight` is decoded by the kernel.
        epilogue: An expression such as "gelu(acc + bias[n])", or a function of the product and
            the named inputs that uses torch's pointwise operations. A result may also be a
            reduction, as in "sum(acc * acc, n)" or `acc.amax(-2)`.
        out: Where to write the result, or a tuple for several.
        out_dtype: The result's type, or a tuple for several. The default is that of `a`; with
            8-bit operands it is bf16, or int32 for int8 with no epilogue. A reduction is fp32.
        stream: A stream of torch or of another library, or a raw handle. The default is the
            current stream of `a`'s library.
        inputs: The epilogue's tensors and numbers.

    Returns:
        The result, or a tuple when the epilogue has several. It has no gradient.
    """
    return run_call(a, b, epilogue, out, out_dtype, stream, inputs, _NO_EXTRAS, ())


def run_call(
    a: Any,
    b: Any,
    epilogue: Any,
    out: Any,
    out_dtype: Any,
    stream: Any,
    inputs: Mapping[str, Any],
    extras: Mapping[str, Any],
    variant: Variant,
) -> Any:
    """`extras` are the problem's, by name."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(run_call)(
            a, b, epilogue, out, out_dtype, stream, inputs, extras, variant
        )
    if not isinstance(a, torch.Tensor):
        arrays = {"a": a, "b": b, "out": out, "inputs": inputs, "extras": extras}
        rest = {"epilogue": epilogue, "out_dtype": out_dtype, "stream": None, "variant": variant}
        return foreign.call(partial(run_call, **rest), arrays, stream)
    if stream is not None:
        tensors.require_on_gpu("a", a, a.device)
        with driver.on_stream(foreign.stream_handle(stream), a.device):
            return run_call(a, b, epilogue, out, out_dtype, None, inputs, extras, variant)
    if a.dtype is _FP32 and tensors.allows_tf32():
        variant += problem_inference.TF32
    weights = b if isinstance(b, _SEQUENCES) else (b,)
    if weights and isinstance(weights[0], QuantizedWeight):
        if extras:
            raise CantImplementError("a quantised b can have neither groups nor block scales")
        weights, extras, form = unwrapped(a, weights)
        variant += ((problem_inference.QUANTIZED, form),)
    if callable(epilogue):
        products = PLAIN if len(weights) == 1 else GATED
        epilogue, inputs = tracing.trace(
            epilogue, products, inputs, a.dtype == torch.float64, (a, *weights)
        )
    elif epilogue is not None and not isinstance(epilogue, str):
        raise InvalidInputError(f"the epilogue must be a string or a function, not {epilogue!r}")
    if isinstance(out_dtype, list):
        out_dtype = tuple(out_dtype)

    if extras:
        if not inputs.keys().isdisjoint(extras):
            raise InvalidInputError(f"`{min(inputs.keys() & extras)}` cannot name an input here")
        inputs = {**inputs, **extras}
    results = _run(a, weights, epilogue, inputs, as_outputs(out), out_dtype, variant, extras)
    if out is None and torch.is_grad_enabled():
        values = (a, *weights, *inputs.values())
        if compat.any_requires_grad(*values):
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
    variant: Variant,
    extras: Collection[str] = (),
    order: Order | None = None,
) -> Sequence[torch.Tensor]:
    """`inputs` holds the extras too. The default `order` follows torch's switches."""
    signature = tensors.signature((a, *weights, *inputs.values(), *(outs or ())))
    order = order or sum_order(a.dtype)
    key = (epilogue, out_dtype, len(weights), variant, order, tuple(inputs), signature)
    if (entry := _plans.get(key)) is None:
        rest = (outs, out_dtype, variant, extras)
        if len(weights) == 1 and isinstance(weights[0], SparseSemiStructuredTensor):
            return _run(a, [from_semi_structured(weights[0])], epilogue, inputs, *rest)
        is_quantized = problem_inference.QUANTIZED in dict(variant)
        problem_inference.check_operands(a, weights, epilogue, is_quantized)
        if (is_quantized or not extras) and folding.needs_folding(a, weights[0]):
            return _run_folded(a, weights, epilogue, inputs, *rest)
        problem = problem_inference.describe(a, weights, epilogue, inputs, *rest)
        names = tuple(each.name for each in problem.inputs[1 + len(weights) :])
        ordered = (a, *weights, *[inputs[name] for name in names])
        bind(problem, ordered, outs)  # bad input is refused before anything is tuned
        program, is_final = _program(problem, a.device, order)
        entry = (program.plan(ordered, outs), names)
        if is_final:
            remember(_plans, key, entry)
    plan, names = entry
    try:
        return plan((a, *weights, *[inputs[name] for name in names]), outs)
    except TooFewSMsError:
        return _run(a, weights, epilogue, inputs, outs, out_dtype, variant, extras, "unsplit")


def _run_folded(
    a: torch.Tensor,
    weights: Sequence[torch.Tensor],
    epilogue: str | None,
    inputs: Mapping[str, Any],
    outs: Outputs,
    out_dtype: Any,
    variant: Variant,
    extras: Collection[str],
) -> Sequence[torch.Tensor]:
    graph = problem_inference.graph_of(epilogue)
    a, weights, inputs, product_shape = folding.fold(a, weights, graph, inputs)
    dims = [graph.stored_domain(i).dims for i in range(len(graph.outputs))]
    shapes = [result_shape(each, product_shape) for each in dims]
    if outs is None:
        results = _run(a, weights, epilogue, inputs, None, out_dtype, variant, extras)
        return [result.view(shape) for result, shape in zip(results, shapes, strict=True)]
    problem_inference.check_output_count(outs, graph)
    flat = []
    for out, own, shape in zip(outs, dims, shapes, strict=True):
        tensors.check_output("out", tensors.require_tensor("out", out), shape)
        flat.append(out.detach().reshape(result_shape(own, (*a.shape[:-1], product_shape[-1]))))
    results = _run(a, weights, epilogue, inputs, flat, out_dtype, variant, extras)
    for out, result in zip(outs, results, strict=True):
        if out.data_ptr() != result.data_ptr():  # its strides allowed no view
            out.detach().copy_(result.view(out.shape))
    return outs


def _program(problem: GemmProblem, device: torch.device, order: Order) -> tuple[Program, bool]:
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
        if order == "repeatable":  # which size came first must not decide the bits
            problem = problem.with_sizes({x: winners.bucket(sizes[x]) for x in ("batch", "m")})
        else:
            problem = problem.with_sizes(winners.representative(template))
        recorder.note(Row.of(problem, sum_order=order))
        if program := _programs.get((problem, device, order)):
            return program, True
        template = api.template_for(problem, device, order=order)

    is_final = True
    if is_empty:
        winner = template.generate()
    elif driver.is_capturing(device.index) and not settings.frozen():
        result = loop.stored(template)
        winner, is_final = (result.winner, True) if result else (template.generate(), False)
    else:
        winner = api.tuned(template, device, "none" if recorder.targets() else None)
    program = winner.request._program.for_any_size
    return (
        remember(_programs, (problem, device, order), program) if is_final else program
    ), is_final
