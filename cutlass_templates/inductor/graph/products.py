"""The arguments of scaled, integer, grouped and sparse products, and sums, in one form."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from cutlass_templates.errors import CantImplementError, require
from cutlass_templates.inductor.fallback import require_worth_building, runs_hoppers_kernels
from cutlass_templates.inductor.graph import nodes, norms, quantized, semi_structured, shapes, sums
from cutlass_templates.inductor.graph.broadcast import Source
from cutlass_templates.inductor.graph.schemas import arguments
from cutlass_templates.runtime.cusparselt import has_whole_blocks
from cutlass_templates.runtime.tensors import layout_of
from cutlass_templates.spec.dtypes import DTYPES
from cutlass_templates.spec.formats import ALONG_K
from cutlass_templates.spec.launch import ceil_div
from cutlass_templates.spec.problem import TMA_ALIGNMENT_BYTES, GemmProblem
from cutlass_templates.spec.signature import SCALE_BLOCK

#: Values of `torch.nn.functional.ScalingType`.
_TENSOR_WISE, _ROW_WISE, _BLOCKS_1X128, _BLOCKS_128X128 = 0, 1, 4, 5


@dataclass(frozen=True)
class Extra:
    """One of a problem's `extras`."""

    node: Node
    is_transposed: bool = False
    #: The rows to take, where torch has padded them.
    rows: int | None = None


@dataclass(frozen=True)
class Product:
    """`alpha * (A @ B) * scales... + beta * bias`."""

    bias: Node | None = None
    alpha: Any = 1
    beta: Any = 1
    scales: tuple[Node | Source, ...] = ()
    extras: tuple[Extra, ...] = ()
    #: Those of the problem that the operands do not show.
    fields: tuple[tuple[str, Any], ...] = ()
    #: What is left to do of a norm that a pass has taken off A.
    norm: norms.Deferred | norms.RowNorm | None = None
    #: What the kernel takes in place of a quantised B.
    weight: quantized.Weight | None = None


def _shape(node: Node) -> tuple[int, ...]:
    return shapes.hints(nodes.value(node).shape)


def _with_blocks(gemm: Node, product: Product, a: Node, b: Extra) -> Product:
    (m, k), (_, n) = map(_shape, nodes.operands(gemm))
    depth, found = ceil_div(k, SCALE_BLOCK), _shape(b.node)
    found = found[::-1] if b.is_transposed else (b.rows or found[0], *found[1:])
    kinds: dict[tuple[int, ...], str] = {
        (depth, ceil_div(n, SCALE_BLOCK)): "128x128",
        (depth, n): "1x128",
    }
    require(
        _shape(a) == (m, depth) and found in kinds,
        "its scales are not for tensors, for rows, or for 1x128 blocks of A",
    )
    require(
        all(isinstance(size, int) for size in nodes.value(nodes.operands(gemm)[1]).shape),
        "it has block scales, and a symbolic N or K",
    )
    return replace(product, extras=(Extra(a), b), fields=(("block_scales", kinds[found]),))


def _scaled(gemm: Node, given: dict[str, Any], a: Node, b: Node) -> Product:
    require(all(nodes.value(x).dtype == torch.float32 for x in (a, b)), "its scales are not fp32")
    return Product(given["bias"], fields=(("fast_accum", bool(given["use_fast_accum"])),))


def _with_scales(gemm: Node, product: Product, a: Node, b: Node) -> Product | None:
    """None unless they are one for each tensor, or one for each row of A and column of B."""
    m, n = _shape(gemm)
    is_whole = [all(size == 1 for size in _shape(each)) for each in (a, b)]
    fits = (is_whole[0] or _shape(a) == (m, 1)) and (is_whole[1] or _shape(b) in ((1, n), (n,)))
    return replace(product, scales=(a, b)) if fits else None


def _scaled_mm(gemm: Node) -> Product:
    given = arguments(gemm)
    require(given["scale_result"] is None, "it has a scale_result")
    a, b = given["scale_a"], given["scale_b"]
    product = _scaled(gemm, given, a, b)
    return _with_scales(gemm, product, a, b) or _with_blocks(gemm, product, a, Extra(b))


def _scaled_mm_v2(gemm: Node) -> Product:
    given = arguments(gemm)
    recipes = (*given["recipe_a"], *given["recipe_b"])
    require(len(recipes) == 2, "it has two levels of scales")
    require(not any((*given["swizzle_a"], *given["swizzle_b"])), "its scales are swizzled")
    require(list(given["contraction_dim"]) in ([], [1, 0]), "it sums over other dimensions")
    (a,), (b,) = given["scale_a"], given["scale_b"]
    product = _scaled(gemm, given, a, b)
    if recipes == (_BLOCKS_1X128, _BLOCKS_1X128):
        return _with_blocks(gemm, product, a, Extra(b, is_transposed=True))
    if recipes == (_BLOCKS_1X128, _BLOCKS_128X128):
        return _with_blocks(gemm, product, a, Extra(b, rows=min(_shape(a)[-1], _shape(b)[0])))
    if set(recipes) <= {_TENSOR_WISE, _ROW_WISE} and (found := _with_scales(gemm, product, a, b)):
        return found
    raise CantImplementError(f"there is no kernel for the scaling recipes {recipes}")


def _grouped_mm(gemm: Node) -> Product:
    given = arguments(gemm)
    a, b = map(nodes.layout, nodes.operands(gemm))
    require(len(a[0]) == 2 and given["offs"] is not None, "its offsets cut neither M nor K")
    require(given["bias"] is None, "it is grouped, and has a bias")
    require(shapes.is_contiguous(nodes.value(gemm)), "the rows of its result are padded")
    fields: dict[str, Any] = {"grouped": True}
    if len(b[0]) == 2:
        require(layout_of(a[1], b[1]) == "cr", "its groups cut the K of a K-major operand")
        fields |= {"_grouping": (ALONG_K,), "batch": _shape(gemm)[0]}
    return Product(extras=(Extra(given["offs"]),), fields=tuple(fields.items()))


