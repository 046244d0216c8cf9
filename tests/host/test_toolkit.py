"""The toolkit's logic. The DSL compiles and runs on the host, and the times are scripted."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import cutlass
import pytest
import torch
from cuda.bindings import driver as cu
from cutlass import cute
from cutlass.cute.runtime import from_dlpack

import cutlass_templates as ct
from cutlass_templates import log, testing
from cutlass_templates.build import bundle
from cutlass_templates.runtime import driver
from cutlass_templates.testing import JitArguments, stored
from cutlass_templates.warm import upkeep
from tests.host.stores import stand_in_for_the_gpu


@pytest.fixture
def h100(monkeypatch):
    stand_in_for_the_gpu(monkeypatch)
    monkeypatch.setattr(driver, "initialise", lambda: None)
    monkeypatch.setattr(driver, "version", lambda: (13, 0))
    monkeypatch.setattr(cu, "cuDeviceGetCount", lambda: (0, 1))


def picky(x, us, mode="a"):
    x += 1
    if us == 1:
        raise testing.CantImplementError("one is too few")
    if us == 2:
        raise SyntaxError("it does not compile")
    if us == 99:
        raise NotImplementedError("unfinished")


def tune_picky(values, x=None, **options):
    arguments = JitArguments(torch.zeros(4) if x is None else x)
    return testing.tune(picky, {"us": values, "mode": ["a"]}, arguments, **options)


def test_tune_skips_with_reasons_and_keeps_the_arguments(h100, logged):
    x = torch.zeros(4, 4)[:, 1]
    assert tune_picky([5, 1, 3, 2, 4], x) == {"us": 3, "mode": "a"}
    assert not x.any()
    assert "one is too few" in logged.text
    assert "SyntaxError: it does not compile" in logged.text


def test_when_no_config_works_each_reason_is_listed(h100):
    with pytest.raises(ct.CantImplementError, match=r"1.*one is too few\n.*2.*does not compile"):
        tune_picky([1, 2])


def test_not_implemented_aborts_and_the_arguments_are_kept(h100):
    x = torch.zeros(4)
    with pytest.raises(NotImplementedError, match="unfinished"):
        tune_picky([3, 99], x)
    assert not x.any()


def test_a_function_may_return_its_launch(h100):
    prepared, launched = [], []

    def prepare(us):
        prepared.append(us)
        return lambda: launched.append(us)

    assert testing.tune(prepare, {"us": [7, 3]}) == {"us": 3}
    assert (prepared, launched) == ([7, 3], [7, 3, 7, 3, 3])


def test_the_reference_catches_wrong_and_missing_values(h100):
    def double(x, out, us):
        if us > 1:
            out.copy_(x * {2: 3, 3: 2.001, 4: 2}[us])

    def best(**tolerances):
        x = torch.ones(4)
        arguments = JitArguments(from_dlpack(x), out=2 * x)
        return testing.tune(
            lambda x, out, us: double(ct.interop.as_tensor(x.data_ptr, (4,), torch.float), out, us),
            {"us": [1, 2, 3, 4]},
            arguments,
            reference=lambda x, out: torch.mul(x, 2, out=out),
            **tolerances,
        )["us"]

    assert (best(), best(rtol=0.01, atol=0)) == (4, 3)


def test_the_reference_checks_what_is_returned(h100):
    results = {1: lambda x: None, 2: torch.cos, 3: torch.sin}
    arguments = JitArguments(torch.ones(4))
    best = testing.tune(
        lambda x, us: results[us](x), {"us": results}, arguments, reference=torch.sin
    )
    assert best == {"us": 3}


def test_a_winner_is_kept_for_the_same_question_alone(h100, setting):
    tune_picky([3, 4])
    assert tune_picky([3, 4], torch.ones(4))["us"] == 3
    assert log.counters["tuned"] == 1
    tune_picky([3, 5])
    tune_picky([3, 4], torch.zeros(5))
    tune_picky([3, 4], reference=lambda x: x.add_(1))
    tune_picky([3, 4], cache=False)
    assert log.counters["tuned"] == 5
    setting("FROZEN", 1)
    assert tune_picky([3, 4])["us"] == 3
    with pytest.raises(ct.BuildError, match="FROZEN forbids tuning"):
        tune_picky([3, 6])


def test_a_winner_that_is_none_of_the_configs_is_tuned_again(h100, cache_dir):
    tune_picky([3, 4])
    path = next(cache_dir.glob("winners/*/*.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"best": {"us": 8}}))
    assert [tune_picky([3, 4])["us"] for _ in range(2)] == [3, 3]
    assert log.counters["tuned"] == 2


def test_a_winner_travels_in_a_bundle(h100, setting, tmp_path):
    tune_picky([3, 4])
    assert not list(upkeep.faults())
    bundle.export(tmp_path / "bundle.zip")
    setting("CACHE_DIR", tmp_path / "other")
    with (tmp_path / "bundle.zip").open("rb") as file:
        bundle.unpack(file)
    setting("FROZEN", 1)
    assert tune_picky([3, 4])["us"] == 3


def test_a_winner_of_format_1_still_opens(cache_dir):
    fixture = Path(__file__).with_name("tuned_function_format_1.json")
    record = json.loads(fixture.read_text())
    configs = [{"tile": (64, n), "kind": cutlass.Float16} for n in (32, 64)]
    subject = {key: record[key] for key in ("function", "arguments", "reference", "gpu")}
    path = stored.record_path(subject, configs)
    assert (path.parent.name[:8], path.name[:8]) == ("2fe3b9fa", "28b01bab")
    (cache_dir / path).parent.mkdir(parents=True)
    shutil.copy(fixture, cache_dir / path)
    assert stored.load(path, configs) == configs[1]


@cute.jit
def add_to_last(x: cute.Tensor, n, scale: cutlass.Constexpr[int] = 1, us: cutlass.Constexpr = 0):
    if cutlass.const_expr(us == 1):
        x.no_such_method()
    x[cute.size(x) - 1] += n * scale + 1000 * us


def test_autotune_jit_compiles_for_each_constant_and_tunes_for_each_named_value(h100, monkeypatch):
    compiles, real = [], cute.compile
    monkeypatch.setattr(cute, "compile", lambda *a, **k: compiles.append(k) or real(*a, **k))
    tuned = testing.autotune_jit({"us": [3, 1, 2]}, ["n"])(add_to_last)

    def call(size, *args, **kwargs):
        x = torch.zeros(size, dtype=torch.int32)
        tuned(from_dlpack(x), *args, **kwargs)
        return x.tolist(), log.counters["tuned"], len(compiles)

    assert call(2, 5) == ([0, 2005], 1, 3)
    assert call(2, n=5) == ([0, 2005], 1, 3)
    assert call(2, 5, 10) == ([0, 2050], 1, 4)
    assert call(3, 5) == ([0, 0, 2005], 1, 5)
    assert call(2, 6) == ([0, 2006], 2, 6)  # only the config that fails is compiled again
    tuned = testing.autotune_jit({"us": [3, 1, 2]}, ["n"])(add_to_last)
    assert call(2, 5) == ([0, 2005], 2, 7)


def test_autotune_jit_on_a_method_keeps_its_objects_apart(h100):
    class Adder:
        def __init__(self, amount):
            self.amount = amount

        @testing.autotune_jit({"us": [3, 2]})
        @cute.jit
        def __call__(self, x: cute.Tensor, us: cutlass.Constexpr):
            x[0] += self.amount + 100 * us

    x = torch.zeros(1, dtype=torch.int32)
    adder = Adder(1)
    adder(from_dlpack(x))
    Adder(10)(from_dlpack(x))
    adder.amount = 5
    adder(from_dlpack(x))
    assert x.item() == 616


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: testing.tune(picky, {}), "must map names"),
        (lambda: testing.tune(picky, {"us": []}), "must list values"),
        (lambda: testing.tune(picky, {"us": 3}), "must list values"),
        (lambda: testing.tune(picky, {"us": [3]}, (1,)), "must be a JitArguments"),
        (lambda: testing.tune(picky, {"us": [3]}, JitArguments(us=3)), "`us` is tuned"),
        (lambda: testing.tune(picky, {"us": [3]}, rtol=1), "both rtol and atol"),
        (lambda: testing.autotune_jit({"us": [3]}, ["y"])(picky), "no parameter `y`"),
        (lambda: testing.autotune_jit({"ms": [3]})(picky), "no parameter `ms`"),
        (lambda: testing.autotune_jit({"us": [3]})(picky)(0, 3), "`us` is tuned"),
        (lambda: testing.benchmark(print, iterations=0), "iterations must be"),
        (lambda: testing.benchmark(print, workspace_count=2), "needs a workspace_generator"),
        (lambda: testing.benchmark(print, workspace_generator=tuple), "must be a JitArguments"),
        (lambda: testing.get_workspace_count(-1, 1, 1), "one_workspace_bytes must be"),
        (lambda: testing.sample_pytest((0, 1.5)), "ratio from 0 to 1"),
        (lambda: ct.HardwareInfo(-1), "device_id must be"),
        (lambda: ct.HardwareInfo(1), "there is no GPU 1"),
        *(
            (lambda size=size: ct.HardwareInfo().get_max_active_clusters(size), "from 1 to 32")
            for size in (0, 33, 2.0, True)
        ),
    ],
)
def test_bad_input_is_named(h100, call, message):
    with pytest.raises(ct.InvalidInputError, match=message):
        call()


@pytest.mark.parametrize(
    ("mib", "calls", "count"), [(40, 100, 4), (50, 100, 3), (1, 7, 8), (0, 7, 8), (999, 7, 1)]
)
def test_workspaces_fill_l2_three_times(h100, mib, calls, count):
    assert testing.get_workspace_count(mib * 2**20, 1, calls) == count


def test_hardware_info_names_a_missing_or_old_driver(monkeypatch):
    def missing(flags):
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    monkeypatch.setattr(cu, "cuInit", missing)
    with pytest.raises(ct.DeviceError, match="no CUDA driver"):
        ct.HardwareInfo()
    monkeypatch.setattr(cu, "cuInit", lambda flags: (0,))
    monkeypatch.setattr(cu, "cuDriverGetVersion", lambda: (0, 11070))
    with pytest.raises(ct.DeviceError, match=r"supports CUDA 11\.7, and 11\.8 is needed"):
        ct.HardwareInfo()


SAMPLED = """
import pytest
from cutlass_templates import testing

