"""The baseline's candidates for all of a graph's races start to build before the first."""

import pytest
import torch
from torch._inductor import config, metrics
from torch._inductor.graph import GraphLowering

import cutlass_templates as ct
from cutlass_templates.bench.inputs import make_inputs
from cutlass_templates.inductor.autotune import baseline, benchmark
from cutlass_templates.inductor.task import Task
from tests.host.stand_in import ints, rewritten

CPU = torch.device("cpu")
INPUTS = (ints(8, 24), ints(24, 32), ints(32, 16), ints(16, 40))


def two_fused_and_one_plain(x, first, second, third):
    return ((x @ first).relu() @ second * 0.5) @ third


@pytest.mark.parametrize(
    ("options", "widths"),
    [
        ({"max_autotune": True}, [32, 16]),
        ({"max_autotune_gemm": True, "max_autotune_gemm_backends": "ATEN"}, []),
    ],
)
def test_only_comparisons_against_a_search_get_one(gpu, options, widths):
    with config.patch(options):
        rewritten(two_fused_and_one_plain, *INPUTS)
    assert [task.problem.n for task in gpu.head_starts] == widths


@pytest.mark.parametrize("is_stacked", [False, True])
def test_it_lowers_the_baseline_and_builds_no_graph(is_stacked, monkeypatch):
    task = Task(ct.GemmProblem(8, 16, 24, epilogue="relu(gate) * up"), is_stacked=is_stacked)
    lowered, run = [], GraphLowering.run
    monkeypatch.setattr(GraphLowering, "run", lambda *args: lowered.append(1) or run(*args))
    metrics.reset()
    benchmark.give_head_start(task, CPU)
    assert (len(lowered), metrics.generated_kernel_count) == (1, 0)

    a, gate, up = inputs = benchmark.with_one_weight(make_inputs(task.problem, CPU, exact=True))
    (found,) = baseline.as_compiled(task, inputs)(*inputs)
    torch.testing.assert_close(found, (a @ gate).relu() * (a @ up))