def _scaled_grouped_mm(gemm: Node) -> Product:
    given = arguments(gemm)
    require(nodes.has_row_groups(gemm), "its offsets do not cut M")
    require(given["scale_result"] is None, "it has a scale_result")
    a, b, product = given["scale_a"], given["scale_b"], _grouped_mm(gemm)
    fields = (*product.fields, *_scaled(gemm, given, a, b).fields)
    (m, n), groups = _shape(gemm), _shape(nodes.operands(gemm)[1])[0]
    require(
        (_shape(a), _shape(b)) == ((m,), (groups, n)), "its scales are not for rows and columns"
    )
    return replace(product, scales=(Source(a, "m", (-1, 1)), by_group(b)), fields=fields)


def by_group(table: Node) -> Source:
    """The input that has a row of `table` for each group."""
    require(isinstance(n := nodes.value(table).shape[1], int), "it is grouped, with a symbolic N")
    return Source(table, "n", (-1, 1, n))


_READERS = {
    "_scaled_mm": _scaled_mm,
    "_scaled_mm_v2": _scaled_mm_v2,
    "_grouped_mm": _grouped_mm,
    "_scaled_grouped_mm": _scaled_grouped_mm,
}


def product_of(gemm: Node) -> Product:
    """Raises CantImplementError for a form that we have no kernel for."""
    if reader := _READERS.get(nodes.op_name(gemm)):
        return reader(gemm)
    if sparse := semi_structured.linear(gemm):
        return Product(sparse.bias, fields=(("sparse", True), ("out_layout", sparse.out_layout)))
    bias: Any = gemm.args[0] if len(gemm.args) == 3 else None
    alpha, beta, norm = gemm.kwargs.get("alpha", 1), gemm.kwargs.get("beta", 1), norms.left_to(gemm)
    if weight := quantized.weight_of(gemm):
        own = (("_quantized", str(weight.quantization)),)
        return Product(bias, alpha, beta, fields=own, norm=norm, weight=weight)
    if total := sums.stood_for(gemm):
        pairs = [nodes.operands(each) for each in total.added]
        fields = {"_added_k": tuple(_shape(a)[-1] for a, _ in pairs), "_added_scale": total.scale}
        extras = tuple(Extra(operand) for pair in pairs for operand in pair)
        return Product(bias, alpha, beta, extras=extras, fields=tuple(fields.items()))
    gains = (Extra(norm.gain),) if isinstance(norm, norms.RowNorm) and norm.gain else ()
    return Product(bias, alpha, beta, extras=gains, norm=norm)


def can_pair(gemm: Node, other: Node) -> bool:
    """Whether one kernel could compute both products."""
    try:
        first, second = product_of(gemm), product_of(other)
    except CantImplementError:
        return False
    dtypes = {nodes.value(nodes.operands(each)[1]).dtype for each in (gemm, other)}
    is_alike = len({(x.fields, x.extras, x.norm) for x in (first, second)}) == len(dtypes) == 1
    return is_alike and "block_scales" not in dict(first.fields)


def _weight_layout(gemm: Node) -> shapes.Operand:
    """A sparse B counts as a dense one that is contiguous along K."""
    a, b = nodes.operands(gemm)
    if not semi_structured.linear(gemm):
        return nodes.layout(b)
    k, n = nodes.value(a).shape[-1], nodes.value(gemm).shape[-1]
    require(isinstance(k, int) and isinstance(n, int), "it is sparse, with a symbolic N or K")
    require(has_whole_blocks(k, n), "it is sparse, and N or K is no multiple of 64")
    require(_shape(b)[0] == n, "its packed weight does not have a row for each column")
    return (k, n), (1, k), 0


def quantized_problem(a: Node, weight: quantized.Weight, dtype: torch.dtype) -> GemmProblem:
    """Raises CantImplementError unless the kernel can read A and the codes in place."""
    own, ((words, n), strides, offset) = weight.quantization, weight.layout
    k = words * own.packing
    dense = (k, n), (1, k), 0
    if fault := own.size_fault({"n": n, "k": k}):
        raise CantImplementError(fault)
    problem = shapes.plain_problem(nodes.layout(a), dense, dtype, _quantized=str(own))
    starts = (x * DTYPES[own.stored_type].size_bytes for x in (strides[1] * (n > 1), offset))
    require(
        strides[0] == 1 and not any(x % TMA_ALIGNMENT_BYTES for x in starts),
        "its codes do not lie along K, in aligned rows",
    )
    require(runs_hoppers_kernels(problem, nodes.value(a).device), "only Hopper decodes weights")
    return problem


def plain_problem(gemm: Node) -> GemmProblem:
    a, b = nodes.operands(gemm)
    if weight := quantized.weight_of(gemm):
        return quantized_problem(a, weight, nodes.value(a).dtype)
    dtypes = (nodes.value(a).dtype, nodes.value(b).dtype)
    problem = shapes.plain_problem(
        nodes.layout(a), _weight_layout(gemm), *dtypes, **dict(product_of(gemm).fields)
    )
    require_worth_building(problem, nodes.value(gemm).device)
    is_narrow = DTYPES[problem.dtype].size_bytes == 1
    require(
        gemm.target not in nodes.DENSE_GEMMS or not is_narrow, f"it is a plain {problem.dtype} mm"
    )
    return problem
