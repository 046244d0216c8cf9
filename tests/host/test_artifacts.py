"""Keys that outlast an upgrade, and kernels that a later release launches with no template."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch._inductor.utils import fresh_cache

import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.bench.inputs import make_inputs
from cutlass_templates.build.binaries import get_binary
from cutlass_templates.codegen import sources
from cutlass_templates.codegen.canonical import canonical, matches
from cutlass_templates.codegen.families import hopper
from cutlass_templates.codegen.families.registry import FAMILIES
from cutlass_templates.inductor.lowering import dispatch
from cutlass_templates.runtime import driver, packing
from cutlass_templates.runtime.artifact import Artifact
from cutlass_templates.runtime.binding import bind
from tests.host.stand_in import ints
from tests.host.stores import H100, served, template_of

HERE = Path(__file__).with_name("artifacts_format_1")
PROBLEM = ct.GemmProblem(64, 32, 16, epilogue="relu(acc)")
DENSE_FAMILIES = [each for each in FAMILIES if each != "quantized"]
A, W, UP, K = ints(64, 16), ints(32, 16), ints(16, 32), ints(8, 32)


@pytest.fixture
def gpu(machine):
    return machine


def gemm():
    assert torch.equal(ct.gemm(A, W.T, "relu(acc)"), (A @ W.T).relu())


def model(x, w, up, k):
    y = F.linear(x, w).relu()
    return F.linear(F.linear(y, up), w), F.linear(y, k)


def compiled():
    with fresh_cache():
        found = torch.compile(model, backend="cutlass")(A, W, UP, K)
    torch.testing.assert_close(found, model(A, W, UP, K), rtol=0, atol=0)


def exported(spec):
    found = torch.ops.cutlass_templates.fused_one(spec, [A, W.T])
    assert torch.equal(found, (A @ W.T).relu())


@pytest.fixture
def spec(gpu, monkeypatch):
    """That of `PROBLEM` in a compiled model."""
    specs, make = [], dispatch.make_spec
    monkeypatch.setattr(dispatch, "make_spec", lambda *x: specs.append(make(*x)) or specs[-1])
    with fresh_cache():
        torch.compile(lambda a, w: F.linear(a, w).relu(), backend="cutlass")(A, W)
    return specs[-1]


def names():
    return {family: template_of(family, PROBLEM).generate().name for family in FAMILIES}


@pytest.mark.parametrize(
    ("header", "renamed"),
    [
        ("include/ct/unused.cuh", set()),
        ("collective/include/collective/dmma.cuh", set()),
        ("include/ct/split_k.cuh", {"cute"}),
        ("gemv/include/gemv/gemv.cuh", {"gemv"}),
        ("include/ct/math.cuh", {"cute", "collective", "gemv", "quantized"}),
        ("dsl/ct_dsl/ptx.py", {"dsl"}),
    ],
)
def test_a_header_renames_only_the_kernels_that_include_it(gpu, header, renamed):
    def key():
        return ct.CuteGemmTemplate(PROBLEM, H100).make_key(ct.GemmConfig())

    before, key_before = names(), key()
    with (gpu.templates / header).open("a") as file:
        file.write("\n")
    assert {name for name, kernel in names().items() if kernel != before[name]} == renamed
    assert (key() != key_before) == ("cute" in renamed)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("int x;", ""),
        ('  #  include "a.h"', "a.h"),
        ("#include <a.h>", "a.h"),
        ('#include "include/a.h"', "a.h"),
        ('#if __has_include("a.h")', "a.h"),
        ('#include "x/b.h"', "a.h x/b.h x/c.h"),
        ("#include CHOSEN", "a.h d.h x/b.h x/c.h"),
    ],
)
def test_each_way_to_include_a_header_is_followed(source, expected):
    own = {"a.h": "", "d.h": "", "x/b.h": '#include "c.h"', "x/c.h": '#include "../a.h"'}
    found = sources.included(source, (*own.items(), ("cutlass/half.h", "")))
    assert {name for name, _ in found} == {*expected.split(), "cutlass/half.h"}


def test_a_new_field_matches_only_while_it_holds_its_default():
    @dataclass(frozen=True)
    class Later:
        tile: int = 32
        stages: int = 2
        order: tuple = field(default_factory=tuple)

    assert matches({"tile": 16}, Later(16))
    assert matches([{"tile": 16}], (Later(16),))
    assert matches(canonical(Later(16, 3, (1,))), Later(16, 3, (1,)))
    assert not matches({"tile": 16}, Later())
    assert not matches({"tile": 16}, Later(16, stages=3))
    assert not matches({"tile": 16, "gone": 1}, Later(16))
    assert not matches(1, True)


def test_a_winner_outlasts_a_new_field_and_a_new_ranking(gpu, cache_dir, monkeypatch):
    winner = ct.autotune(PROBLEM).winner
    (path,) = cache_dir.glob("winners/*/*.json")
    record = json.loads(path.read_text())
    assert record["winner"]["config"].pop("split_k") == 1
    path.write_text(json.dumps(record))
    ranked = hopper._ranked
    monkeypatch.setattr(hopper, "_ranked", lambda *args: ranked(*args)[::-1])
    gpu.restart()
    assert (ct.autotune(PROBLEM).winner.name, log.counters) == (winner.name, {})


@pytest.mark.parametrize("family", DENSE_FAMILIES)
def test_a_changed_winner_is_checked_once_before_it_runs(gpu, family, setting):
    setting("FAMILY", family)
    gemm()
    before = gpu.ran
    gpu.upgrade()
    gemm()
    assert gpu.checked == gpu.ran != before
    assert log.counters == {"checked": 1, "compiled": 1}
    gpu.restart()
    gemm()
    assert (gpu.checked, log.counters) == ([], {})


def test_a_changed_launch_is_checked_too(gpu, spec, monkeypatch):
    launch = ct.CuteGemmTemplate.launch
    monkeypatch.setattr(
        ct.CuteGemmTemplate, "launch", lambda *args: replace(launch(*args), dependent=False)
    )
    for run in (gemm, lambda: exported(spec)):
        gpu.restart()
        run()
        assert (gpu.checked, log.counters) == (gpu.ran, {"checked": 1})


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_changed_winner_that_is_wrong_never_runs(gpu, spec, is_exported):
    config = ct.autotune(PROBLEM).winner.config
    gpu.upgrade()
    gpu.wrong = {ct.CuteGemmTemplate(PROBLEM, H100).generate(config).name}
    for tunings in (1, 0):
        exported(spec) if is_exported else gemm()
        assert (len(gpu.ran), gpu.wrong & {*gpu.ran}) == (1, set())
        assert (log.counters["tuned"], bool(gpu.checked)) == (tunings, bool(tunings))
        gpu.restart()


@pytest.mark.parametrize("family", DENSE_FAMILIES)
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_later_release_serves_a_bundle_with_no_compiler(gpu, family, frozen, setting, no_dsl):
    setting("FAMILY", family)
    gemm()
    (then,) = gpu.launches
    gpu.ship()
    gpu.upgrade()
    gpu.edit("cute/gemm.cu.jinja", "{{ threads }}", "{{ threads + 32 }}")
    setting("FROZEN", frozen)
    no_dsl()
    gemm()
    (now,) = gpu.launches
    assert (now.job.name, now.runtime_values) == (then.job.name, then.runtime_values)
    assert (now.launch, get_binary(now.job).cubin) == (then.launch, then.job.source.encode())
    assert (gpu.checked, log.counters) == ([], {})


def test_an_artifact_holds_the_second_launch_of_a_reduction(gpu):
    def reduce():
        assert torch.equal(ct.gemm(A, W.T, "amax(acc, n)").float(), (A @ W.T).amax(-1).float())
        return gpu.launches[-1].job.name, gpu.launches[-1].launch

    then = reduce()
    gpu.ship()
    gpu.upgrade()
    assert then[1].finish
    assert (reduce(), log.counters) == (then, {})


@pytest.mark.parametrize("drops_configs", [False, True])
def test_a_later_release_compiles_a_model_on_a_frozen_bundle(gpu, drops_configs, monkeypatch):
    def refuse(*_):
        raise ct.CantImplementError("this release has no such config")

    compiled()
    then = [(each.job.name, each.launch) for each in gpu.launches]
    gpu.ship()
    gpu.upgrade()
    if drops_configs:
        monkeypatch.setattr(ct.CuteGemmTemplate, "launch", refuse)
    compiled()
    assert [(each.job.name, each.launch) for each in gpu.launches] == then
    assert (len(then), log.counters) == (4, {})


def test_an_exported_call_runs_frozen_on_its_own_bundle(gpu, spec):
    then = gpu.ran
    gpu.ship()
    gpu.upgrade()
    exported(spec)
    assert (gpu.ran, log.counters) == (then, {})


@pytest.mark.parametrize("check", ["by a call", "by a search"])
def test_a_check_is_shipped(gpu, spec, check, cache_dir, setting):
    gpu.upgrade()
    setting("CACHE_DIR", cache_dir.with_name("later"))
    exported(spec) if check == "by a call" else gemm()
    checked = gpu.ran
    gpu.ship()
    exported(spec)
    assert (gpu.ran, log.counters) == (checked, {})


def test_frozen_never_runs_a_changed_kernel_that_is_only_built(gpu, spec, cache_dir, setting):
    old = ct.autotune(PROBLEM).winner
    old.precompile().unlink()
    gpu.upgrade()
    ct.CuteGemmTemplate(PROBLEM, H100).generate(old.config).precompile()
    setting("FROZEN", 1)
    with pytest.raises(ct.BuildError, match="FROZEN forbids"):
        gemm()
    with pytest.raises(ct.BuildError, match="has changed since the model was compiled"):
        exported(spec)
    setting("STRICT", 0)
    exported(spec)
    assert not gpu.launches


@pytest.mark.parametrize("has_binary", [True, False])
def test_a_capture_runs_the_old_binary_or_eager_torch(gpu, spec, has_binary, monkeypatch):
    old = ct.autotune(PROBLEM).winner
    if not has_binary:
        old.precompile().unlink()
    gpu.upgrade()
    monkeypatch.setattr(driver, "is_capturing", lambda index: True)
    exported(spec)
    if has_binary:
        gemm()
    assert (gpu.ran, gpu.checked) == ([old.name] * 2 * has_binary, [])
    monkeypatch.setattr(driver, "is_capturing", lambda index: False)
    exported(spec)
    assert len(gpu.checked) == (not has_binary)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shape", [(1, 64, 64), (300, 520, 144), (16, 256, 16384)])
def test_an_artifact_packs_the_same_bytes_and_grid(family, shape, gpu):
    m, n, k = shape
    problem = served(family, ct.GemmProblem(m, n, k, epilogue="s * acc + bias[n]"))
    binding = bind(problem, make_inputs(problem, torch.device("cpu")), None)
    template = template_of(family, problem)
    for request in (template.generate(each).request for each in template.configs()[:8]):
        artifact = Artifact.of(request._job, request._launch)
        loaded = Artifact.from_json(json.loads(json.dumps(artifact.to_json())))
        assert loaded == artifact

        def packed(launch, values=request._runtime_values):
            grid = packing.geometry(launch, [binding], 66).grid if launch.grid else ()
            return grid, packing.layout(problem, launch, dict(values), [binding], grid, 66)

        assert packed(loaded.launch) == packed(request._launch)


@pytest.mark.parametrize(
    "damage",
    [
        {"format": 2},
        {"key": "../../elsewhere"},
        {"launch": {"Launch": {"args": [], "grid": [], "threads": 1, "later_field": 1}}},
        {"launch": {"Launch": {"args": [{"LaterArg": {}}], "grid": [], "threads": 1}}},
        {"launch": {"Launch": {"args": [], "grid": [{"size": ["sympify", "m"]}], "threads": 1}}},
        {"launch": 7},
    ],
)
def test_an_artifact_that_is_not_understood_is_refused(damage):
    request = ct.CuteGemmTemplate(PROBLEM, H100).generate().request
    with pytest.raises(ct.InvalidInputError, match="damaged, or is from a later"):
        Artifact.from_json(Artifact.of(request._job, request._launch).to_json() | damage)


def test_a_size_is_a_symbol_and_never_code():
    launch = {"Launch": {"args": [], "grid": [{"size": ["Add", "1 / 0", 1]}], "threads": 1}}
    data = {"name": "", "key": "0" * 64, "arch": "", "is_library": False, "launch": launch}
    (size,) = Artifact.from_json({"format": 1, **data}).launch.grid
    assert size.free_symbols == {sympy.Symbol("1 / 0")}


def test_a_bundle_and_a_spec_with_artifacts_of_format_1_still_run(gpu, setting):
    """`launches.json` has what each winner's launch came to for the tensors of `gemm`."""
    gpu.ship(HERE / "bundle.zip")
    gpu.upgrade()
    for name, expected in json.loads((HERE / "launches.json").read_text()).items():
        exported(expected["spec"])
        assert (gpu.ran[-1], described(gpu.launches[-1])) == (name, expected["launch"])
    gemm()
    assert (len(gpu.ran), log.counters) == (5, {})


def described(program):
    launch, binding = program.launch, bind(PROBLEM, [A, W.T], None)
    geometry = packing.geometry(launch, [binding], 132) if launch.grid else None
    layout = packing.layout(PROBLEM, launch, program.runtime_values, [binding])
    parts = [layout.constants.hex(), layout.maps, layout.pointers]
    return json.loads(json.dumps([geometry and geometry[:5], *parts]))
