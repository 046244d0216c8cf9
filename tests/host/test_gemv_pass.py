"""A product of one row: its own kernel, and the sum that max-autotune makes of it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

import cutlass_templates as ct
from cutlass_templates.codegen.families import registry
from cutlass_templates.inductor.autotune import baseline
from cutlass_templates.inductor.autotune.benchmark import Against
from cutlass_templates.inductor.passes import fusion, recording
from cutlass_templates.inductor.task import Task
from cutlass_templates.spec.device import named_device
from cutlass_templates.spec.gemv_config import GemvConfig
from cutlass_templates.tune import loop
from cutlass_templates.warm import plan
from cutlass_templates.workload.reader import read_workload
from cutlass_templates.workload.row import Row
from tests.host.stand_in import StandIn, ints

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default
PROBLEM = ct.GemmProblem(1, 4096, 1024)
X, W, V = ints(1, 32), ints(48, 32), ints(48, 32, seed=1)


def as_on_a_gpu(function, *inputs):
    """The graph that Inductor decomposes for CUDA tensors, with values that are on the CPU."""
    patch = torch._inductor.config.patch(coordinate_descent_tuning=True)
    with FakeTensorMode() as mode, patch, preserve_node_meta():
        on_gpu = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda") for x in inputs
        ]
        module = make_fx(function, select_decomp_table())(*on_gpu)
        for node in module.graph.nodes:
            if isinstance(x := node.meta.get("val"), torch.Tensor):
                node.meta["val"] = torch.empty(x.untyped_storage().nbytes(), dtype=x.dtype)
                node.meta["val"] = node.meta["val"].as_strided(
                    x.shape, x.stride(), x.storage_offset()
                )
                assert node.meta["val"].fake_mode is mode
    assert not count(module, aten.mm.default)
    return module


def count(module, target):
    return sum(node.target is target for node in module.graph.nodes)


def check(module, function, *inputs):
    fusion.fuse(module.graph)
    module.graph.lint()
    module.recompile()
    torch.testing.assert_close(module(*inputs), function(*inputs), rtol=0.02, atol=0.02)


def normed(x):
    return (x.float() * x.float().abs().amax(-1, keepdim=True)).bfloat16()


def block(x, w, v):
    h = normed(x)
    return x + (F.linear(h, w).clamp(0, 1) * F.linear(h, v).sign()) @ w


@pytest.mark.parametrize(
    ("change", "is_tried"),
    [
        ({}, True),
        ({"epilogue": "silu(gate) * up", "dtype": "fp16", "batch": 3}, True),
        ({"m": 2}, False),
        ({"layout": "rr"}, False),
        ({"k": 1028}, False),
        ({"operand_alignment": 8}, False),
        ({"dtype": "tf32"}, False),
    ],
)
def test_it_competes_only_where_it_reads_the_weights_once(fake_nvcc, change, is_tried):
    configs = registry.candidate_families(
        replace(PROBLEM, **change), named_device("h100")
    ).configs()
    kinds = {type(each) for each in configs[: loop.CANDIDATES["fast"]]}
    assert (GemvConfig in kinds, ct.GemmConfig in kinds) == (is_tried, True)


def test_a_plain_one_comparisons_the_sum_and_not_cublas(gpu):
    races = []
    gpu.ours_us = lambda task, against: races.append(against) or 1.0
    check(module := as_on_a_gpu(F.linear, X, W), F.linear, X, W)
    assert (races, count(module, aten.sum.dim_IntList)) == ([Against.INDUCTOR], 0)
    assert [x.config.split()[0] for x in ct.report()] == ["GEMV"]


def test_pairs_epilogues_and_siblings_are_found(gpu):
    def model(x, w, v):
        return F.linear(h := block(x, w, v), w), F.linear(h, v)

    check(as_on_a_gpu(model, X, W, V), model, X, W, V)
    found = [(len(x.problem.graph.products), x.siblings.count) for x in gpu.launches]
    assert found == [(2, 1), (1, 1), (1, 2)]
    assert "x0" in gpu.problems[1].epilogue


def test_what_the_baseline_wins_is_a_sum_again(gpu):
    gpu.ours_us = lambda task, against: 20.0
    module = as_on_a_gpu(block, X, W, V)
    before = sorted(str(node.target) for node in module.graph.nodes)
    check(module, block, X, W, V)
    assert sorted(str(node.target) for node in module.graph.nodes) == before
    assert (gpu.launches, sum(x.count for x in ct.report() if not x.kernel)) == ([], 3)


@pytest.mark.parametrize("ours_us", [1.0, 20.0])
def test_casts_that_inductor_has_dropped_are_put_back(gpu, ours_us):
    def function(x, w, v):
        h = normed(x)
        return F.linear(h, w).float().sum(), F.linear(h, v).float().sum()

    gpu.ours_us = lambda task, against: ours_us
    module = as_on_a_gpu(function, X, W, V)
    for node in module.graph.find_nodes(op="call_function", target=CONVERT):
        if node.args[0].target is CONVERT:
            node.replace_all_uses_with(node.args[0].args[0])
    module.graph.eliminate_dead_code()
    check(module, function, X, W, V)
    assert [x.siblings.count for x in gpu.launches] == [2] * (ours_us < 10)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (lambda x, w: F.linear(x, w.bfloat16()), (X, W.to(torch.int16))),
        (lambda x, w: F.linear(x.relu(), w), (X, W)),
        (lambda x, w: (x.float().unsqueeze(2) * w.t().float().unsqueeze(0)).sum(1), (X, W)),
        (F.linear, (W, X)),
        (F.linear, (X.float(), W.float())),
        (lambda x, w: x @ w.t().float(), (X.float(), W)),
        (lambda x, w: (x.float() @ w.t().float()).bfloat16(), (X, W)),
        (lambda x, w: (F.linear(x, w) * 1.1).exp(), (X, W)),
        (lambda x, w: (x.float() @ w.t().float()).bfloat16(), (X, W.to(torch.int8))),
    ],
    ids=[
        *("computed weight", "computed row", "the user's own sum", "one column", "fp32"),
        *("a widened weight", "both widened", "before an exponential"),
        "codes in an fp32 product",
    ],
)
def test_other_sums_are_not_touched(gpu, function, inputs):
    module = as_on_a_gpu(function, *inputs)
    before = list(module.graph.nodes)
    is_product = any(str(node.meta.get("original_aten")) == "aten.mm.default" for node in before)
    fusion.fuse(module.graph)
    assert count(module, aten.sum.dim_IntList) == 1
    assert list(module.graph.nodes) == before
    assert [x.notes for x in ct.report()] == [("Inductor computes it as a sum",)] * is_product


@pytest.mark.parametrize(
    ("epilogue", "addmms"), [("bf16(acc) + x0[n]", 0), ("acc + x0[n]", 1), ("acc + x0[m,n]", 1)]
)
def test_the_baseline_is_an_addmm_only_where_the_graph_was(monkeypatch, epilogue, addmms):
    monkeypatch.setattr(baseline, "nested_compile", lambda run, inputs: make_fx(run)(*inputs))
    task = Task(ct.GemmProblem(1, 48, 32, epilogue=epilogue))
    rival = baseline.as_compiled(task, [X, W.T, ints(1, 48) if "m" in epilogue else ints(48)])
    assert count(rival, aten.addmm.default) == addmms


def test_a_written_row_serves_a_frozen_compilation(fake_nvcc, monkeypatch, setting):
    gpu = StandIn(monkeypatch, real_stores=True)
    plan.tune(Row.of(ct.GemmProblem(1, 48, 32)), 0, 1)
    setting("FROZEN", 1)
    check(as_on_a_gpu(F.linear, X, W), F.linear, X, W)
    assert len(gpu.launches) == 1


def test_a_recording_has_them(gpu, tmp_path):
    module = as_on_a_gpu(F.linear, X, W)
    with ct.record(path := tmp_path / "work.csv"):
        recording.note_graph(module.graph)
    ((_, row),) = read_workload(path).rows
    assert (row.problem().m, row.race, count(module, aten.mm.default)) == (1, "inductor", 0)
