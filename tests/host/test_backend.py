"""The backend's plumbing, through the real Inductor on the CPU."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.runtime import compile_tasks
from torch._inductor.triton_bundler import TritonBundler
from torch._inductor.utils import fresh_cache

import cutlass_templates as ct
from cutlass_templates import compat
from cutlass_templates.inductor import post_grad
from cutlass_templates.inductor.autotune import baseline, benchmark
from cutlass_templates.tune import api
from tests.host.stand_in import ints, rewritten

A, B = ints(24, 16), ints(16, 32)


@pytest.fixture(autouse=True)
def _fresh():
    with fresh_cache(), config.patch({"cpp.weight_prepack": False}):
        yield
    torch.compiler.reset()


def test_a_cpu_model_is_left_to_the_baseline_with_the_reason(logged):
    compiled = torch.compile(
        lambda a, b: a @ b, backend="cutlass", mode="max-autotune-no-cudagraphs"
    )
    assert torch.equal(compiled(A, B), A @ B)
    assert "left to the baseline, since it is on cpu" in logged.text


class Noting(CustomGraphPass):
    runs = 0

    def __call__(self, graph):
        Noting.runs += 1

    def uuid(self):
        return "noting"


def test_the_users_own_pass_still_runs():
    Noting.runs = 0
    options = {"post_grad_custom_post_pass": Noting()}
    torch.compile(lambda a, b: a @ b, backend="cutlass", options=options)(A, B)
    assert Noting.runs == 1


def test_the_uuid_follows_settings_and_chained_passes(setting):
    def uuid(theirs=None):
        options = ct.inductor_options(options={"post_grad_custom_post_pass": theirs})
        return options["post_grad_custom_post_pass"].uuid()

    plain = uuid()
    assert plain == uuid() != uuid(Noting())
    assert uuid(lambda graph: None) is None
    setting("FORCE", 1)
    assert uuid() != plain


def test_options_hold_the_mode():
    assert ct.inductor_options()["max_autotune"]
    assert ct.inductor_options("default")["max_autotune_gemm_backends"] == "ATEN"
    with pytest.raises(ct.InvalidInputError, match="unknown mode 'fastest'"):
        ct.inductor_options("fastest")


def epilogues(gpu):
    return [problem.epilogue for problem in gpu.problems]


@pytest.mark.parametrize("forced", [False, True])
def test_our_kernel_joins_the_table_of_each_operation(gpu, setting, forced):
    def function(a, b, row, batch):
        return a @ b, torch.addmm(row, a, b, alpha=2), torch.bmm(batch, batch.mT)

    setting("FORCE", int(forced))
    inputs = (A, B, ints(24, 1), ints(3, 8, 16))
    found = torch.compile(function, backend="cutlass")(*inputs)
    torch.testing.assert_close(found, function(*inputs), rtol=0, atol=0)
    assert sorted(epilogues(gpu)) == ["(acc * 2.0) + x0[m]", "acc", "acc"]


def test_the_baseline_wins_when_it_is_faster(gpu, logged):
    gpu.ours_us = lambda *_: 11.0
    assert torch.equal(torch.compile(torch.mm, backend="cutlass")(A, B), A @ B)
    assert not epilogues(gpu)
    assert "no faster than cuBLAS" in logged.text


def test_other_compilations_never_see_our_kernels(gpu):
    torch.compile(lambda a, b: a @ b, options=ct.inductor_options("default"))(A, B)
    assert epilogues(gpu) == ["acc"]
    stock = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "ATEN"}
    torch.compile(lambda a, b: b.T @ a.T, options=stock)(A, B)
    assert epilogues(gpu) == ["acc"]


def test_cached_code_finds_our_dispatcher(gpu):
    def function(a, b):
        return a @ b

    hits = torch._dynamo.utils.counters["inductor"]
    before = hits["fxgraph_cache_hit"]
    for _ in range(2):
        torch.compiler.reset()
        torch.compile(function, backend="cutlass")(A, B)
    assert (hits["fxgraph_cache_hit"] - before, epilogues(gpu)) == (1, ["acc", "acc"])


def test_our_failure_costs_one_warning_and_not_the_model(gpu, monkeypatch, setting, logged):
    def fail(*_):
        raise ct.BuildError("nvcc was not found")

    monkeypatch.setattr(api, "tuned", fail)
    with pytest.raises(Exception, match="nvcc was not found"):
        torch.compile(lambda a, b: a @ b, backend="cutlass")(A, B)
    setting("STRICT", 0)
    found = torch.compile(lambda a, b: (a @ b, b.T @ a.T), backend="cutlass")(A, B)
    assert torch.equal(found[0], A @ B)
    assert [x.levelname for x in logged.records].count("WARNING") == 1


def test_a_padded_weight_is_read_in_the_layout_that_inductor_gives_it(gpu, setting, logged):
    """Inductor pads an odd N in this way, and settles the padded weight's strides late."""

    def padded(a, weight):
        return a @ torch.constant_pad_nd(weight.T, [0, 3, 0, 0])

    setting("FORCE", 1)
    weight = ints(29, 16)
    logged.set_level("DEBUG", "cutlass_templates")
    assert torch.equal(torch.compile(padded, backend="cutlass")(A, weight), padded(A, weight))
    assert len(gpu.launches) == 1
    assert "copying argument" not in logged.text


