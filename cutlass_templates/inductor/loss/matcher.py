"""Finds a linear layer that feeds a cross-entropy, in Dynamo's graph.

Only there are the forward pass and its gradient still one choice. Views are judged by the sizes and
strides of their results.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from cutlass_templates import compat
from cutlass_templates.errors import require
from cutlass_templates.inductor.graph import effects, shapes
from cutlass_templates.inductor.loss.head import KEPT_LOGITS, Head

_PRODUCTS = ("linear", "matmul", "mm")
_COPIES = ("to", "float", "type", "type_as", "bfloat16", "contiguous", "clone")
_SCALINGS = ("mul", "multiply", "truediv", "div", "divide", "true_divide")
RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
#: These select or reorder tokens, and do the same to a tensor whose vocabulary is 1.
VIEWS = ("getitem", "transpose", "permute", "movedim", "swapaxes")
_STEPS = (*_COPIES, *_SCALINGS, "tanh", *RESHAPES, *VIEWS)
_LOSS_PARAMETERS = (
    *("input", "target", "weight", "size_average", "ignore_index"),
    *("reduce", "reduction", "label_smoothing"),
)
_LOGITS_DTYPES = {torch.bfloat16: "bf16", torch.float32: "fp32"}


def value(node: Node) -> Any:
    return node.meta.get("example_value")


def name_of(node: object) -> str:
    """That of the method, or of torch's or Python's function. Any other node has none."""
    if not isinstance(node, Node) or "out" in node.kwargs:
        return ""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    is_known = any(getattr(home, name, None) is node.target for home in (F, torch, operator))
    return name if node.op == "call_function" and is_known else ""


def _arguments(node: Node, names: Sequence[str]) -> dict[str, Any]:
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def _source(node: Node) -> Node | None:
    """The tensor that a step works on."""
    return next((x for x in node.all_input_nodes if isinstance(value(x), torch.Tensor)), None)


@dataclass(frozen=True)
class Loss:
    """A call that picks one log-probability for each token."""

    node: Node
    #: The log_softmax, if that is a call of its own.
    softmax: Node | None
    labels: Node
    #: A gather gives the log-probabilities, which are the losses negated.
    reduction: str
    ignore_index: int


def _is_loss(node: Node) -> bool:
    if name_of(node) in ("nll_loss", "gather"):
        return name_of(_arguments(node, ("input",)).get("input")) == "log_softmax"
    return name_of(node) == "cross_entropy"


def _read_loss(node: Node) -> tuple[Loss, object]:
    """Also gives the dimension of the classes."""
    if name_of(node) == "gather":
        given = _arguments(node, ("input", "dim", "index"))
        # No index is ignored, and none can be this.
        return Loss(node, given["input"], given["index"], "gather", -(2**63)), given["dim"]
    given = _arguments(node, _LOSS_PARAMETERS)
    require(given.get("weight") is None, "its classes are weighted")
    require(not given.get("label_smoothing"), "its labels are smoothed")
    is_modern = given.get("size_average") is None and given.get("reduce") is None
    require(is_modern, "it uses size_average or reduce")
    require(type(given.get("ignore_index", -100)) is int, "its ignore_index is not a constant")
    softmax = given["input"] if name_of(node) == "nll_loss" else None
    reduction, ignored = given.get("reduction", "mean"), given.get("ignore_index", -100)
    require(reduction in ("mean", "sum", "none"), f"its reduction is {reduction!r}")
    return Loss(node, softmax, given["target"], reduction, ignored), 1


def _chain(loss: Node) -> list[Node]:
    """From the first node that is no step, to the logits that the loss reads."""
    first = _arguments(loss, ("input",))["input"]
    is_whole = name_of(loss) == "cross_entropy"
    chain = [first if is_whole else _arguments(first, ("input",))["input"]]
    while name_of(chain[0]) in _STEPS and (source := _source(chain[0])):
        chain.insert(0, source)
    return chain


def _factor(step: Node, source: Node) -> float:
    is_product = name_of(step) in ("mul", "multiply")
    left, right, *more = (*step.args, *step.kwargs.values())
    other = left if is_product and right is source else right
    is_number = type(other) in (int, float) and source in (left, right) and not more
    require(is_number and other, "its logits are scaled by something other than a constant")
    assert isinstance(other, int | float)
    return other if is_product else 1 / other


def _with_step(head: Head, step: Node, source: Node) -> Head:
    if name_of(step) == "tanh":
        require(head.cap is None, "its logits are capped twice")
        return replace(head, cap=1.0)
    factor = _factor(step, source)
    if head.cap is None:
        return replace(head, scale=head.scale * factor)
    return replace(head, cap=head.cap * factor)


def _next_axis(step: Node, source: Node, axis: int) -> int:
    """Where the classes lie after a step. Raises CantImplementError if they do not stay whole."""
    before, after = value(source), value(step)
    if name_of(step) in RESHAPES:
        is_last = axis == before.dim() - 1 and after.dim() > 0
        found = [after.dim() - 1] * (is_last and after.dtype == before.dtype)
    elif name_of(step) in VIEWS:
        is_view = sum(isinstance(value(x), torch.Tensor) for x in step.all_input_nodes) == 1
        require(is_view and _storage(before) == _storage(after), "its logits are picked by index")
        found = [i for i, x in enumerate(after.stride()) if shapes.equal(x, before.stride(axis))]
    else:
        is_widened = after.dtype in (before.dtype, torch.float32) and after.device == before.device
        require(is_widened, f"its logits are moved or cast to {after.dtype}")
        return axis
    whole = [i for i in found if shapes.equal(after.shape[i], before.shape[axis])]
    require(whole, "its loss does not read the whole vocabulary")
    return int(whole[0])


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def is_size_query(node: Node) -> bool:
    """It needs no values, so it keeps no computation alive."""
    is_shape = node.target is getattr and node.args[1] == "shape"
    return is_shape or name_of(node) in ("size", "numel", "dim")


@dataclass(frozen=True)
class Match:
    head: Head
    loss: Loss
    #: From the linear layer to the logits that the loss reads, each with its classes' dimension.
    chain: dict[Node, int]
    x: Node
    weight: Node
    bias: Node | None
    #: Whether the weight is (width, vocabulary).
    is_transposed: bool
    #: The logits that something else reads, and those readers.
    stored: Node | None
    readers: tuple[Node, ...]

    @property
    def product(self) -> Node:
        return next(iter(self.chain))

    @property
    def tokens(self) -> int:
        return shapes.hint(value(self.x).numel()) // self.head.width


def linear_operands(product: Node) -> tuple[Node, Node, Node | None]:
    require(product.op != "placeholder", "its logits come from another graph")
    require(name_of(product) in _PRODUCTS, f"its logits come from {product.name}, no linear layer")
    given = _arguments(product, ("input", "weight", "bias"))
    x, bias = given["input"], given.get("bias")
    weight = given.get("weight") or given.get("other") or given["mat2"]
    values = [value(each) for each in (product, x, weight, bias) if each]
    is_plain = all(type(x) is compat.FakeTensor and x.layout == torch.strided for x in values)
    require(is_plain, "its head has a tensor subclass or a sparse tensor")
    require(values[0].dtype == torch.bfloat16, "its head is not computed in bf16")
    is_matrix = values[1].dim() >= 2 and values[2].dim() == 2
    has_vector = bias is None or shapes.same_shape(values[3].shape, values[0].shape[-1:])
    require(is_matrix and has_vector, "its head is not a matrix and a vector")
    # A symbolic size gets a guard. One that is a batch, as in a contrastive loss, must stay free.
    inputs = map(value, product.graph.find_nodes(op="placeholder"))
    strided = (x for x in inputs if type(x) is compat.FakeTensor and x.layout == torch.strided)
    is_input = _storage(values[2]) in map(_storage, strided)
    is_fixed = all(isinstance(size, int) for size in values[2].shape)
    require(is_input or is_fixed, "its number of classes may change")
    return x, weight, bias


def _other_readers(chain: Sequence[Node], loss: Loss) -> tuple[Node | None, tuple[Node, ...]]:
    """The kernel can store one form of the logits: all of them, after their last scaling."""
    own = {*chain, loss.softmax, loss.node}
    readers = {
        node: others
        for node in (*chain, *filter(None, [loss.softmax]))
        if (others := tuple(x for x in node.users if x not in own and not is_size_query(x)))
    }
    if not readers:
        return None, ()
    (stored, others), *more = readers.items()
    require(
        stored is not loss.softmax and not more, "its log-probabilities or logits are read again"
    )
    at = chain.index(stored)
    is_whole = not any(name_of(x) in VIEWS for x in chain[: at + 1])
    is_whole = is_whole and shapes.is_contiguous(value(stored))
    is_final = not any(name_of(x) in (*_SCALINGS, "tanh") for x in chain[at + 1 :])
    require(is_whole and is_final, "a part or an earlier form of its logits is read again")
    for reader in (x for x in others if x.op != "output"):
        results = [x for x in compat.pytree.tree_leaves(value(reader)) if torch.is_tensor(x)]
        needs_gradient = not results or any(x.requires_grad for x in results)
        require(not needs_gradient, f"{reader.name} reads its logits too, with a gradient")
        require(reader > loss.node, f"{reader.name} reads its logits before the loss does")
    return stored, others


def require_untouched(product: Node, last: Node, operands: Sequence[Node]) -> None:
    """The product's operands are read again at `last`, so nothing may write to them meanwhile."""
    storages = {_storage(value(each)) for each in operands}

    def is_operand(node: Node) -> bool:
        found = (x for x in compat.pytree.tree_leaves(value(node)) if type(x) is compat.FakeTensor)
        return any(x.layout == torch.strided and _storage(x) in storages for x in found)

    node = product
    require(effects.placement(node) == effects.placement(last), "it changes streams")
    while (node := node.next) is not last:
        require(not str(node.target).startswith("streams."), "it changes streams")
        # torch's functions return what they write to, or nothing.
        only_reads = name_of(node) and value(node) is not None and not is_operand(node)
        is_alias = name_of(node) in (*_STEPS, "detach")
        if not (only_reads or is_alias or is_size_query(node)):
            is_apart = not any(map(is_operand, node.all_input_nodes))
            require(is_apart, f"{node.name} may change an operand of its head before the loss")