@pytest.mark.parametrize("case", range(200))
@testing.sample_pytest((SEED, 0.25))
def test_sampled(case, tmp_path):
    pass
"""


def test_a_seeded_share_runs_and_so_does_a_case_that_is_named(pytester):
    def passed(seed, *args):
        pytester.makepyfile(test_it=SAMPLED.replace("SEED", str(seed)))
        reports = pytester.inline_run("-p", "no:cacheprovider", *args).listoutcomes()[0]
        return {each.nodeid.partition("::")[2] for each in reports}

    share = passed(1)
    assert 30 < len(share) < 70
    assert passed(1, "-k", "not other") == share != passed(22)
    left_out = next(x for i in range(200) if (x := f"test_sampled[{i}]") not in share)
    assert passed(1, f"test_it.py::{left_out}") == passed(1, "-k", left_out) == {left_out}


@pytest.mark.parametrize("entry", ["benchmark", "tune"])
def test_a_backward_pass_may_tune_while_its_step_is_timed(entry):
    command = [sys.executable, "-m", "tests.host.device_thread", entry]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_toolkit_and_the_dsl_family_import_no_dsl():
    code = """
import sys, cutlass_templates as ct
ct.testing.benchmark, ct.interop.dtype, ct.HardwareInfo
ct.CuteDSLGemmTemplate(ct.GemmProblem(64, 64, 64), "h100").generate()
sys.exit("cutlass" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
