"""The rewrites that only a grouped GEMM has: its stacked gate, and the gathering of its rows."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import replace

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from cutlass_templates.compat import config
from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.graph import effects, nodes, routing, shapes
from cutlass_templates.inductor.graph.nodes import aten
from cutlass_templates.inductor.graph.schemas import arguments
from cutlass_templates.inductor.passes import epilogue, matcher, stacked
from cutlass_templates.inductor.passes.rewrite import Op, Rewrite
from cutlass_templates.inductor.task import Task


def _regrouped(task: Task, word: str) -> Task:
    problem = replace(task.problem, _grouping=(*task.problem._grouping, word))
    shapes.check_types(problem)
    return replace(task, problem=problem)


def _steps(gemm: Node) -> list[Node]:
    """The product, and the pointwise work before it is cut, such as a bias or a mask."""
    found = [gemm]
    while len(found[-1].users) == 1 and nodes.is_pointwise(step := next(iter(found[-1].users))):
        if not shapes.same_shape(nodes.value(step).shape, nodes.value(gemm).shape):
            break
        found.append(step)
    return found


class _Unstacked(stacked.Unstacked):
    def __init__(self, found: stacked.Stacked, steps: list[Node]) -> None:
        super().__init__(found)
        self._steps = steps
        self._width = nodes.value(found.gemm).shape[-1]
        is_along_n = not shapes.equal(nodes.value(nodes.operands(found.gemm)[1]).stride(-2), 1)
        #: No view of such a weight can be an operand, so the kernel takes it whole.
        self.is_interleaved = is_along_n and found.columns[0].step > 1
        self.replaced = tuple(steps)

    def redirect(self, node: Node, stand_in: Node) -> None:
        """A half that backward saves stays a view of the whole, which the kernel then stores."""
        if node not in self._stacked.parts or all(map(nodes.is_pointwise, node.users)):
            return super().redirect(node, stand_in)
        for user in [*filter(nodes.is_pointwise, node.users)]:
            self.replace_input(user, node, stand_in)

    def _part(self, node: Node, columns: range) -> Node:
        """Of a value that the whole product meets."""
        whole, tensor = self._steps[-1], nodes.value(node)
        if not tensor.dim() or not shapes.equal(tensor.shape[-1], self._width):
            return node
        if table := routing.table_by_group(node, self._stacked.gemm):
            self.replaced += (node,) * (node not in self.replaced and len(node.users) == 1)
            return self.add(whole, aten.index.Tensor, self._part(table, columns), node.args[1])
        cut = (-1, columns.start, columns.stop, columns.step)
        return self.add(whole, aten.slice.Tensor, node, *cut)

    def _product(self, columns: range) -> tuple[Node, Node]:
        gemm, whole = self._steps[0], self._steps[-1]
        own = {nodes.operands(gemm)[1]: range(len(columns)) if self.is_interleaved else columns}
        own |= dict.fromkeys(filter(None, [arguments(gemm).get("scale_b")]), columns)
        done = {x: self._part(x, own[x]) if x in own else x for x in gemm.all_input_nodes}
        for step in self._steps:
            if step is not gemm:
                done |= {x: self._part(x, columns) for x in step.all_input_nodes if x not in done}
            args, kwargs = map_arg((step.args, step.kwargs), done.__getitem__)
            done[step] = self.add(whole, step.target, *args, **kwargs)
        return done[gemm], done[whole]


def propose(gemm: Node, rejected: Collection[Node] = ()) -> Iterator[Rewrite]:
    """For a gate and an up weight that are the halves of one, or its even and odd columns."""
    if not nodes.has_row_groups(gemm) or not effects.are_together(steps := _steps(gemm)):
        return
    found = stacked.cut_up(gemm, steps[-1])
    if not found or [*map(len, found.columns)] != [nodes.value(gemm).shape[-1] // 2] * 2:
        return
    is_only_cut = all(x in found.parts or x in found.chain for y in found.chain for x in y.users)
    is_only_cut = is_only_cut and all(nodes.is_pointwise(x) for y in found.parts for x in y.users)
    if found.columns[0].step > 1 and not is_only_cut:
        return
    weight = nodes.operands(gemm)[1]
    with _Unstacked(found, steps) as edited:
        gemms = edited.edit()
        if not (region := matcher.match_all(gemms, config.emulate_precision_casts, fills=True)):
            return
        cat, packed = epilogue.packing_cat(region)
        task = Task(region.problem, packed=packed)
        if edited.is_interleaved:
            task = _regrouped(task, "interleaved")
            for each in gemms:
                edited.replace_input(each, nodes.operands(each)[1], weight)
        rewrite = edited.rewrite([epilogue.rewrite_of(task, [region], cat)], edited.replaced)
    if epilogue.has_kernels(rewrite.calls[0]):
        yield rewrite


def _gathering(rewrite: Rewrite) -> Rewrite | None:
    call, *others = rewrite.calls
    a = call.inputs[0]
    if others or not call.task.problem.format.has_row_groups or not isinstance(a, Node):
        return None
    if not (found := routing.looked_up(a)) or not a.users.keys() <= set(call.gemms):
        return None
    if not shapes.is_contiguous(nodes.value(found[0])):
        return None
    indices = Op(nodes.CONVERT, (found[1], torch.int32))
    inputs = (found[0], *call.inputs[1:-1], indices, call.inputs[-1])
    own = replace(call, task=_regrouped(call.task, "gathered"), inputs=inputs)
    results = rewrite.build(lambda x: x, lambda op, args: replace(op, args=args), lambda *_: own)
    return Rewrite((a, *rewrite.subgraph), (own,), results, (rewrite,))


def with_gathering(proposal: Rewrite | str) -> Iterator[Rewrite | str]:
    """Before a rewrite whose A is `tokens[indices]`, the same with a kernel that looks them up."""
    larger = None
    with contextlib.suppress(CantImplementError):
        larger = None if isinstance(proposal, str) else _gathering(proposal)
    if larger and epilogue.has_kernels(larger.calls[0]):
        yield larger
    yield proposal
