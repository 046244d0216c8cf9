"""Facts about an epilogue graph that the printers, the checker and the graph pass share."""

from functools import lru_cache

from cutlass_templates.spec.epilogue.ir import Epilogue
from cutlass_templates.spec.epilogue.ops import OPS, REDUCTIONS

#: The absolute error that the cheap forms of `erf` and `tanh` stay within.
CHEAP_CORE_ERROR = 2.5e-5
_MAX_GAIN = 2.0
_LINEAR = [name for name, op in OPS.items() if op.growth in ("selects", "linear")]
_UNBOUNDED = [name for name, op in OPS.items() if op.growth == "unbounded"]


def one_plus(graph: Epilogue, index: int, op: str) -> int | None:
    """The `op(x)` of a node that is `1 + op(x)`."""
    if (node := graph.nodes[index]).op == "add":
        for one, other in (node.args, node.args[::-1]):
            if graph.constant(one) == 1 and graph.nodes[other].op == op:
                return other
    return None


@lru_cache(maxsize=256)
def _ancestors(graph: Epilogue) -> list[set[int]]:
    """For each node, itself and the nodes behind it that are not constants."""
    result: list[set[int]] = []
    for index, node in enumerate(graph.nodes):
        own = set() if node.op == "const" else {index}
        result.append(own.union(*(result[arg] for arg in node.args)))
    return result


def _is_gate(graph: Epilogue, core: int) -> bool:
    """Whether each output that the core reaches is linear in it, and has met the core's input."""
    ancestors = _ancestors(graph)
    argument = ancestors[graph.nodes[core].args[0]]
    products = {i for i, node in enumerate(graph.nodes) if node.op == "product"}
    unbounded = {
        i for i, x in enumerate(graph.nodes) if x.op in _UNBOUNDED and ancestors[i] & products
    }
    gains, met = {core: 1.0}, set[int]()
    for index, node in enumerate(graph.nodes):
        if not (reached := [arg for arg in node.args if arg in gains]):
            continue
        is_quotient = node.op in ("div", "div_rn") and node.args[1] not in gains
        if node.op not in (*_LINEAR, *REDUCTIONS) and not is_quotient:
            return False
        gains[index] = max(gains[arg] for arg in reached)
        if met.intersection(reached):
            met.add(index)
        for other in (arg for arg in node.args if arg not in gains):
            if ancestors[other] & argument:
                met.add(index)
            if node.op == "mul" or is_quotient:
                if ancestors[other] & unbounded or (is_quotient and ancestors[other] & products):
                    return False
                gains[index] *= abs(graph.constant(other) or 1) ** (-1 if is_quotient else 1)
    return all(x in met and gains[x] <= _MAX_GAIN for x in graph.outputs if x in gains)


@lru_cache(maxsize=256)
def gelu_cores(graph: Epilogue) -> frozenset[int]:
    """The `erf` and `tanh` nodes of GELU and of its derivative, however those are spelled.

    Nothing magnifies a small absolute error in one, as a logarithm or a comparison would.
    """
    found = (one_plus(graph, i, op) for i in range(len(graph.nodes)) for op in ("erf", "tanh"))
    return frozenset(core for core in found if core is not None and _is_gate(graph, core))


def passes_nan_on(graph: Epilogue) -> bool:
    """Whether every output is NaN where the products are, whatever the inputs hold."""
    is_nan: list[bool] = []
    for node in graph.nodes:
        found = [is_nan[arg] for arg in node.args]
        if node.op == "where":
            is_nan.append(all(found[1:]))
        else:
            hides = node.is_bool or (node.op in OPS and OPS[node.op].hides_nan)
            is_nan.append(node.op == "product" or (any(found) and not hides))
    return all(is_nan[index] for index in graph.outputs)
