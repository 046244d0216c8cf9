"""`TemporaryEdit`: shows the matcher a graph in another form, and then puts it back."""

from typing import Any, TypeVar

from torch.fx import Node
from torch.fx.node import map_arg

from cutlass_templates.inductor.graph import nodes
from cutlass_templates.inductor.passes.rewrite import Op, Value

_Self = TypeVar("_Self")


class TemporaryEdit:
    """All its changes are undone where its `with` block ends."""

    def __init__(self, product: Node) -> None:
        self._like = product
        self._saved: dict[Node, tuple[Any, Any]] = {}
        self.added: list[Node] = []
        #: The new node that each of the user's has handed its readers to.
        self.stand_ins: dict[Node, Node] = {}
        #: What a call of ours gives for a new node.
        self.results: dict[Node, Value] = {}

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
            self._saved.setdefault(user, (user.args, user.kwargs))
            user.replace_input_with(node, stand_in)
        self.stand_ins[node] = stand_in

    def detach(self, *candidates: Node) -> None:
        """Those that nothing reads stop reading their own inputs."""
        for node in candidates:
            if not node.users:
                self._saved.setdefault(node, (node.args, node.kwargs))
                node.args, node.kwargs = (), {}

    def read(self, node: Node) -> Value:
        """How to get the node's value once the edit is undone."""
        if node not in self.added:
            return node
        if node not in self.results:
            args: Any = map_arg(node.args, self.read)  # type: ignore[arg-type]
            self.results[node] = Op(node.target, args, node.kwargs)
        return self.results[node]
