"""Cuts a rewrite's nodes out of the graph for timing, with the neighbours that Inductor would fuse.

The baseline does an epilogue's work inside the kernels around it, often for free. Both sides of
the comparison therefore run those kernels too. A kernel that would be the same on both sides is
left out, as it would only cost a compilation and add noise.
"""

import heapq
import itertools
import operator
from collections.abc import Collection, Iterable
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from cutlass_templates.compat import pytree
from cutlass_templates.inductor.autotune import subgraph_text
from cutlass_templates.inductor.autotune.subgraph import Subgraph, structured_inputs
from cutlass_templates.inductor.graph import effects, nodes, rounding, routing, shapes
from cutlass_templates.inductor.passes import padding
from cutlass_templates.inductor.passes.rewrite import Op, Rewrite, fake_value

#: Inductor puts no more than this many operations into one kernel.
_MAX_NEIGHBOURS = 64
#: Bounds each search, so that extraction stays linear in the size of the graph.
_MAX_VISITS = 1024
#: From a draw to its mask: a cast, a comparison, and perhaps a scale and some views.
_MAX_MASK_STEPS = 8
#: A view is followed to its base unless the base has this many times its values.
_MAX_BASE_RATIO = 4


class _Cut:
    """The nodes that are timed."""

    def __init__(self, rewrite: Rewrite) -> None:
        self._gemm = rewrite.gemms[0]
        last = max(rewrite.subgraph)
        views = nodes.reached(rewrite.subgraph, lambda x: x < last and nodes.is_view(x))
        self.inside = {*views, *rewrite.results}
        self._add_absorbed({*map(nodes.without_views, rewrite.sources)})
        for source in rewrite.sources:
            if self._is_never_stored(source) or self._is_mask(source):
                self._add_kernel_of(source)
        products = {x for x in rewrite.results if nodes.is_gemm(nodes.without_views(x))}
        self.inside.update(self._readers({*rewrite.results, *rewrite.recomputed} - products))
        # Both sides store a bare product. Only a Triton template's epilogue can avoid that.
        # But with no padding of N, its readers meet other strides.
        _, columns = self._gemm.meta.get(nodes.PADDING, (0, 0))
        if not any(map(nodes.is_reduction, readers := self._readers(products))) or columns:
            self.inside.update(readers)
        structured = (structured_inputs(x.task, x.inputs).values() for x in rewrite.calls)
        # Indices are drawn to span their table, so both must be inputs.
        lookups = filter(None, map(routing.looked_up, rewrite.subgraph))
        self._add_producers({*itertools.chain(*structured, *lookups)})

    def _can_fuse(self, node: Node) -> bool:
        return self._can_time(node) and effects.are_together([node, self._gemm])

    def _can_time(self, node: Node) -> bool:
        if node.op != "call_function" or not subgraph_text.is_neighbour_op(node.target):
            return False
        found = [pytree.tree_leaves(x.meta.get("val")) for x in (node, *node.all_input_nodes)]
        device = nodes.value(self._gemm).device
        return (
            all(getattr(result, "device", None) == device for result in found[0])
            and all(map(subgraph_text.is_known, itertools.chain(*found)))
            and effects.can_repeat(node, self._gemm)
        )

    def _add_absorbed(self, bases: Collection[Node]) -> None:
        """What lies between the tensors that the replacement reads and the nodes it replaces."""
        waiting = list(self.inside)
        for node in waiting:
            for source in node.all_input_nodes:
                is_between = source.target is not operator.getitem and self._can_time(source)
                is_between = is_between or subgraph_text.is_sparse_gemm_op(source.target)
                is_read = nodes.without_views(source) in bases
                if is_between and not is_read and source not in self.inside:
                    self.inside.add(source)
                    waiting.append(source)

    def _is_never_stored(self, source: Node) -> bool:
        """Whether it is a matrix that our call needs in memory, and the baseline may not."""
        base = nodes.without_views(source)
        if not nodes.is_elementwise(base) or not self._can_fuse(base) or rounding.is_stored(base):
            return False
        found, result = (shapes.hint(nodes.value(x).numel()) for x in (base, self._gemm))
        return found >= result

    def _is_mask(self, source: Node) -> bool:
        """Whether it is drawn at random. The baseline draws it in the kernel that applies it."""
        waiting = [source]
        for node in itertools.islice(waiting, _MAX_MASK_STEPS):
            if self._can_fuse(node) and nodes.op_name(node) == "inductor_random":
                return True
            if self._can_fuse(node) and (nodes.is_elementwise(node) or nodes.is_view(node)):
                waiting += node.all_input_nodes
        return False

    def _add_kernel_of(self, source: Node) -> None:
        """Its producers and their other readers, one of whose kernels may store it for us."""
        found = [source]
        for node in found:
            for each in node.all_input_nodes:
                base = nodes.without_views(each)
                is_inlined = self._can_fuse(base) and not rounding.is_stored(base)
                is_new = each not in found and each not in self.inside
                if is_new and is_inlined and self._can_fuse(each) and len(found) < _MAX_NEIGHBOURS:
                    found += self._with_its_tuple(each, found)
        self.inside.update(found)
        self.inside.update(self._readers(found))

    @staticmethod
    def _with_its_tuple(node: Node, known: Collection[Node]) -> list[Node]:
        whole = node.all_input_nodes if node.target is operator.getitem else []
        return [node, *(each for each in whole if each not in known)]

    def _readers(self, starts: Collection[Node]) -> list[Node]:
        """What could run in one kernel with these nodes, and so needs no library call between."""
        found: dict[Node, None] = {}
        blocked: set[Node] = set()
        queued = {user for node in self.inside for user in node.users} - self.inside
        heap = sorted(queued)
        hopeful = {user for node in starts for user in node.users} & queued
        for _ in range(_MAX_VISITS):
            if not hopeful or len(found) == _MAX_NEIGHBOURS:
                break
            node = heapq.heappop(heap)
            if (
                node in hopeful
                and blocked.isdisjoint(node.all_input_nodes)
                and self._can_fuse(node)
            ):
                found[node] = None
                hopeful.update(x for x in node.users if x not in self.inside)
            else:
                blocked.add(node)
            hopeful.discard(node)
            for user in node.users.keys() - queued - self.inside:
                queued.add(user)
                heapq.heappush(heap, user)
        return list(found)

    def _is_private(self, node: Node) -> bool:
        return all(
            user in self.inside and (not nodes.is_view(user) or self._is_private(user))
            for user in node.users
        )

    def _is_producer(self, node: Node) -> bool:
        """Whether Inductor would compute it where it is read, and no other kernel stores it."""
        if not self._can_fuse(node) or node.target is operator.getitem:
            return False
        if nodes.is_view(node):
            view, base = (nodes.value(x).numel() for x in (node, node.all_input_nodes[0]))
            return shapes.hint(base) <= _MAX_BASE_RATIO * shapes.hint(view)
        has_no_input = not any(nodes.value(x) is not None for x in node.all_input_nodes)
        return has_no_input or (self._is_private(node) and not _follows_reduction(node))

    def _add_producers(self, kept_out: Collection[object]) -> None:
        most = len(self.inside) + _MAX_NEIGHBOURS
        blocked = set(nodes.reached(self.inside, max(self.inside).__gt__)) - self.inside
        waiting = sorted(self.inside, reverse=True)
        for node in waiting:
            for source in node.all_input_nodes:
                is_new = not any(source in x for x in (self.inside, kept_out, blocked))
                if is_new and len(self.inside) < most and self._is_producer(source):
                    self.inside.add(source)
                    waiting.append(source)

    def is_output(self, node: Node) -> bool:
        is_read = not self.inside.issuperset(node.users)
        while nodes.is_view(node) and node in self.inside and not nodes.is_gemm(node):
            node = node.all_input_nodes[0]
        is_stored = nodes.constant(node) is None and not self._is_elided(node)
        return is_read and node in self.inside and is_stored

    def _is_elided(self, node: Node) -> bool:
        """Its other readers load the fp32 tensor, so neither side stores it for them."""
        return rounding.ELIDED in node.meta and not rounding.is_stored(node)


