"""`ct.register_template`: a user's template competes, is stored, and loads in another process."""

import importlib.metadata
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import fresh_cache

import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.codegen.families import registered, registry
from cutlass_templates.errors import OtherSizesError
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.runtime import program
from cutlass_templates.tune import loop
from cutlass_templates.tune.gpu_benchmarker import GpuBenchmarker
from cutlass_templates.warm import remote
from examples import custom_template
from examples.custom_template import SimpleConfig, SimpleGemmTemplate
from tests.host.helpers import command
from tests.host.stand_in import Benchmarker, ints
from tests.host.stores import H100
from tests.host.torch_kernel import compute

ROOT = Path(__file__).parents[2]
PROBLEM = ct.GemmProblem(64, 32, 16, epilogue="relu(acc)")
W = ints(32, 16)
WINNER = "SimpleGemmTemplate: SimpleConfig(tile=32)"


@pytest.fixture
def gpu(machine, monkeypatch):
    """A user's config with a tile of 32 is the fastest."""
    is_fast = lambda caller: ": " in str(caller.config) and "32" in str(caller.config)  # noqa: E731
    monkeypatch.setattr(Benchmarker, "time_us", staticmethod(lambda x: 2.0 - is_fast(x)))
    return machine


def unregister(gpu):
    registered._entries.clear()
    gpu.restart()


def gemm(m=64):
    assert torch.equal(ct.gemm(a := ints(m, 16), W.T, "relu(acc)"), (a @ W.T).relu())


def compiled(m=64, **options):
    def layer(a, w):
        return F.linear(a, w).relu()

    function = torch.compile(layer, backend="cutlass", **options)
    assert torch.equal(function(a := ints(m, 16), W), layer(a, W))
    return function


def is_users(launch):
    return "shared-memory GEMM" in launch.job.source


def test_the_example_runs_inside_a_compiled_model(gpu, setting):
    setting("FAMILY", "SimpleGemmTemplate")
    setting("FORCE", 1)
    ct.report(clear=True)
    with fresh_cache():
        assert custom_template.run_compiled("cpu") < 1e-5
    assert [*map(is_users, gpu.launches)] == [True, True]
    assert [(x.kernel, x.config) for x in ct.report()] == [(name, WINNER) for name in gpu.ran]
    assert set(gpu.ran) <= set(gpu.checked)


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_it_is_tried_beside_all_of_our_candidates(gpu, effort):
    def tried():
        return {str(x.config) for x in ct.autotune(PROBLEM, effort=effort).candidates}

    ours = tried()
    assert ct.register_template(SimpleGemmTemplate) is SimpleGemmTemplate
    assert tried() - ours == {WINNER.replace("32", x) for x in ("8", "16", "32")}
    assert ours < tried()
    assert ct.autotune(PROBLEM, effort=effort).winner.config.value == SimpleConfig(32)
    assert log.counters["tuned"] == 2


@pytest.mark.parametrize("run", [gemm, compiled])
def test_registering_hides_no_newcomer_and_spoils_nothing_for_others(gpu, run):
    with fresh_cache():
        run()
        ct.register_template(SimpleGemmTemplate)
        run()
        assert [*map(is_users, gpu.launches)] == [False, True]
        before = gpu.ran
        for name in before[::-1]:
            gpu.restart()
            run()
            assert (gpu.ran, log.counters) == ([name], {})
            registered._entries.clear()


def test_a_wrong_kernel_is_rejected(gpu, logged):
    ct.register_template(SimpleGemmTemplate)
    gpu.wrong = {SimpleGemmTemplate(PROBLEM, H100).generate(SimpleConfig(32)).name}
    gemm()
    assert not gpu.wrong & {*gpu.ran}
    assert f"{WINNER}) is rejected" in logged.text


