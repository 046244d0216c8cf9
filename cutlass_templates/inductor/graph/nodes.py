"""What the matcher needs to know about single nodes of a post-grad FX graph."""

import copy
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from cutlass_templates import compat
from cutlass_templates.codegen.torch_ops import TORCH_OPS
from cutlass_templates.compat import disable_current_modes
from cutlass_templates.inductor.graph import effects, semi_structured, shapes
from cutlass_templates.runtime.tensors import is_fp8, layout_of

aten = torch.ops.aten

#: Their operands are their last two arguments. Those of the others are their first two.
DENSE_GEMMS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
GROUPED_GEMMS = (compat.GROUPED_MM, compat.SCALED_GROUPED_MM)
GEMMS = (
    *DENSE_GEMMS,
    *GROUPED_GEMMS,
    compat.SCALED_MM,
    compat.SCALED_MM_V2,
    compat.INT_MM,
    compat.INT4_MM,
)
#: These take fewer heads of K and V than of Q. The memory-efficient one does not.
GROUPED_QUERY_ATTENTIONS = [compat.CUDNN_ATTENTION, compat.FLASH_ATTENTION]
#: These take a bias. Each has its backward operator.
BIASED_ATTENTIONS = {
    compat.CUDNN_ATTENTION: compat.CUDNN_BACKWARD,
    compat.EFFICIENT_ATTENTION: compat.EFFICIENT_BACKWARD,
}
LOOKUPS = (aten.index.Tensor, aten.gather.default)
CONVERT = torch.ops.prims.convert_element_type.default
REDUCTIONS = ("sum", "mean", "var_mean", "amax", "amin", "prepare_softmax_online")
#: Inductor stores a value before it has inlined this many operations.
_MAX_KERNEL_DEPTH = 48
_INHERITED = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "custom")
#: Marks, in its meta, an mm that the baseline runs as a sum. See `passes.gemv`.
WAS_A_SUM = "cutlass_templates_was_a_sum"
#: In a GEMM's meta, the zeros that the baseline adds to its M and its N. See `passes.padding`.
PADDING = "cutlass_templates_padding"
#: What may follow an integer product. In torch too, they convert it to floating point.
_DEQUANTISERS = ("convert_element_type", "mul", "div", "add", "sub")
RESHAPES = (aten.reshape.default, aten.view.default, compat.UNSAFE_VIEW)
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
#: The types that an epilogue can compute and store. fp64 needs an fp64 product.
VALUE_DTYPES = (torch.float64, *FLOATS, torch.bool)
#: The types that it can read, since it holds all their values.
INPUT_DTYPES = (*VALUE_DTYPES, torch.int8, torch.uint8, torch.int16)


def value(node: Node) -> Any:
    """The fake tensor that a node yields, if it yields one."""
    found = node.meta.get("val")
    return found if isinstance(found, torch.Tensor) else None


def is_gemm(node: Node) -> bool:
    return (node.target in GEMMS or bool(semi_structured.linear(node))) and value(node) is not None


def gemms_in(graph: Graph) -> Iterator[Node]:
    """Those that are there now, less any that a rewrite has undone when their turn comes."""
    found = [node for node in graph.nodes if is_gemm(node)]
    return (node for node in found if not compat.is_erased(node) and is_gemm(node))


def is_transposed_gemm(node: Node) -> bool:
    """Whether it is a GEMM whose result is column-major."""
    sparse = semi_structured.linear(node)
    return sparse is not None and sparse.out_layout == "c"


def has_row_groups(gemm: Node) -> bool:
    return gemm.target in GROUPED_GEMMS and [value(x).dim() for x in operands(gemm)] == [2, 3]


def copy_of(graph: Graph) -> Graph:
    copied = Graph()
    copied.output(copied.graph_copy(graph, {}))
    return copied


def op_name(node: Node) -> str:
    return aten_name(node.target)


@cache
def _name(target: compat.OpOverload) -> str:
    return str(target.overloadpacket.__name__) if target.namespace in ("aten", "prims") else ""


