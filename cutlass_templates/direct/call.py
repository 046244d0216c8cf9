"""`ct.gemm`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from cutlass_templates import compat
from cutlass_templates.codegen.caller import as_outputs
from cutlass_templates.direct import foreign, in_graph, operators, plans, problem_inference, tracing
from cutlass_templates.direct.problem_inference import Variant
from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.runtime import driver, tensors
from cutlass_templates.runtime.quantized_weight import QuantizedWeight, unwrapped
from cutlass_templates.spec.epilogue.ir import GATED, PLAIN

_SEQUENCES = (list, tuple)  # a union would be built anew in each call
_FP32 = torch.float32
_NO_EXTRAS: Mapping[str, Any] = {}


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
        if stream is None:
            traced = in_graph.call(a, b, epilogue, out, out_dtype, inputs, extras, variant)
            if traced is not None:
                return traced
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
    results = plans.run(a, weights, epilogue, inputs, as_outputs(out), out_dtype, variant, extras)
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
        raise CantImplementError(operators.NO_GRADIENT)
