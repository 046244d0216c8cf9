"""Finds products that are only added to one another, and reads their sum as a linear form."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Node

from cutlass_templates.inductor.graph import nodes, quantized, shapes
from cutlass_templates.inductor.graph.nodes import aten

#: In the meta of the GEMM that stands for a whole `Sum`, while the matcher looks at it.
STANDS_FOR = "cutlass_templates_stands_for"
#: These bound the search: the steps from a product to its sum, and the nodes that are looked at.
_MAX_STEPS = 32
_MAX_VISITS = 128
_SIGNS = {aten.add.Tensor: 1, aten.sub.Tensor: -1}


class Term(NamedTuple):
    node: Node
    scale: float


@dataclass(frozen=True)
class Sum:
    """`first + scale * (added...) + biases... + others...`"""

    first: Node
    added: tuple[Node, ...]
    scale: float
    #: Those of the GEMMs themselves.
    biases: tuple[Term, ...]
    #: Each other tensor, with the node that adds it.
    others: tuple[tuple[Term, Node], ...]
    #: In the graph's order. Nothing else reads any but the last, which is the sum.
    members: tuple[Node, ...]

    @property
    def gemms(self) -> list[Node]:
        return sorted([self.first, *self.added])


def stood_for(gemm: Node) -> Sum | None:
    found: Sum | None = gemm.meta.get(STANDS_FOR)
    return found


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _factor(node: Node, name: str) -> float:
    """Its `alpha` or `beta`. NaN for one that is symbolic."""
    value: Any = node.kwargs.get(name, 1)
    return float(value) if _is_number(value) else math.nan


def _is_product(node: Node) -> bool:
    """With a `beta` of 0, even a NaN in the bias is ignored, which no sum would do."""
    factors = (_factor(node, name) for name in ("alpha", "beta"))
    is_dense = node.target in nodes.DENSE_GEMMS and not quantized.is_quantized(node)
    return is_dense and all(abs(each) > 0 for each in factors)


def _terms(node: Node) -> list[Term]:
    """What the node adds up, beside any product of its own. Empty unless it is linear."""
    found: list[tuple[Any, Any]] = []
    if nodes.value(node) is None or nodes.value(node).dtype not in nodes.FLOATS:
        return []
    if nodes.is_reshape(node) or nodes.is_widening(node):
        found = [(node.args[0], 1)]
    elif node.target is aten.neg.default:
        found = [(node.args[0], -1)]
    elif node.target in (aten.mul.Tensor, aten.mul.Scalar):
        found = [(node.args[0], node.args[1])]
    elif node.target in _SIGNS:
        found = [(node.args[0], 1), (node.args[1], _SIGNS[node.target] * _factor(node, "alpha"))]
    elif _is_product(node) and len(node.args) == 3:
        found = [(node.args[0], _factor(node, "beta"))]
    found = [(x, scale) for x, scale in found if x != 0]  # Python's `sum` starts from 0
    are_tensors = all(isinstance(x, Node) and nodes.value(x) is not None for x, _ in found)
    is_linear = are_tensors and all(_is_number(scale) for _, scale in found)
    return [Term(*each) for each in found] if is_linear else []


def _reader(node: Node) -> Term | None:
    """Its only reader, if that takes it as one term with no broadcast, and the factor."""
    if len(node.users) != 1:
        return None
    (user,) = node.users
    scales = [each.scale for each in _terms(user) if each.node is node]
    if len(scales) != 1 or (nodes.is_gemm(user) and node in nodes.operands(user)):
        return None
    is_whole = shapes.same_shape(nodes.value(node).shape, nodes.value(user).shape)
    return Term(user, scales[0]) if is_whole or nodes.is_reshape(user) else None


def _path(gemm: Node) -> dict[Node, float]:
    """The GEMM and the sums that it goes into, each with the factor that its result has there."""
    path, node = {gemm: 1.0}, gemm
    while len(path) < _MAX_STEPS and (reader := _reader(node)):
        path[reader.node], node = path[node] * reader.scale, reader.node
    return path


def partners(gemm: Node) -> list[Node]:
    """The other products that go into a sum with this one, in the graph's order."""
    if not _is_product(gemm):
        return []
    waiting = list(_path(gemm))
    seen = set(waiting)
    for node in itertools.islice(waiting, _MAX_VISITS):
        found = [x.node for x in _terms(node) if x.node not in seen and _reader(x.node)]
        seen.update(found)
        waiting += found
    return sorted(x for x in waiting[1:] if _is_product(x))


def _depth(gemm: Node) -> int:
    return shapes.hint(nodes.value(nodes.operands(gemm)[0]).shape[-1])


def sum_of(gemms: Sequence[Node]) -> Sum | None:
    """None unless one product has no scale, and the others all have the same."""
    paths = {gemm: _path(gemm) for gemm in gemms}
    root = next((x for x in paths[gemms[0]] if all(x in path for path in paths.values())), None)
    if root is None:
        return None
    # The factor that each node's value has in the sum.
    factors = {root: 1.0}
    for path in paths.values():
        for node in reversed([each for each in path if each < root]):
            reader = _reader(node)
            assert reader
            factors[node] = factors[reader.node] * reader.scale
    if any(nodes.is_gemm(node) and node not in gemms for node in factors):
        return None

    scales = {gemm: factors[gemm] * _factor(gemm, "alpha") for gemm in gemms}
    first = max((gemm for gemm in gemms if scales[gemm] == 1), key=_depth, default=None)
    added = tuple(gemm for gemm in gemms if gemm is not first)
    if first is None or len({scales[gemm] for gemm in added}) > 1:
        return None
    ordered = tuple(sorted(factors))
    rest = [
        (Term(term.node, term.scale * factors[node]), node)
        for node in ordered
        for term in _terms(node)
        if term.node not in factors
    ]
    biases = tuple(term for term, node in rest if node in gemms)
    others = tuple((term, node) for term, node in rest if node not in gemms)
    return Sum(first, added, scales[added[0]], biases, others, ordered)


def _values(node: Node) -> int:
    return shapes.hint(nodes.value(node).numel())


def _producers(gemm: Node, after: Node) -> Iterator[Node]:
    """The nodes that go into its operands, as far back as `after`."""
    waiting = [x for x in nodes.operands(gemm) if x > after]
    seen = set(waiting)
    for node in itertools.islice(waiting, _MAX_VISITS):
        yield node
        found = [x for x in node.all_input_nodes if x > after and x not in seen]
        seen.update(found)
        waiting += found


def would_hold_memory(earlier: Collection[Node], gemm: Node) -> bool:
    """Whether waiting for `gemm` would keep large operands alive through other large GEMMs.

    A loss in chunks, or a weight that layers share, frees each product's operands before it
    computes the next. LoRA's A has a thin result, and does not count.
    """
    operands = {x for each in earlier for x in nodes.operands(each)}
    held = sum(_values(x) for x in operands if nodes.without_views(x).op == "call_function")
    between = filter(nodes.is_gemm, _producers(gemm, min(earlier)))
    return held > _values(gemm) and any(4 * _values(x) > _values(gemm) for x in between)
