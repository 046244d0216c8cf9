"""The baseline's candidates for all of a graph's comparisons start to build before the first."""

import pytest
import torch
from torch._inductor import config, metrics
from torch._inductor.graph import GraphLowering

from cutlass_templates.inductor.autotune import contenders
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


def test_it_lowers_the_baseline_and_builds_no_graph(gpu, monkeypatch):
    rewritten(two_fused_and_one_plain, *INPUTS)
    lowered, run = [], GraphLowering.run
    monkeypatch.setattr(GraphLowering, "run", lambda *args: lowered.append(1) or run(*args))
    metrics.reset()
    contenders.start_building(gpu.subgraphs[0], CPU)
    assert (len(lowered), metrics.generated_kernel_count) == (1, 0)
