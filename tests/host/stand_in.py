"""Lets the backend run on the CPU: torch stands in for each launch, and a table for timings."""

from concurrent.futures import Future

import torch

from cutlass_templates import log
from cutlass_templates.bench.timer import Timing
from cutlass_templates.direct import plans
from cutlass_templates.inductor import survey
from cutlass_templates.inductor.autotune import baseline, benchmark, choices, contenders, head_start
from cutlass_templates.inductor.autotune.subgraph import Subgraph
from cutlass_templates.inductor.loss import gradients, selection
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.inductor.passes import attention_masks, fusion, grouped_query, row_masks
from cutlass_templates.runtime import driver, program, tensors
from cutlass_templates.spec.device import named_device
from cutlass_templates.tune import api, loop
from tests.host.torch_kernel import append, compute, multiply


class Benchmarker:
    """Every kernel is right, and as fast as any other."""

    def __init__(self, *_):
        pass

    @staticmethod
    def time_us(caller):
        return 1.0

    def check(self, caller):
        return None

    def time(self, callers, rounds):
        log.counters["benchmarked"] += len(callers)
        return {each: Timing([self.time_us(each)]) for each in callers}


class StandIn:
    """With `real_stores`, the tuner runs, and kernels, winners and outcomes are kept as usual."""

    def __init__(self, monkeypatch, real_stores=False):
        #: The `Program` of each launch.
        self.launches = []
        #: The tensors of each launch.
        self.values = []
        #: The tasks whose baselines began to build before their comparisons.
        self.head_starts = []
        #: The `Subgraph` of each comparison that had one.
        self.subgraphs = []
        #: Our time for a task, against a baseline that takes 10 us.
        self.ours_us = lambda task, against: 1.0
        #: For each launch that wrote to KV caches, how many.
        self.appended = []

        def launch(plan, values, appends=()):
            self.launches.append(plan._program)
            self.values.append(values)
            compute(plan, values)
            if appends:
                results, head = values[-len(appends) :], plan._program.problem.graph.head
                self.appended.append(sum(map(append, appends, results, [head] * len(appends))))

        def run_comparison(task, ours, against, device, subgraph=None):
            self.subgraphs += filter(None, [subgraph])
            log.counters["benchmarked"] += 2
            return benchmark.Outcome(self.ours_us(task, against), 10.0)

        for module in (attention_masks, choices, fusion, grouped_query, row_masks, selection):
            monkeypatch.setattr(module, "require_usable", lambda device: None)
        monkeypatch.setattr(head_start, "_start", lambda x: self.head_starts.append(x.tasks[0]))
        monkeypatch.setattr(driver, "describe", lambda index: named_device("h100"))
        monkeypatch.setattr(tensors, "require_on_gpu", lambda *_: None)
        monkeypatch.setattr(program.Plan, "_launch", launch)
        monkeypatch.setattr(driver, "is_capturing", lambda index: False)
        monkeypatch.setattr(gradients, "multiply", multiply)
        monkeypatch.setattr(api, "GpuBenchmarker", Benchmarker)
        if real_stores:
            real_tensors = baseline.real_tensors
            monkeypatch.setattr(
                baseline, "real_tensors", lambda _: real_tensors(torch.device("cpu"))
            )
            monkeypatch.setattr(driver, "has_gpu", lambda: True)
            monkeypatch.setattr(driver, "current_index", lambda: 0)
            monkeypatch.setattr(benchmark, "_measure", run_comparison)
            plans._plans.clear()
            plans._programs.clear()
        else:
            built = Future()
            built.set_result(None)
            monkeypatch.setattr(api, "tuned", lambda template, *_: template.generate())
            monkeypatch.setattr(loop, "prebuild", lambda *_: None)
            monkeypatch.setattr(dispatch.pool, "submit", lambda job: built)
            monkeypatch.setattr(benchmark, "run", run_comparison)

    def assert_sides_agree(self, subgraph):
        """From its text alone, with one launch for each call of ours."""
        subgraph, cpu = Subgraph(subgraph.text), torch.device("cpu")
        sides = contenders.of_subgraph(subgraph, subgraph.calls[0][0].template(cpu).generate(), cpu)
        launches = len(self.launches)
        found, expected = sides.ours(*sides.sets[1]), sides.compile_baseline()(*sides.sets[1])
        assert (len(self.launches) - launches, len(found)) == (len(subgraph.calls), len(expected))
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours - theirs).float().norm() < 0.03 * theirs.float().norm()

    @property
    def problems(self):
        return [each.problem for each in self.launches]


def ints(*shape, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator().manual_seed(sum(shape) + seed)
    return torch.randint(-1, 2, shape, generator=generator).to(dtype)


def rewritten(function, *inputs):
    """Runs the pass on the function's graph, and checks that it still computes the same."""
    graph = survey.trace(function, *inputs)
    fusion.fuse(graph.graph)
    graph.graph.lint()
    graph.recompile()
    torch.testing.assert_close(
        graph(*inputs), function(*inputs), rtol=0.02, atol=0.02, equal_nan=True
    )
    return graph
