"""`TemporaryEdit`: shows the matcher a graph in another form, and then puts it back."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from torch.fx import Node
from torch.fx.node import map_arg

from cutlass_templates.inductor.graph import nodes
from cutlass_templates.inductor.passes.rewrite import Call, Op, Rewrite, Value

_Self = TypeVar("_Self")


class TemporaryEdit:
    """All its changes are undone where its `with` block ends."""

    def __init__(self, product: Node) -> None:
        self._like = product
        self._saved: dict[Node, tuple[Any, Any]] = {}
        self.added: list[Node] = []
        #: The new node that each of the user's has handed its readers to.
        self.stand_ins: dict[Node, Node] = {}
        #: What takes the place of a new node, or of one that a translated rewrite replaces.
        self._results: dict[Node, Value] = {}

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        for node, arguments in self._saved.items():
            node.args, node.kwargs = arguments
        for node in self.added:
            node.args, node.kwargs = (), {}
        for node in self.added:
            node.graph.erase_node(node)

    def add(self, before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
        with before.graph.inserting_before(before):
            self.added.append(nodes.add_node(before.graph, self._like, target, *args, **kwargs))
        return self.added[-1]

    def redirect(self, node: Node, stand_in: Node) -> None:
        for user in list(node.users):
            self.replace_input(user, node, stand_in)
        self.stand_ins[node] = stand_in

    def replace_input(self, user: Node, old: Node, new: Node) -> None:
        self._saved.setdefault(user, (user.args, user.kwargs))
        user.replace_input_with(old, new)

    def detach(self, *candidates: Node) -> None:
        """Those that nothing reads stop reading their own inputs."""
        for node in candidates:
            if not node.users:
                self._saved.setdefault(node, (node.args, node.kwargs))
                node.args, node.kwargs = (), {}

    def read(self, node: Node) -> Value:
        """How to get the node's value once the edit is undone."""
        if node in self.added and node not in self._results:
            args: Any = map_arg(node.args, self.read)  # type: ignore[arg-type]
            self._results[node] = Op(node.target, args, node.kwargs)
        return self._results.get(node, node)

    def translate(self, inner: Rewrite) -> tuple[Call, ...]:
        """Its calls, in terms of the user's own nodes. From now on, `read` gives their results."""
        calls: dict[Call, Call] = {}

        def call(old: Call, inputs: list[Value]) -> Call:
            gemms = dict.fromkeys(self._like if x in self.added else x for x in old.gemms)
            return calls.setdefault(old, replace(old, inputs=tuple(inputs), gemms=tuple(gemms)))

        self._results |= inner.build(self.read, lambda op, args: replace(op, args=args), call)
        return tuple(calls[each] for each in inner.calls)

    def rewrite(self, inner: Iterable[Rewrite], replaced: Iterable[Node]) -> Rewrite:
        """These rewrites as one. The edit has `replaced` some more of the user's nodes."""
        self._results = {}
        calls, members, results = list[Call](), list[Node](), dict[Node, Value]()
        recomputed: set[Node] = set()
        for each in inner:
            calls += self.translate(each)
            members += each.subgraph
            recomputed |= each.recomputed
            results |= {x: self.read(x) for x in each.results if x not in self.added}
        inside = {*members, *self.added} - recomputed
        results |= {
            x: self.read(new) for x, new in self.stand_ins.items() if new.users.keys() - inside
        }
        own = dict.fromkeys([*replaced, *(x for x in members if x not in self.added)])
        return Rewrite(tuple(own), tuple(calls), results)
