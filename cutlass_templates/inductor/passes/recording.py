"""The policy of `ct.record`: every task that a graph could ask for is noted, and none is timed."""

from collections.abc import Mapping

from torch.fx import Graph, Node

from cutlass_templates.inductor.autotune import benchmark
from cutlass_templates.inductor.graph import nodes, shapes
from cutlass_templates.inductor.graph.sums import partners
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.inductor.passes import (
    epilogue,
    extraction,
    gemv,
    grouped_query,
    matcher,
    mm_plus_mm,
    padding,
    quantized,
    residual,
    rewrite_driver,
    sums,
    unsupported,
)
from cutlass_templates.inductor.passes.rewrite import Call, Rewrite
from cutlass_templates.inductor.task import Task
from cutlass_templates.workload import recorder
from cutlass_templates.workload.row import MAX_SUBGRAPH_CHARS, Row


def note_plain(task: Task) -> None:
    shapes.check_types(task.problem)
    recorder.note(Row.of(task.problem, race="cublas", sum_order=task.order))


def _note(rewrite: Rewrite) -> None:
    text = extraction.extract(rewrite).text
    for call in rewrite.calls:
        task = call.task
        row = Row.of(
            task.problem,
            race="inductor",
            sum_order=task.order,
            options=tuple(benchmark.baseline_options().items()),
            dynamic=tuple(sorted(call.symbolic)),
            siblings=task.siblings,
            stacked=task.is_stacked,
            packed=task.packed,
            subgraph=text if call is rewrite.calls[0] and len(text) <= MAX_SUBGRAPH_CHARS else "",
        )
        recorder.note(row)
    for smaller in rewrite.smaller:
        _note(smaller)


class _Recording:
    """Goes on as if each rewrite had won, having noted what would be tried if it lost."""

    def require(self, gemm: Node) -> None:
        """A graph may be recorded on any device."""

    def take(self, rewrite: Rewrite, notes: list[str]) -> Mapping[Call, str]:
        _note(rewrite)
        for gemm in (x for call in rewrite.calls if call.task.siblings.sizes for x in call.gemms):
            for alone in epilogue.propose(gemm):
                _note(alone)
        return {call: dispatch.make_spec(call.task, ()) for call in rewrite.calls}

    def leave(self, gemm: Node, notes: list[str]) -> None:
        """Inductor's lowering notes a plain GEMM."""


def _prepared(original: Graph) -> Graph:
    graph = nodes.copy_of(original)
    grouped_query.assume_dropped(graph)
    quantized.split_woq(graph, _Recording().require)
    gemv.recompose(graph)
    for gemm in mm_plus_mm.split(graph, _Recording().require):  # the lowering will not meet it
        if "m" not in nodes.symbolic_sizes(gemm) and epilogue.can_be_a_choice():
            note_plain(Task(matcher.alone(gemm, emulate_casts=False).problem))
    padding.remove(graph)
    quantized.mark(graph)
    return graph


def _note_forms(original: Graph) -> None:
    """A residual's type depends on which rewrites win, so the 16-bit forms are noted too."""
    graph = _prepared(original)
    is_marked = residual.mark(graph)
    rewrite_driver.run(graph, _Recording())
    if is_marked:
        rewrite_driver.run(_prepared(original), _Recording())


def note_graph(original: Graph) -> None:
    """The GEMMs of a sum that loses may be fused in other ways, which are noted too."""
    graph = _prepared(original)
    unsupported.record_all(graph, "left to the baseline, since it is being recorded")
    _note_forms(original)
    if any(map(partners, nodes.gemms_in(graph))):
        with sums.left_apart():
            _note_forms(original)
