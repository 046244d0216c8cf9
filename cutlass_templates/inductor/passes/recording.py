"""Under `ct.record`: notes every task that a graph could ask for, and rewrites nothing."""

import contextlib

from torch.fx import Graph

from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor.autotune import benchmark
from cutlass_templates.inductor.graph import nodes, shapes
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.inductor.passes import gated, gemv, rewrite, sites, unsupported
from cutlass_templates.inductor.passes.sites import Site
from cutlass_templates.inductor.task import Task
from cutlass_templates.workload import recorder
from cutlass_templates.workload.row import Row


def note_plain(task: Task) -> None:
    shapes.check_types(task.problem)
    recorder.note(Row.of(task.problem, race="cublas", sum_order=task.order))


def _note(site: Site) -> None:
    task = site.task
    row = Row.of(
        task.problem,
        race="inductor",
        sum_order=task.order,
        options=tuple(benchmark.baseline_options().items()),
        dynamic=tuple(sorted(site.symbolic)),
        siblings=task.siblings,
        stacked=task.is_stacked,
        packed=task.packed,
    )
    recorder.note(row)


def _take(trial: Graph, site: Site) -> None:
    """Goes on as if the site had won, having noted what would be tried if it lost."""
    _note(site)
    for gemm in site.gemms if len(site.regions) > 1 else ():
        for alone in sites.around(gemm, site.gemms):
            _note(alone)
    rewrite.replace(trial, site, dispatch.make_spec(site.task, ()))


def note_graph(original: Graph) -> None:
    graph, _ = nodes.copy_of(original)
    gemv.recompose(graph)
    trial, twins = nodes.copy_of(graph)
    for gemm in gated.trial_sites(graph):
        with contextlib.suppress(CantImplementError):
            if site := gated.site_in(trial, twins[gemm]):
                _take(trial, site)
    for gemm in nodes.gemms_in(trial):
        with contextlib.suppress(CantImplementError):
            if site := next(sites.around(gemm), None):
                _take(trial, site)
    unsupported.record_all(graph, "left to the baseline, since it is being recorded")