def _follows_reduction(node: Node) -> bool:
    waiting, seen = [node], {node}
    for each in itertools.islice(waiting, _MAX_VISITS):
        if nodes.is_reduction(each):
            return True
        if nodes.is_elementwise(each) or nodes.is_view(each):
            waiting += (sources := [x for x in each.all_input_nodes if x not in seen])
            seen.update(sources)
    return False


def extract(rewrite: Rewrite) -> Subgraph:
    """Layers that are alike give equal subgraphs, at the sizes of the call being compiled."""
    cut, writer = _Cut(rewrite), subgraph_text.Writer(rewrite.calls[0].device)
    ordered = sorted(cut.inside)
    before: dict[Node, Any] = {}
    unrounded: dict[Any, Any] = {}  # what is stored in place of each elided cast

    def read(node: Node) -> Any:
        if node not in before:
            before[node] = writer.input(node.meta["val"])
        return before[node]

    def copy(node: Node, changed: dict[Node, Any]) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: changed.get(x) or read(x))
        if nodes.PADDING in node.meta:
            return padding.padded(node, args, lambda op, *own, **named: writer.op(op, own, named))
        return writer.op(node.target, args, kwargs)

    def add_op(op: Op, args: tuple[Any, ...]) -> Any:
        name = writer.op(op.target, args, op.kwargs)
        if op.is_elided:
            unrounded[name] = args[0]
        return name

    def outputs(changed: dict[Node, Any], among: Iterable[Node]) -> list[Any]:
        names = (changed.get(node) or before[node] for node in among)
        return [unrounded.get(name, name) for name in names]

    for node in ordered:
        before[node] = copy(node, {})
    after = rewrite.build(
        read,
        add_op,
        lambda call, inputs: writer.call(call.task, inputs),
        shared=lambda op: writer.input(
            fake_value(op)
        ),  # a graph computes it once, not once a layer
    )
    replaced = {*rewrite.subgraph, *rewrite.results} - rewrite.recomputed
    for node in ordered:
        if node not in replaced and any(x in after for x in node.all_input_nodes):
            after[node] = copy(node, after)
    read_outside = list(filter(cut.is_output, ordered))
    return Subgraph(writer.finish(outputs({}, read_outside), outputs(after, read_outside)))