def aten_name(target: Any) -> str:
    return _name(target) if isinstance(target, compat.OpOverload) else ""


def is_reshape(node: Node) -> bool:
    return node.target in RESHAPES


def is_view(node: Node) -> bool:
    """A part of a list counts too, as those of a split do."""
    is_part = node.target is operator.getitem
    return is_part or is_reshape(node) or getattr(node.target, "is_view", False)


def has_strided_reader(node: Node) -> bool:
    """Whether an `as_strided` reads it or a view of it, and so depends on its layout."""
    readers = (user for view in reached([node], is_view) for user in view.users)
    return any("as_strided" in op_name(each) for each in readers)


def is_reduction(node: Node) -> bool:
    return op_name(node) in REDUCTIONS or node.target is aten.max.default


def is_pointwise(node: Node, products: Collection[Node] = ()) -> bool:
    """Whether the node is an operation of the epilogue language, on types that it has.

    The nodes in `products` may be int32. A cast to fp8 passes, and nothing that reads one does.
    """
    if op_name(node) not in TORCH_OPS or (result := value(node)) is None:
        return False
    name = op_name(node)

    def is_readable(source: Node) -> bool:
        if (found := value(source)) is None or found.device != result.device:
            return False
        is_sum = found.dtype == torch.int32 and source in products and name in _DEQUANTISERS
        return is_sum or found.dtype in INPUT_DTYPES

    is_storable = result.dtype in VALUE_DTYPES or (
        is_fp8(result) and name == "convert_element_type"
    )
    return is_storable and all(map(is_readable, node.all_input_nodes))


def is_widening(node: Node) -> bool:
    return (
        op_name(node) == "convert_element_type"
        and is_pointwise(node)
        and value(node).dtype == torch.float32
        and not touches_fp64(node)
    )


def touches_fp64(node: Node) -> bool:
    found = (value(each) for each in (node, *node.all_input_nodes))
    return any(x is not None and x.dtype == torch.float64 for x in found)


def rounded(number: float, dtype: torch.dtype) -> float:
    with disable_current_modes():
        return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype))


def constant(node: Node) -> float | None:
    """The number that fills the node's tensor, if one does."""
    if node.target is aten.full.default and isinstance(number := node.args[1], int | float):
        return rounded(number, value(node).dtype)
    return None


def origin(node: Node) -> str:
    """The name of the ATen operator that the node is, or was decomposed from."""
    return str(node.meta.get("original_aten")).removeprefix("aten.").partition(".")[0]


def is_elementwise(node: Node) -> bool:
    """Any pointwise operation, whether or not an epilogue can hold it."""
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target is CONVERT


def reached(starts: Iterable[Node], follows: Callable[[Node], bool]) -> list[Node]:
    """These nodes, and each reader that it `follows` from them or from another such reader."""
    found = list(starts)
    seen = set(found)
    for node in found:
        readers = [user for user in node.users if user not in seen and follows(user)]
        seen.update(readers)
        found += readers
    return found


def downstream(node: Node, passes: Callable[[Node], bool]) -> Iterator[Node]:
    """The node's readers, and on through those that it `passes`, as far as one kernel reaches."""
    level, seen = [node], {node}
    for _ in range(_MAX_KERNEL_DEPTH):
        readers = dict.fromkeys(user for each in level for user in each.users if user not in seen)
        yield from readers
        seen.update(readers)
        if not (level := list(filter(passes, readers))):
            return