@pytest.mark.parametrize(
    ("dtype", "narrower", "epilogue"),
    [("fp32", torch.half, None), ("fp32", torch.half, "relu(acc)"), ("fp64", torch.float, None)],
)
def test_a_kernel_that_drops_precision_is_rejected(gpu, monkeypatch, dtype, narrower, epilogue):
    class AnyType(SimpleGemmTemplate):
        def launch(self, config):
            return SimpleGemmTemplate(replace(self.problem, dtype="fp32"), H100).launch(config)

    def rounding(plan, values):
        compute(plan, [values[0].to(narrower).to(values[0].dtype), *values[1:]])

    ct.register_template(AnyType)
    problem = ct.GemmProblem(40, 24, 4096, dtype, epilogue=epilogue)
    caller = registry.candidate_families(problem, H100).members["anytype"].generate()
    benchmarker = GpuBenchmarker(problem, torch.device("cpu"))
    assert benchmarker._mismatch(caller) is None
    monkeypatch.setattr(program.Plan, "_launch", rounding)
    assert f"less precise than {dtype}" in benchmarker._mismatch(caller)
    fused = registry.candidate_families(replace(problem, epilogue="acc / 3"), H100)
    assert ("anytype" in fused.members) == (dtype == "fp32")


def test_it_serves_a_problem_that_no_family_of_ours_takes(gpu, setting):
    class Integers(SimpleGemmTemplate):
        def launch(self, config):
            return SimpleGemmTemplate(replace(self.problem, dtype="fp32"), H100).launch(config)

    a, b = ints(64, 16, dtype=torch.int16), ints(16, 32, dtype=torch.int16)
    with pytest.raises(ct.CantImplementError):
        ct.gemm(a, b)
    ct.register_template(Integers)
    ct.report(clear=True)
    setting("FORCE", 1)
    with fresh_cache():
        found = [ct.gemm(a, b), torch.compile(torch.mm, backend="cutlass")(a, b)]
    assert all(torch.equal(each, a @ b) for each in found)
    assert all(map(is_users, gpu.launches))
    assert ct.report()[-1].config.startswith("Integers: ")
    assert "Integers: " in str(ct.autotune(ct.GemmProblem(64, 32, 16, "int16", "rr")))


class WholeTiles(SimpleGemmTemplate):
    def configs(self):
        return [x for x in super().configs() if self.problem.m % x.tile == 0]


class KnowsM(SimpleGemmTemplate):
    def globals(self):
        return f"{super().globals()} // for M = {self.problem.m}"


@pytest.mark.parametrize("kind", [WholeTiles, KnowsM])
@pytest.mark.parametrize("m", [48, 50])
def test_a_kernel_never_runs_at_a_size_that_its_template_would_not_give_it(gpu, kind, m, logged):
    ct.register_template(kind)
    gemm()
    gemm(m)
    assert (len(set(gpu.ran)), log.counters["tuned"]) == (2, 2)
    with pytest.raises(OtherSizesError):
        gpu.launches[0]([ints(m, 16), W.T])

    with fresh_cache():
        function = compiled(dynamic=True)
        gpu.launches.clear()
        for rows in (m, 64):
            assert torch.equal(function(a := ints(rows, 16), W), F.linear(a, W).relu())
    assert [*map(is_users, gpu.launches)] == [True]
    assert "runs eagerly" in logged.text


def test_a_kernel_for_any_size_serves_its_whole_bucket(gpu):
    ct.register_template(SimpleGemmTemplate)
    gemm()
    gemm(50)
    assert (len(set(gpu.ran)), log.counters["tuned"]) == (1, 1)


class Plain(SimpleGemmTemplate):
    def configs(self):
        return [{"tile": 32, "note": 'it\'s "text" \\ \u00e9 %41'}, {"tile": 16, "note": [1]}]

    def launch(self, config):
        return super().launch(SimpleConfig(config["tile"]))


class Twin(SimpleGemmTemplate):
    def configs(self):
        return [SimpleConfig(16), SimpleConfig(8)]

    def globals(self):
        return f"{super().globals()} // a twin"


@pytest.fixture
def specs(monkeypatch):
    found, make = [], dispatch.make_spec

    def made(task, routes):
        spec = make(task, routes)
        if routes:  # those of the look ahead have none
            found.append(spec)
        return spec

    monkeypatch.setattr(dispatch, "make_spec", made)
    return found


def exported(spec, m=64):
    found = torch.ops.cutlass_templates.fused_one(spec, [a := ints(m, 16), W.T])
    assert torch.equal(found, (a @ W.T).relu())


