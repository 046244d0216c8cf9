"""`ct.gemm` while Dynamo or torch.export traces it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.sparse import SparseSemiStructuredTensor

from cutlass_templates.codegen.caller import as_outputs
from cutlass_templates.direct import description, operators, problem_inference
from cutlass_templates.direct.problem_inference import Variant
from cutlass_templates.runtime.quantized_weight import QuantizedWeight, unwrapped


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, SparseSemiStructuredTensor)


def _takes(
    a: Any, b: Any, epilogue: Any, out: Any, inputs: Mapping[str, Any], extras: Mapping[str, Any]
) -> bool:
    weights = b if isinstance(b, list | tuple) else (b,)
    are_quantized = all(isinstance(each, QuantizedWeight) for each in weights) and not extras
    return (
        all(_is_dense(each) for each in (a, *extras.values(), *(as_outputs(out) or ())))
        and len(weights) > 0
        and (are_quantized or all(_is_dense(each) for each in weights))
        and (epilogue is None or isinstance(epilogue, str) or callable(epilogue))
        and all(_is_dense(x) or isinstance(x, int | float) for x in inputs.values())
        and not any(name in inputs for name in extras)
        and (out is None or "offsets" not in extras)  # rows of no group must keep their values
    )


def call(
    a: Any,
    b: Any,
    epilogue: Any,
    out: Any,
    out_dtype: Any,
    inputs: Mapping[str, Any],
    extras: Mapping[str, Any],
    variant: Variant,
) -> Any:
    """None for a call that must run outside the graph, where its faults are reported too."""
    if not _takes(a, b, epilogue, out, inputs, extras):
        return None
    weights, outs = b if isinstance(b, list | tuple) else (b,), as_outputs(out)
    if isinstance(weights[0], QuantizedWeight):
        weights, extras, form = unwrapped(a, weights)
        variant += ((problem_inference.QUANTIZED, form),)
    if callable(epilogue):
        epilogue = description.recorded(epilogue, len(weights), list(inputs))
    if outs is not None and out_dtype is None:
        out_dtype = [each.dtype for each in outs]
    values = {name: x if _is_dense(x) else float(x) for name, x in inputs.items()}
    values.update(extras)
    fields = (a, weights, epilogue, values, out_dtype, variant, list(extras))
    if not description.can_encode(fields):
        return None
    results = operators.GEMM(*description.encode(*fields))
    if outs is not None:
        operators.require_room(outs, results)
        with torch.no_grad():
            results = [each.copy_(result) for each, result in zip(outs, results, strict=True)]
    return results[0] if len(results) == 1 else tuple(results)
