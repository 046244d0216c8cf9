"""The IR pass that splits an epilogue with heads into functions of one element.

A thread holds all its columns of a head, but computes one element at a time. So a value from
another column is computed again, from the product and the vectors at that column, and each head's
sum is taken in a pass of its own before the rest.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from cutlass_templates.spec.epilogue.ir import COLUMNS, HEAD_SUM, SWAP, Epilogue, Node

#: The `op` of a leaf that the kernel supplies. Its text is its name in the printed function.
LOCAL = "local"


@dataclass(frozen=True)
class Local:
    """A leaf of the epilogue, or the total of a head's sum, as one element reads it."""

    name: str
    node: Node
    #: Whether it is read at the column that `swap` pairs with the element's own.
    is_swapped: bool


@dataclass(frozen=True)
class PerElement:
    #: Each output is an element's term of one head's sum. None if there are no such sums.
    terms: Epilogue | None
    main: Epilogue
    #: What each LOCAL leaf of the two stands for. The sums are in the order of their terms.
    locals: tuple[Local, ...]


class _Splitter:
    def __init__(self, graph: Epilogue) -> None:
        self._graph = graph
        self._by_column = {each.name for each in graph.inputs if each.domain.by_column}
        self.locals: dict[tuple[Node, bool], Local] = {}

    def _local(self, node: Node, is_swapped: bool) -> Node:
        name = f"{'swapped' if is_swapped else node.op}{len(self.locals)}"
        found = self.locals.setdefault((node, is_swapped), Local(name, node, is_swapped))
        return Node(LOCAL, text=found.name)

    def function(self, outputs: tuple[int, ...]) -> Epilogue:
        positions: dict[Node, int] = {}
        seen: dict[tuple[int, bool], int] = {}

        def emit(node: Node) -> int:
            return positions.setdefault(node, len(positions))

        def visit(index: int, is_swapped: bool) -> int:
            if (index, is_swapped) not in seen:
                seen[index, is_swapped] = translate(self._graph.nodes[index], is_swapped)
            return seen[index, is_swapped]

        def translate(node: Node, is_swapped: bool) -> int:
            if node.op == SWAP:
                return visit(node.args[0], not is_swapped)
            if node.op == HEAD_SUM:
                return emit(self._local(node, False))
            if node.op == COLUMNS:
                flag = emit(self._local(node, is_swapped))
                return emit(Node("ne", (flag, emit(Node("const", text="0.0")))))
            is_vector = node.op == "input" and node.text in self._by_column
            if is_swapped and (is_vector or node.op == "product"):
                return emit(self._local(node, True))
            return emit(replace(node, args=tuple(visit(arg, is_swapped) for arg in node.args)))

        results = tuple(visit(index, False) for index in outputs)
        read = {node.text for node in positions if node.op == "input"}
        inputs = tuple(each for each in self._graph.inputs if each.name in read)
        return replace(self._graph, nodes=tuple(positions), outputs=results, inputs=inputs)


@lru_cache(maxsize=256)
def per_element(graph: Epilogue) -> PerElement:
    if not graph.has_heads:
        return PerElement(None, graph, ())
    splitter = _Splitter(graph)
    main = splitter.function(graph.outputs)
    summed = tuple(node.args[0] for node, _ in splitter.locals if node.op == HEAD_SUM)
    terms = splitter.function(summed) if summed else None
    return PerElement(terms, main, tuple(splitter.locals.values()))


def swapped_column(column: int, distance: int, head: int) -> int:
    """The column that `swap` pairs with this one. One with no partner in its head keeps its own."""
    within = column % head
    other = within - distance if within // distance % 2 else within + distance
    return column - within + other if other < head else column