def add_node(graph: Graph, like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node on the stream of `like`, with the fake value that Inductor expects it to have."""
    node = graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = map_arg((args, kwargs), lambda each: each.meta["val"])
    with value(like).fake_mode:
        node.meta["val"] = target(*fake_args, **fake_kwargs)
    node.meta |= {key: copy.copy(like.meta[key]) for key in _INHERITED if key in like.meta}
    return node


def is_fusible_by_inductor(node: Node) -> bool:
    """Whether Inductor could compute this node's input inside the node's own kernel."""
    if is_reshape(node) or node.target in (aten.permute.default, aten.expand.default):
        return all(map(is_fusible_by_inductor, node.users))
    return is_elementwise(node) or is_pointwise(node) or is_reduction(node)


def erase_from(last: Iterable[Node], may_go: Callable[[Node], bool]) -> None:
    """Each of these that nothing reads, and then each node that only went into them."""
    waiting = deque(sorted(last, reverse=True))
    while waiting:
        node = waiting.popleft()
        if not node.users and not compat.is_erased(node) and may_go(node):
            waiting += node.all_input_nodes
            node.graph.erase_node(node)


def erase_unused(replaced: Iterable[Node], with_all_producers: bool = False) -> None:
    """These nodes, and then the pointwise producers and the views that only they read."""
    known = set(replaced)

    def is_ours(node: Node) -> bool:
        is_sparse = op_name(node) == "_cslt_sparse_mm"
        if with_all_producers and is_pure_tensor(node):
            return True
        return node in known or is_pointwise(node) or is_view(node) or is_sparse

    erase_from(known, is_ours)


def is_pure_tensor(node: Node) -> bool:
    return node.op == "call_function" and not effects.has_effect(node) and value(node) is not None


def operands(gemm: Node) -> tuple[Node, Node]:
    """A sparse B, and that of torch's int4 operator, is packed, so its shape says nothing."""
    if sparse := semi_structured.linear(gemm):
        return sparse.a, sparse.packed
    a, b = gemm.args[-2:] if gemm.target in DENSE_GEMMS else gemm.args[:2]
    assert isinstance(a, Node) and isinstance(b, Node)
    return a, b


def symbolic_sizes(gemm: Node) -> frozenset[str]:
    """The sizes that may differ in later calls."""
    a, n = value(operands(gemm)[0]), value(gemm).shape[-1]
    sizes = {"batch": (1, *a.shape)[-3], "m": a.shape[-2], "n": n, "k": a.shape[-1]}
    return frozenset(name for name, size in sizes.items() if not isinstance(size, int))


def without_reshapes(node: Node) -> Node:
    while is_reshape(node):
        node = node.all_input_nodes[0]
    return node


def without_views(node: Node) -> Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def sharing_operand(gemm: Node, side: int) -> Iterator[Node]:
    """The other GEMMs whose A (side 0) or B (side 1) is this one's, through any reshapes."""
    own = operands(gemm)[side]
    for view in reached([without_reshapes(own)], is_reshape):
        if view is own or shapes.same_shape(value(view).shape, value(own).shape):
            others = (user for user in view.users if user is not gemm and user.target in GEMMS)
            yield from (other for other in others if operands(other)[side] is view)


def layout(node: Node) -> shapes.Operand:
    tensor = value(node)
    return (
        shapes.hints(tensor.shape),
        shapes.hints(tensor.stride()),
        shapes.hint(tensor.storage_offset()),
    )


def title(gemm: Node) -> str:
    """Sizes, type and layout, for any GEMM at all. A convolution has its result's shape."""
    if gemm.target is aten.convolution.default:
        return f"{shapes.shape_text(value(gemm).shape)} convolution"
    a, b = map(value, operands(gemm))
    if gemm.target is compat.INT4_MM:
        sizes = shapes.shape_text((*value(gemm).shape, a.shape[-1]))
        return f"{sizes} {shapes.dtype_text(a.dtype)}xint4 rc"
    is_sparse, is_grouped = bool(semi_structured.linear(gemm)), gemm.target in GROUPED_GEMMS
    b = b.T if is_sparse else b
    groups = (b.shape[:-2] or value(gemm).shape[:-2]) if is_grouped and a.dim() == 2 else ()
    sizes = shapes.shape_text((*groups, *a.shape[:-1], b.shape[-1], a.shape[-1]))
    types = "x".join(dict.fromkeys(shapes.dtype_text(x.dtype) for x in (a, b)))
    strides = [[1 if shapes.equal(step, 1) else 0 for step in x.stride()] for x in (a, b)]
    layout = layout_of(*strides) + " sparse" * is_sparse + " grouped" * is_grouped
    return f"{sizes} {types} {layout}"
