"""The operators that stand for `ct.gemm` in a graph.

`gemm` is any call. It decomposes into views and `matrix_gemm`, whose epilogue is an expression and
whose tensors have at most one dimension of batch.
"""

from collections.abc import Sequence
from typing import Any

import torch

from cutlass_templates.direct import folding, plans, problem_inference, tracing
from cutlass_templates.direct.description import Description, decode, encode, replayed
from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.runtime import tensors
from cutlass_templates.runtime.binding import product_shape
from cutlass_templates.spec.epilogue.ir import GATED, PLAIN
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.signature import result_shape

NO_GRADIENT = 'ct.gemm has no gradient; train with torch.compile(backend="cutlass")'
_SCHEMA = "(str call, Tensor[] tensors, float[] numbers) -> Tensor[]"
_library = torch.library.Library("cutlass_templates", "FRAGMENT")

Tensors = Sequence[torch.Tensor]


def require_room(outs: Tensors, results: Tensors) -> None:
    if [(x.shape, x.dtype) for x in outs] != [(x.shape, x.dtype) for x in results]:
        raise InvalidInputError("out must have the shape and the type of each result")


def _gemm(text: str, values: Tensors, numbers: Sequence[float]) -> list[torch.Tensor]:
    a, weights, epilogue, inputs, out_dtype, variant, extras = decode(text, values, numbers)
    if isinstance(epilogue, tuple):
        own = {name: value for name, value in inputs.items() if name not in extras}
        products, is_fp64 = PLAIN if len(weights) == 1 else GATED, a.dtype == torch.float64
        epilogue, own = tracing.trace(replayed(epilogue), products, own, is_fp64, (a, *weights))
        inputs = own | {name: inputs[name] for name in extras}
    is_quantized = problem_inference.QUANTIZED in dict(variant)
    problem_inference.check_operands(a, weights, epilogue, is_quantized)
    graph, shape = problem_inference.graph_of(epilogue), None
    if (is_quantized or not extras) and folding.needs_folding(a, weights[0]):
        a, weights, inputs, shape = folding.fold(a, weights, graph, inputs)
    fields = (a, weights, epilogue, dict(inputs), out_dtype, variant, extras)
    results: list[torch.Tensor] = MATRIX_GEMM(*encode(*fields))
    return folding.unfolded(results, graph, shape) if shape else results


def _matrix_gemm(text: str, values: Tensors, numbers: Sequence[float]) -> list[torch.Tensor]:
    a, weights, epilogue, inputs, out_dtype, variant, extras = decode(text, values, numbers)
    if a.dtype is torch.float32 and tensors.allows_tf32():
        variant += problem_inference.TF32
    return list(plans.run(a, weights, epilogue, inputs, None, out_dtype, variant, extras))


def _at_hints(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    shape, strides = (
        [x.node.hint if isinstance(x, torch.SymInt) else x for x in sizes]
        for sizes in (value.shape, value.stride())
    )
    if None in (*shape, *strides):  # a size that depends on data
        shape, strides = [8 if x is None else x for x in shape], [1] * len(shape)
    return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")


def problem_of(call: Description) -> tuple[GemmProblem, list[Any]]:
    """At the sizes in hand, for tensors that may be fake, with its inputs in order."""
    inputs = {name: _at_hints(value) for name, value in call.inputs.items()}
    a, *weights = map(_at_hints, (call.a, *call.weights))
    rest = (None, call.out_dtype, call.variant, call.extras)
    problem = problem_inference.describe(a, weights, call.epilogue, inputs, *rest)
    named = (call.inputs[each.name] for each in problem.inputs[1 + len(weights) :])
    return problem, [call.a, *call.weights, *named]


def _fake_matrix_gemm(text: str, values: Tensors, numbers: Sequence[float]) -> list[torch.Tensor]:
    problem, inputs = problem_of(decode(text, values, numbers))
    shape = product_shape(problem, inputs)
    return [
        values[0].new_empty(result_shape(each.dims, shape), dtype=tensors.torch_dtype(each.dtype))
        for each in problem.outputs
        if each.dtype
    ]


def _no_gradient(_gradient: torch.Tensor) -> torch.Tensor:
    raise CantImplementError(NO_GRADIENT)


def _note_inputs(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.of_numbers = None if inputs[2] else []  # torch takes an empty list for one of tensors
    ctx.forms = [(each.shape, each.dtype) if each.requires_grad else None for each in inputs[1]]


def _backward(ctx: Any, gradients: Sequence[Any]) -> Any:
    """It is traced with the forward pass, and must fail only if it runs."""
    refusal = torch.ops.cutlass_templates.no_gradient(next(x for x in gradients if x is not None))
    found = [form and refusal.to(form[1]).expand(form[0]) for form in ctx.forms]
    return None, found, ctx.of_numbers


# A first call tunes, which cannot be done inside the memory pool of a CUDA graph.
_library.define(
    f"matrix_gemm{_SCHEMA}", tags=[torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe]
)
_library.impl("matrix_gemm", _matrix_gemm, "CompositeExplicitAutograd")
MATRIX_GEMM = torch.ops.cutlass_templates.matrix_gemm.default
torch.library.register_fake(MATRIX_GEMM, _fake_matrix_gemm)
torch.library.register_autograd(MATRIX_GEMM, _backward, setup_context=_note_inputs)

_library.define("no_gradient(Tensor gradient) -> Tensor")
_library.impl("no_gradient", _no_gradient, "CompositeExplicitAutograd")
torch.library.register_fake("cutlass_templates::no_gradient", lambda x: x.new_empty(()))

_library.define(f"gemm{_SCHEMA}")
_library.impl("gemm", _gemm, "CompositeImplicitAutograd")
GEMM = torch.ops.cutlass_templates.gemm.default
