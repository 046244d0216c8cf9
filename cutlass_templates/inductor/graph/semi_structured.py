"""The forms that `F.linear` with a semi-structured weight takes in a graph."""

from dataclasses import dataclass

from torch.fx import Node

from cutlass_templates import compat
from cutlass_templates.inductor.graph.schemas import arguments

_CUSPARSELT_MM = "aten::_cslt_sparse_mm"
#: Later versions of torch hide that call, and the padding of A, in this operator.
_WRAPPED_MM = "semi_structured::cusparselt_mm"
OPERATORS = (_CUSPARSELT_MM, _WRAPPED_MM)


@dataclass(frozen=True)
class Linear:
    a: Node
    #: cuSPARSELt's tensor, of n rows.
    packed: Node
    bias: Node | None
    out_layout: str


def _calls(node: Node, name: str) -> bool:
    return isinstance(node.target, compat.OpOverload) and node.target.name() == name


def _untransposed(node: Node) -> Node | None:
    is_transpose = _calls(node, "aten::permute") and node.args[1] in ([1, 0], (1, 0))
    return node.all_input_nodes[0] if is_transpose else None


def _of_cusparselt(call: Node, out_layout: str) -> Linear | None:
    given = arguments(call)
    is_plain = given["alpha"] is None and given["out_dtype"] is None
    is_tuned = given["alg_id"] != 0 or given["split_k"] != 1  # the user's own tuning
    a = _untransposed(given["dense_B"])
    if a is None or not is_plain or is_tuned or given["transpose_result"] != (out_layout == "r"):
        return None
    return Linear(a, given["compressed_A"], given["bias"], out_layout)


def linear(node: Node) -> Linear | None:
    """If the node holds the m x n result. It may be the transposition of cuSPARSELt's own."""
    if _calls(node, _WRAPPED_MM):
        given = arguments(node)
        is_linear = given.get("should_transpose_dense") and given.get("fuse_transpose")
        if is_linear and given.get("alg_id") == 0:
            return Linear(given["dense"], given["packed"], given["bias"], "r")
    elif _calls(node, _CUSPARSELT_MM):
        return _of_cusparselt(node, "r")
    elif (call := _untransposed(node)) and _calls(call, _CUSPARSELT_MM) and len(call.users) == 1:
        return _of_cusparselt(call, "c")
    return None
