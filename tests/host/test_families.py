"""Which family serves a problem, and how each reaches the stores and torch.compile."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.codegen.families import registry
from cutlass_templates.codegen.families.collective import CollectiveGemmTemplate
from cutlass_templates.errors import BuildError
from cutlass_templates.inductor import fallback
from cutlass_templates.runtime import driver
from cutlass_templates.runtime.sparse import SparseWeight
from cutlass_templates.spec.collective import CollectiveConfig
from cutlass_templates.spec.device import NAMED_DEVICES
from cutlass_templates.tune import loop
from cutlass_templates.workload.reader import read_workload
from tests.host.helpers import command
from tests.host.stand_in import Benchmarker, StandIn, ints, rewritten

pytestmark = pytest.mark.usefixtures("fake_nvcc")
PROBLEM = ct.GemmProblem(512, 512, 512)


def names(problem, gpu="h100", effort="default"):
    configs = registry.candidate_families(problem, NAMED_DEVICES[gpu]).configs()[
        : loop.CANDIDATES[effort]
    ]
    return {registry.family_name(each) for each in configs} - {"dsl"}


def test_hoppers_builders_are_tried_only_at_the_most_effort():
    assert names(PROBLEM) == {"cute"}
    assert names(PROBLEM, effort="max") == {"cute", "collective"}
    assert names(replace(PROBLEM, epilogue="gate * up"), effort="max") == {"cute"}


@pytest.mark.parametrize(
    ("sizes", "is_shorter"),
    [((8192, 1024, 2048), True), ((1024, 2048, 8192), False), ((256, 65536, 1024), False)],
    ids=["large", "one wave", "few rows"],
)
def test_a_large_gemm_leaves_a_tile_with_no_cluster_to_the_most_effort(sizes, is_shorter):
    template = registry.candidate_families(ct.GemmProblem(*sizes), NAMED_DEVICES["h100"])
    ranked = ct.CuteGemmTemplate(template.problem, "h100").configs()[:16]
    count = template.count("default")
    tried, put_off = template.configs()[:count], template.configs()[count:16]
    assert (tried[:6], {*tried, *put_off}, bool(put_off)) == (ranked[:6], {*ranked}, is_shorter)
    assert {*put_off} <= {replace(each, cluster_m=1, cluster_n=1) for each in tried} - {*tried}
    assert template.count("max") == loop.CANDIDATES["max"]


def test_kernels_that_read_in_place_are_tried_early_only_where_a_copy_is_dear():
    unaligned = replace(PROBLEM, operand_alignment=2)
    assert names(unaligned) == {"cute"}
    assert names(unaligned, effort="max") == {"cute", "collective"}
    assert names(replace(unaligned, m=16, n=4096), effort="fast") == {"cute", "collective"}


@pytest.mark.parametrize(("size", "launches"), [(128, 0), (256, 1)])
def test_a_trivial_fp32_product_is_left_to_the_baseline(gpu, logged, size, launches):
    rewritten(lambda a, b: (a @ b).relu(), *[ints(size, size, dtype=torch.float)] * 2)
    assert (len(gpu.launches), "too small to repay" in logged.text) == (launches, not launches)


@pytest.mark.parametrize(
    ("k", "name", "value", "launches"),
    [(256, "", "", 1), (2048, "", "", 0), (2048, "EFFORT", "max", 1), (2048, "FORCE", 1, 1)],
)
def test_exact_fp32_is_tried_only_where_a_fusion_could_repay_it(
    gpu, setting, k, name, value, launches
):
    setting(name or "EFFORT", value)
    a, b = (ints(*shape, dtype=torch.float) for shape in ((1024, k), (k, 1024)))
    rewritten(lambda a, b: (a @ b).relu(), a, b)
    assert len(gpu.launches) == launches


@pytest.mark.parametrize("gpu", NAMED_DEVICES)
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32", "fp64"])
@pytest.mark.parametrize("epilogue", [None, "silu(gate) * up + x[m,n]"])
def test_every_named_gpu_has_kernels_for_every_dense_format(gpu, dtype, epilogue):
    template = CollectiveGemmTemplate(ct.GemmProblem(100, 99, 513, dtype, "rr", epilogue), gpu)
    assert len({template.generate(each).name for each in template.configs()}) >= 2


@pytest.mark.parametrize(
    ("options", "gpu", "cause"),
    [
        ({"dtype": "e4m3"}, "a100", "not e4m3"),
        ({"dtype": "fp32", "out_dtype": "fp64"}, "h100", "needs an fp64 product"),
        ({"sparse": True}, "a100", "sparse B needs a Hopper GPU"),
        ({"sparse": True, "dtype": "fp32"}, "h100", "sparse kernel multiplies bf16 and fp16"),
        ({"sparse": True, "epilogue": "gate * up"}, "h100", "gated pair"),
        ({"sparse": True, "batch": 2}, "h100", "in a batch"),
        ({"sparse": True, "k": 24}, "h100", "multiple of 16"),
    ],
)
def test_what_no_family_serves_is_refused_with_the_reason(options, gpu, cause):
    with pytest.raises(ct.CantImplementError, match=cause):
        registry.candidate_families(replace(PROBLEM, **options), NAMED_DEVICES[gpu])


def test_an_unknown_gpu_is_left_to_the_baseline_with_one_warning(monkeypatch, logged):
    monkeypatch.setattr(driver, "has_gpu", lambda: True)
    monkeypatch.setattr(driver, "describe", lambda _: replace(NAMED_DEVICES["a100"], capability=75))
    for _ in range(2):
        with pytest.raises(ct.CantImplementError, match="sm_75"):
            fallback.require_usable(torch.device("cuda", 0))
    assert logged.text.count("left to the baseline") == 1


def test_a_secondary_family_that_wins_is_shipped_and_served(monkeypatch, setting, capsys, tmp_path):
    gpu = StandIn(monkeypatch, real_stores=True)
    monkeypatch.setitem(loop.CANDIDATES, "max", 18)
    is_other = lambda caller: isinstance(caller.config, CollectiveConfig)  # noqa: E731
    monkeypatch.setattr(Benchmarker, "time_us", staticmethod(lambda x: 1.0 if is_other(x) else 2.0))
    winner = ct.autotune(PROBLEM, effort="max").winner
    assert is_other(winner)
    assert command(capsys, "cache", "export", tmp_path / "bundle.zip").status == 0

    setting("CACHE_DIR", tmp_path / "server")
    setting("NVCC", tmp_path / "none")
    assert command(capsys, "cache", "import", tmp_path / "bundle.zip").status == 0
    assert command(capsys, "cache", "verify").status == 0
    log.counters.clear()
    ct.gemm(ints(512, 512), ints(512, 512).T)
    assert (gpu.launches[-1].job.name, log.counters) == (winner.name, {})
    assert winner.precompile().name == "kernel.so"


def test_a_family_with_no_compiler_gives_way_unless_it_has_a_winner(monkeypatch):
    StandIn(monkeypatch, real_stores=True)
    tuned = ct.autotune(PROBLEM, effort="fast").winner

    def missing():
        raise BuildError("no compiler")

    cute = replace(registry.FAMILIES["cute"], find_compiler=missing)
    monkeypatch.setitem(registry.FAMILIES, "cute", cute)
    assert ct.autotune(PROBLEM, effort="fast").winner.name == tuned.name
    other = ct.autotune(PROBLEM.with_sizes({"n": 64}), effort="none").winner
    assert isinstance(other.config, CollectiveConfig)


def test_the_commands_take_a_family(capsys, tmp_path):
    assert "ct::Dmma<" in command(capsys, "render", "8x8x8", "--dtype", "fp64").out
    assert "ct::Builder<" in command(capsys, "render", "8x8x8", "--family", "collective").out
    refused = command(capsys, "render", "8x8x8", "--dtype", "fp64", "--family", "cute")
    assert "not fp64" in refused.err
    path = tmp_path / "work.csv"
    path.write_text("op,m,n,k,dtype\nmm,64,64,64,fp64\nsparse,64,64,64,fp16\nmm,64,64,64,bf16")
    done = command(capsys, "warm", path, "--top", 1, "--json", "--family", "collective")
    assert (done.status, done.out.count("kernel.so")) == (0, 3)


def test_recorded_rows_keep_alignment_and_sparsity(monkeypatch, tmp_path):
    gpu = StandIn(monkeypatch, real_stores=True)
    with ct.record(path := tmp_path / "work.csv"):
        ct.gemm(ints(8, 34), ints(16, 34).T)
        ct.gemm(ints(8, 32), SparseWeight(torch.zeros(32, 16, dtype=torch.bfloat16)))
    first, second = (row.problem() for _, row in read_workload(path).rows)
    assert (first.operand_alignment, first.sparse, second.sparse) == (4, False, True)
    assert len(gpu.launches) == 2


def test_a_row_that_gives_no_alignment_serves_an_unaligned_call(monkeypatch, setting):
    gpu = StandIn(monkeypatch, real_stores=True)
    winner = ct.autotune(ct.GemmProblem(8, 16, 33), effort="none").winner
    setting("FROZEN", 1)
    a, b = ints(8, 33), ints(16, 33).T
    assert torch.equal(ct.gemm(a, b), a @ b)
    assert gpu.launches[-1].job.name == winner.name


@pytest.mark.parametrize("layout", ["rc", "cc", "rr"])
def test_a_k_that_the_kernel_cannot_load_is_padded_with_zeros(gpu, layout):
    problem = ct.GemmProblem(8, 16, 32, layout=layout).with_free_sizes()
    a, b = ints(8, 33), ints(33, 16)
    assert torch.equal(CollectiveGemmTemplate(problem, "a100").generate()(a, b), a @ b)
    assert gpu.values[-1][0].shape == (8, 48)


def test_an_fp64_region_keeps_the_digits_of_its_constants(gpu, setting):
    setting("FORCE", 1)

    def function(a, b, c):
        return F.gelu(0.1234567890123 * (a @ b) + c)

    inputs = [ints(16, 16, dtype=torch.double, seed=seed) for seed in range(3)]
    found = rewritten(function, *inputs)(*inputs)
    torch.testing.assert_close(found, function(*inputs), rtol=1e-14, atol=1e-14)
    assert "erf" in gpu.problems[-1].epilogue
    assert gpu.launches[-1].job.binary_file == "kernel.so"


def test_fp64_work_behind_a_narrower_product_is_left_to_the_baseline(gpu):
    inputs = ints(16, 16), ints(16, 16), ints(16, 16, dtype=torch.double)
    rewritten(lambda a, b, c: (a @ b).relu() + (c * 3).float() + c, *inputs)
    assert all(
        x.dtype.name != "fp64" for x in (*gpu.problems[-1].inputs, *gpu.problems[-1].outputs)
    )
