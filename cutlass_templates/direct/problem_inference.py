"""Infers a `GemmProblem` from the arguments of a call."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.sparse import SparseSemiStructuredTensor

from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.runtime import driver, tensors
from cutlass_templates.runtime.formats import quantized
from cutlass_templates.runtime.program import Outputs
from cutlass_templates.runtime.quantized_weight import QuantizedWeight
from cutlass_templates.runtime.sparse import SparseWeight
from cutlass_templates.spec.dtypes import FP8
from cutlass_templates.spec.epilogue.expression import parse
from cutlass_templates.spec.epilogue.ir import Epilogue
from cutlass_templates.spec.formats import ALONG_K
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.spec.quantization import Quantization

#: Fields of the problem that no tensor shows.
Variant = tuple[tuple[str, Any], ...]
TF32: Variant = (("dtype", "tf32"),)
QUANTIZED = "_quantized"


def graph_of(epilogue: str | None) -> Epilogue:
    return parse((epilogue or "").strip() or "acc")


def check_operands(
    a: torch.Tensor, weights: Sequence[Any], epilogue: str | None, is_quantized: bool
) -> None:
    if len(weights) != len(graph_of(epilogue).products):
        raise InvalidInputError(
            "b must be one tensor for an epilogue of `acc`, and a pair for one of `gate` and `up`"
        )
    for weight in () if is_quantized else weights:
        if isinstance(weight, QuantizedWeight):
            raise InvalidInputError("both weights of a gated pair must have one quantised format")
        if not isinstance(weight, SparseWeight | SparseSemiStructuredTensor):
            tensors.require_tensor("b", weight)
        elif len(weights) > 1:
            raise CantImplementError("the sparse kernel cannot multiply a gated pair")
        if weight.dtype != a.dtype and not (tensors.is_fp8(a) and tensors.is_fp8(weight)):
            raise InvalidInputError(
                f"a and b must have one dtype, but a is {a.dtype} and b is {weight.dtype}"
            )


def check_output_count(outs: Sequence[torch.Tensor], graph: Epilogue) -> None:
    if len(outs) != len(graph.outputs):
        raise InvalidInputError(f"out has {len(outs)} tensor(s), not one for each result")


def _operand_form(a: torch.Tensor, b: Any, dtype: str) -> dict[str, Any]:
    """Whatever does not lie as the problem says is copied."""
    if isinstance(b, SparseWeight):
        return {"layout": tensors.layout_of(a.stride(), (1, 0)), "sparse": True}
    if dtype in (*FP8, "int8", "tf32"):
        return {"layout": "rc", "b_dtype": tensors.dtype_of("b", b).name if dtype in FP8 else None}
    layout = tensors.layout_of(a.stride(), b.stride())
    found = tensors.operand_alignments(layout, a.itemsize, *((x.shape, x.stride()) for x in (a, b)))
    if a.itemsize == 4 or None in found:  # fp32 is loaded a value at a time
        return {"layout": layout}
    return {"layout": layout, "operand_alignment": min(filter(None, found))}


def _block_scales(b_blocks: Any, n: int) -> str:
    return "1x128" if tensors.require_tensor("b_blocks", b_blocks).shape[-1:] == (n,) else "128x128"


def describe(
    a: torch.Tensor,
    weights: Sequence[Any],
    epilogue: str | None,
    inputs: Mapping[str, Any],
    outs: Outputs,
    out_dtype: Any,
    variant: Variant,
    extras: Collection[str],
) -> GemmProblem:
    graph = graph_of(epilogue)
    gains = [graph.norm.gain] if graph.norm and graph.norm.gain else []
    names = [*(each.name for each in graph.inputs), *gains]
    if missing := [name for name in names if name not in inputs]:
        raise InvalidInputError(f"the epilogue uses `{missing[0]}`, but no value is given for it")
    if unused := [name for name in inputs if name not in (*names, *extras)]:
        raise InvalidInputError(f"`{unused[0]}` is given, but the epilogue does not use it")
    if outs is not None and out_dtype is None:
        check_output_count(outs, graph_of(epilogue))
        out_dtype = [tensors.dtype_of("out", tensors.require_tensor("out", x)).name for x in outs]
    if form := dict(variant).get(QUANTIZED):
        sizes = quantized.product_sizes(Quantization.parse(form), a, weights[0])
    else:
        sizes = tensors.product_sizes(a, weights[0])
    fields: dict[str, Any] = {"dtype": tensors.dtype_of("a", a).name, **dict(variant)}
    if "indices" in extras:
        sizes["m"] = tensors.require_tensor("indices", inputs["indices"]).numel()
    elif "offsets" in extras and weights[0].dim() == 2:
        groups = tensors.require_tensor("offsets", inputs["offsets"]).numel()
        sizes["batch"], fields["_grouping"] = groups, (ALONG_K,)
    if fields["dtype"] == "tf32":
        tensors.require_on_gpu("a", a, a.device)
        if driver.describe(a.device.index).capability != 90:
            fields["dtype"] = "fp32"  # TF32 is allowed, not asked for
    fields |= sizes | ({} if form else _operand_form(a, weights[0], fields["dtype"]))
    if "b_blocks" in extras:
        fields["block_scales"] = _block_scales(inputs["b_blocks"], sizes["n"])
    input_dtypes = {
        name: tensors.dtype_of(name, value).name
        for name, value in inputs.items()
        if isinstance(value, torch.Tensor) and name not in (*extras, *gains)
    }
    problem = GemmProblem(
        **fields, epilogue=epilogue, out_dtype=out_dtype, input_dtypes=input_dtypes
    )
    return problem.with_usual_types()