@pytest.mark.parametrize("named", [None, "/mine/ptxas"])
def test_triton_gets_the_ptxas_of_inductors_workers(named, monkeypatch, tmp_path):
    """Each release of torch looks for it in one of these two folders."""
    for folder in ("bin", "_inductor/bin"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "ptxas").touch(0o755)
    monkeypatch.setattr(compile_tasks, "__file__", str(tmp_path / "_inductor/runtime/tasks.py"))
    choose = compile_tasks._set_triton_ptxas_path
    monkeypatch.setattr(compat, "set_triton_ptxas_path", getattr(choose, "__wrapped__", choose))
    with mock.patch.dict(os.environ, TRITON_PTXAS_PATH=named or ""):
        if not named:
            del os.environ["TRITON_PTXAS_PATH"]
        ct.inductor_options()
        assert os.environ["TRITON_PTXAS_PATH"].startswith(named or str(tmp_path))


def test_triton_forgets_the_ptxas_of_an_earlier_compilation(monkeypatch, tmp_path, request):
    version = pytest.importorskip("triton.backends.nvidia.compiler").get_ptxas_version
    request.addfinalizer(version.cache_clear)
    version(90)
    (other := tmp_path / "ptxas").write_text("#!/bin/sh\necho release 12.1, another")
    other.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(other))
    ct.inductor_options()
    assert "another" in version(90)


@pytest.mark.skipif(not post_grad._INFERENCE_AWARE, reason="this torch has no such passes")
@pytest.mark.parametrize("is_inference", [True, False])
def test_a_users_pass_is_told_of_inference(is_inference):
    told = []

    class Aware(post_grad._INFERENCE_AWARE):
        def __call__(self, graph, is_inference):
            told.append(is_inference)

        def uuid(self):
            return None

    options = {"post_grad_custom_post_pass": Aware()}
    compiled = torch.compile(lambda a, b: a @ b, backend="cutlass", options=options)
    compiled(A.clone().requires_grad_(not is_inference), B)
    assert told == [is_inference]


WITHOUT_A_NAME = """
import torch
a = torch.ones(8, 8)
torch.compile(lambda a: a.T @ a, mode="max-autotune")(a)  # torch loads its own users of these
del torch._inductor.lowering.register_lowering, torch._inductor.utils.clear_on_fresh_cache
import cutlass_templates as ct
print(int(torch.compile(lambda a: a @ a, backend="cutlass")(a).sum()))
print(int(torch.compile(lambda a: a @ a.T, options=ct.inductor_options(None))(a).sum()))
print(ct.CuteGemmTemplate(ct.GemmProblem(8, 8, 8), "h100").generate().name[:7])
"""


def test_a_torch_that_lacks_a_private_name_runs_the_baseline_with_one_warning(setting):
    setting("STRICT", 0)
    done = subprocess.run([sys.executable, "-c", WITHOUT_A_NAME], capture_output=True, text=True)
    assert done.stdout.split() == ["512", "512", "cutlass"], done.stderr
    assert done.stderr.count("does not work with torch") == 1


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed = torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize("option", ["pipeline_max_autotune_gemm", "distributed_max_autotune_gemm"])
def test_a_table_that_is_timed_elsewhere_is_not_joined(gpu, one_rank, option):
    races = []
    gpu.ours_us = lambda task, against: races.append(against) or 1.0
    compiled = torch.compile(lambda a, b: a @ b, backend="cutlass", options={option: True})
    assert torch.equal(compiled(A, B), A @ B)
    assert (races, epilogues(gpu)) == ([benchmark.Against.INDUCTOR], ["acc"])


def test_a_nested_compilation_leaves_the_enclosing_ones_bundler_alone(gpu, monkeypatch):
    def comparing(task, ours, against, device, subgraph):
        bundle = TritonBundler._entries
        if against is benchmark.Against.ANY_M:
            baseline.for_any_m(task.at(0), device)
        assert TritonBundler._entries is bundle is not None
        return benchmark.Outcome(1.0, 10.0)

    monkeypatch.setattr(benchmark, "run", comparing)
    baseline.for_any_m.cache_clear()
    a = A.clone()
    torch._dynamo.mark_dynamic(a, 0)
    torch.compile(lambda a, b: (a @ b).relu(), backend="cutlass")(a, B)
    assert (baseline.for_any_m.cache_info().misses, len(gpu.launches)) == (1, 1)


def test_our_pass_works_inside_another_pass_manager(gpu, setting):
    setting("FORCE", 1)
    options = ct.inductor_options(None)
    ours = options["post_grad_custom_post_pass"]
    options["post_grad_custom_post_pass"] = lambda graph: ours(graph)
    x, up, down = ints(24, 16), ints(16, 32), ints(32, 8)
    found = torch.compile(lambda x: (x @ up).relu() @ down, options=options)(x)
    assert torch.equal(found, (x @ up).relu() @ down)
    assert [bool(x.kernel) for x in ct.report()] == [True, True]
    launches = len(gpu.launches)
    torch.compile(lambda x: x @ up, options=options | {"post_grad_custom_post_pass": None})(x)
    assert len(gpu.launches) == launches


def test_with_no_mode_a_compilation_prints_nothing(gpu, capfd, recwarn):
    torch.storage._reset_warn_typed_storage_removal()  # a process gets this one only once
    torch.compile(lambda x, w: x @ w, backend="cutlass")(ints(24, 16), ints(16, 32))
    assert gpu.launches and capfd.readouterr() == ("", "")
    assert [str(x.message) for x in recwarn if issubclass(x.category, UserWarning)] == []


def test_a_terminal_has_one_line_for_a_graph(gpu, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    rewritten(lambda x, w: ((x @ w).relu() @ w).relu(), ints(24, 16), ints(16, 16))
    shown = capsys.readouterr().err
    assert "tuning a graph's GEMMs" in shown and "2/2" in shown
