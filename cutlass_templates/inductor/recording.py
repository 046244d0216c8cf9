"""Under `ct.record`: notes every task that a graph could pose, and leaves it all to stock."""

import contextlib

from torch.fx import Graph

from cutlass_templates.errors import CantImplementError
from cutlass_templates.inductor import (
    dispatch,
    nodes,
    one_row,
    other_products,
    race,
    rewrite,
    shapes,
    sites,
    stacking,
)
from cutlass_templates.inductor.sites import Site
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
        options=tuple(race.stock_options().items()),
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
    one_row.recompose(graph)
    trial, twins = nodes.copy_of(graph)
    for gemm in stacking.trial_sites(graph):
        with contextlib.suppress(CantImplementError):
            if site := stacking.site_in(trial, twins[gemm]):
                _take(trial, site)
    for gemm in nodes.gemms_in(trial):
        with contextlib.suppress(CantImplementError):
            if site := next(sites.around(gemm), None):
                _take(trial, site)
    other_products.record_all(graph, "left to stock, since it is being recorded")