@pytest.mark.parametrize("kinds", [[Plain], [Twin, SimpleGemmTemplate]])
def test_any_config_travels_in_a_bundle_and_a_spec(gpu, kinds, specs):
    for each in kinds:
        ct.register_template(each)
    gemm()
    with fresh_cache():
        compiled()
    (name,), config = set(gpu.ran), ct.autotune(PROBLEM).winner.config
    assert not set(specs[-1]) & {'"', "\\"}
    assert config.value in (Plain.configs(None)[0], SimpleConfig(32))
    gpu.ship()
    gpu.upgrade()
    with fresh_cache():
        compiled()
    gemm(50)
    exported(specs[0], 1000)
    assert (gpu.ran, log.counters) == ([name] * 3, {})
    assert ct.autotune(PROBLEM).winner.config == config


def test_two_templates_may_share_a_config_type(gpu, setting):
    ct.register_template(Twin)
    ct.register_template(SimpleGemmTemplate)
    assert len({x.name for x in ct.autotune(PROBLEM).candidates if ": " in str(x.config)}) == 5
    setting("FAMILY", "twin")
    for _ in range(2):
        assert "a twin" in ct.autotune(PROBLEM).winner.source
    assert log.counters["tuned"] == 2


def test_a_process_that_has_not_registered_runs_it_only_at_its_own_sizes(gpu, specs, logged):
    ct.register_template(SimpleGemmTemplate)
    with fresh_cache():
        compiled()
    gemm(64)
    name = gpu.ran[0]
    gpu.ship()
    unregister(gpu)
    gemm()
    exported(specs[0])
    exported(specs[0], 50)
    assert gpu.ran == [name] * 2
    assert "import the version of examples.custom_template" in logged.text


def test_a_spec_with_no_template_and_no_binary_names_the_module(gpu, specs, setting, tmp_path):
    ct.register_template(SimpleGemmTemplate)
    with fresh_cache():
        compiled()
    unregister(gpu)
    setting("CACHE_DIR", tmp_path / "empty")
    with pytest.raises(ct.CantImplementError, match=r"import examples\.custom_template before"):
        exported(specs[0])
    setting("STRICT", 0)
    exported(specs[0])
    assert not gpu.launches
    ct.register_template(SimpleGemmTemplate)
    exported(specs[0])
    assert [*map(is_users, gpu.launches)] == [True]


def test_an_edit_is_searched_again_but_an_upgrade_or_a_new_field_is_not(gpu, tmp_path):
    jinja = Path(shutil.copy(ROOT / "examples/simple_gemm.cu.jinja", tmp_path))

    @dataclass(frozen=True)
    class Later:
        tile: int
        stages: int = 2

    def tune(config_type):
        @ct.register_template
        class Mine(SimpleGemmTemplate):
            template_file = jinja

            def configs(self):
                return [config_type(16), config_type(32)]

        gpu.restart()
        ct.autotune(PROBLEM)
        return log.counters["tuned"], log.counters["checked"]

    assert tune(SimpleConfig) == (1, 0)
    fingerprint = registry.fingerprint()
    assert tune(Later) == (0, 1)
    gpu.upgrade()
    assert (tune(Later), registry.fingerprint()) == ((0, 1), fingerprint)
    assert tune(lambda tile: Later(tile, stages=3)) == (1, 0)
    jinja.write_text(jinja.read_text() + "// faster\n")
    assert registry.fingerprint() != fingerprint
    assert tune(Later) == (1, 0)


def test_a_template_that_raises_costs_one_warning_and_no_problem(gpu, setting, logged):
    @ct.register_template
    class Broken(SimpleGemmTemplate):
        def context(self, config):
            raise KeyError("oops")

    with pytest.raises(KeyError):
        gemm()
    setting("STRICT", 0)
    gemm()
    gemm(1000)
    assert (len(gpu.launches), logged.text.count("Broken failed on")) == (2, 1)