def match(node: Node) -> Match:
    """Raises CantImplementError, with the reason, for a loss that we do not cover."""
    nodes = _chain(node)
    x, weight, bias = linear_operands(nodes[0])
    loss, loss_axis = _read_loss(node)
    width, vocabulary = value(x).shape[-1], value(nodes[0]).shape[-1]
    head = Head(vocabulary=shapes.hint(vocabulary), width=shapes.hint(width), has_bias=bool(bias))
    chain = {nodes[0]: value(nodes[0]).dim() - 1}
    for source, step in itertools.pairwise(nodes):
        if name_of(step) in (*_SCALINGS, "tanh"):
            head = _with_step(head, step, source)
        chain[step] = _next_axis(step, source, chain[source])

    logits, labels, axis = value(nodes[-1]), value(loss.labels), chain[nodes[-1]]
    axes = [loss_axis, *[_arguments(x, ("input", "dim")).get("dim") for x in [loss.softmax] if x]]
    is_over_classes = all(x in (axis, axis - logits.dim()) for x in axes)
    require(is_over_classes and logits.dim() > 1, "its softmax is not over the vocabulary")
    wanted = [*logits.shape[:axis], *[1] * (loss.reduction == "gather"), *logits.shape[axis + 1 :]]
    is_one_each = shapes.hints(labels.shape) == shapes.hints(wanted) and labels.dim() == len(wanted)
    is_index = type(labels) is compat.FakeTensor and labels.dtype == torch.int64
    require(is_index and is_one_each, "its labels are not one int64 for each token")
    require(value(node).dtype in _LOGITS_DTYPES, f"its loss is in {value(node).dtype}")

    stored, readers = _other_readers(nodes, loss)
    operands = [each for each in (x, weight, bias) if each]
    require_untouched(nodes[0], loss.node, operands)
    trains = [
        value(node).requires_grad and y is not None and value(y).requires_grad
        for y in (x, weight, bias)
    ]
    is_returned = stored and value(stored).requires_grad
    require(not is_returned or any(trains), "its logits have a gradient, and its loss has none")
    head = replace(
        head,
        ignore_index=loss.ignore_index,
        is_summed=loss.reduction in ("mean", "sum"),
        trains=tuple(trains),
        recomputes=not stored and shapes.hint(value(nodes[0]).numel()) > KEPT_LOGITS,
        logits_dtype=_LOGITS_DTYPES[value(stored).dtype] if stored else None,
    )
    head.require_kernel()
    tokens = shapes.hint(value(x).numel()) // head.width
    head = replace(head, defers=head.gains_by_deferring(tokens, value(weight).dtype))
    return Match(head, loss, chain, x, weight, bias, name_of(nodes[0]) != "linear", stored, readers)


def losses_in(graph: torch.fx.Graph) -> Iterator[Node]:
    return filter(_is_loss, graph.nodes)