def test_a_kernel_that_does_not_build_fails_no_row(gpu, fake_nvcc, capsys, tmp_path, logged):
    ct.register_template(SimpleGemmTemplate)
    fake_nvcc.before_each_build("if grep -q shared-memory kernel.cu; then echo error; exit 1; fi")
    (path := tmp_path / "work.csv").write_text("m,n,k,epilogue\n64,32,16,relu(acc)")
    assert command(capsys, "warm", path).status == 0
    assert "nvcc failed on" in logged.text
    assert loop.stored(registry.candidate_families(PROBLEM, H100))


def test_warm_builds_and_tunes_it(gpu, capsys, tmp_path):
    ct.register_template(Plain)
    (path := tmp_path / "work.csv").write_text("m,n,k,epilogue\n64,32,16,relu(acc)")
    results = [json.loads(command(capsys, "warm", path, "--json").out) for _ in range(2)]
    assert [(x["compiled"], x["tuned"], x["failed"]) for x in results] == [(8, 1, 0), (0, 0, 0)]
    gpu.ship()
    gemm()
    assert [*map(is_users, gpu.launches)] == [True]
    refused = command(capsys, "warm", path, "--dry-run", "--family", "other")
    assert (
        "unknown family 'other'; use one of cute, collective, dsl, gemv, quantized, plain"
        in refused.err
    )


def test_a_gpu_node_needs_the_same_template():
    ct.register_template(SimpleGemmTemplate)
    (path,), (fingerprint,) = registered.import_paths().values(), registered.fingerprints().values()
    registered._entries.clear()
    remote._register(path, fingerprint)
    assert registered.classes() == {"simplegemmtemplate": SimpleGemmTemplate}
    with pytest.raises(ct.CutlassTemplatesError, match="another version of the template"):
        remote._register(path, "another")
    with pytest.raises(ct.CutlassTemplatesError, match="install it on each node"):
        remote._register("__main__:Mine", fingerprint)


SECOND_PROCESS = """
import pytest, torch, cutlass_templates as ct
from cutlass_templates import log
from tests.host.stand_in import StandIn, ints
gpu = StandIn(pytest.MonkeyPatch(), real_stores=True)
torch._inductor.config.cpp.vec_isa_ok = False
torch.compile(lambda a, w: (a @ w.T).relu(), backend="cutlass")(ints(64, 16), ints(32, 16))
hits = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
print(hits, log.counters["tuned"], "shared-memory" in gpu.launches[0].job.source)
"""


def test_an_entry_point_registers_it_for_inductors_cache(fake_nvcc, tmp_path, monkeypatch, setting):
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    points = "simple = examples.custom_template:SimpleGemmTemplate\nlost = no_such_module:Mine\n"
    (info / "entry_points.txt").write_text(f"[cutlass_templates.templates]\n{points}")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{tmp_path}")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    setting("FAMILY", "SimpleGemmTemplate")
    command = [sys.executable, "-c", SECOND_PROCESS]
    runs = [subprocess.run(command, capture_output=True, text=True, cwd=ROOT) for _ in range(2)]
    assert [each.stdout for each in runs] == ["0 1 True\n", "1 0 True\n"], runs[0].stderr
    assert runs[0].stderr.count("cannot register the template no_such_module:Mine") == 1


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (SimpleConfig, "takes a CUTLASSTemplate subclass"),
        ("Mine", "takes a CUTLASSTemplate subclass"),
        (ct.CuteGemmTemplate, "is built in"),
        (type("Mine", (ct.CUTLASSTemplate,), {"__module__": "mine"}), "must define `configs`"),
        (type("Gemv", (SimpleGemmTemplate,), {}), "cannot name a family"),
        (type("Mine", (Twin,), {"template_file": "/no/such.jinja"}), "does not exist"),
        (type("Mine", (Twin,), {"__init__": lambda self, problem: None}), r"\(problem, gpu\)"),
        (type("Twin", (Twin,), {"__module__": "another"}), "has already registered a Twin"),
    ],
)
def test_bad_input_is_refused_with_the_cause(kind, cause):
    ct.register_template(Twin)
    with pytest.raises(ct.InvalidInputError, match=cause):
        ct.register_template(kind)
    assert list(registered.classes().values()) == [Twin]


def test_the_version_is_the_installed_packages():
    assert ct.__version__ == importlib.metadata.version("cutlass-templates")
