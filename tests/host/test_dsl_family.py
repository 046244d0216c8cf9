"""Finding the DSL, and the family's place among the others. Nothing is compiled."""

import ast
import sys
from concurrent.futures import Future
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from cutlass_templates.build import dsl, pool
from cutlass_templates.codegen.families.registry import candidate_families
from cutlass_templates.spec.device import named_device
from cutlass_templates.tune import loop
from tests.graphs import random_epilogue
from tests.host.helpers import command
from tests.host.stand_in import Benchmarker, StandIn

PROBLEM = ct.GemmProblem(4096, 4096, 1024, epilogue="relu(acc + bias[n])")


def entered():
    return candidate_families(PROBLEM, named_device("h100"))


def is_dsl(config):
    return isinstance(config, ct.CuteDSLGemmConfig)


def test_the_source_is_python_that_opens_with_its_config_and_holds_no_size():
    config = ct.CuteDSLGemmConfig(tile_n=192, cluster_m=2)
    callers = [
        ct.CuteDSLGemmTemplate(replace(PROBLEM, m=m), "h100").generate(config) for m in (1, 999)
    ]
    assert callers[0].source == callers[1].source
    assert "# Config:   DSL 128x192 pingpong cluster 2x1" in callers[0].source.splitlines()[:3]
    assert callers[0].name in callers[0].source
    for seed in range(20):
        problem = replace(PROBLEM, epilogue=random_epilogue(seed))
        ast.parse(ct.CuteDSLGemmTemplate(problem, "h100").generate().source)


@pytest.mark.parametrize(
    ("problem", "gpu", "config", "error"),
    [
        (PROBLEM, "a100", None, ct.CantImplementError),
        *(
            (replace(PROBLEM, **change), "h100", None, ct.CantImplementError)
            for change in ({"dtype": "e4m3"}, {"out_dtype": "e4m3"}, {"grouped": True, "batch": 4})
        ),
        (PROBLEM, "h100", ct.CuteDSLGemmConfig(tile_n=256), ct.CantImplementError),
        (PROBLEM, "h100", ct.GemmConfig(), ct.InvalidInputError),
    ],
)
def test_what_it_cannot_serve_is_refused_in_python(problem, gpu, config, error):
    with pytest.raises(error):
        ct.CuteDSLGemmTemplate(problem, gpu).generate(config)


def test_it_joins_the_comparison_at_the_highest_effort_and_can_win(
    fake_nvcc, fake_dsl, monkeypatch
):
    done = Future()
    done.set_result(None)
    monkeypatch.setattr(pool, "submit", lambda job: done)
    monkeypatch.setattr(
        Benchmarker, "time_us", staticmethod(lambda x: 1.0 + (not is_dsl(x.config)))
    )
    assert not is_dsl(loop.tune(entered(), Benchmarker(), "default").winner.config)
    assert is_dsl(loop.tune(entered(), Benchmarker(), "max").winner.config)
    assert is_dsl(loop.stored(entered(), "default").winner.config)


def test_with_no_nvcc_it_serves_torch_compile(setting, fake_dsl, monkeypatch):
    gpu = StandIn(monkeypatch, real_stores=True)
    for name, value in {"NVCC": "/no/such/nvcc", "EFFORT": "fast"}.items():
        setting(name, value)
    x, *weights = (torch.ones(64, 64, dtype=torch.bfloat16) for _ in range(3))

    def siblings(x):
        return [torch.relu(F.linear(x, weight) - 60) for weight in weights]

    with torch._inductor.utils.fresh_cache():
        found = torch.compile(siblings, backend="cutlass")(x)
    torch.compiler.reset()
    assert all((each == 4).all() for each in found)
    assert [(type(x.job), x.siblings.count) for x in gpu.launches] == [(dsl.DSLJob, 2)]


@pytest.mark.parametrize(
    ("release", "is_shadowed", "message"),
    [
        (None, False, "not installed.*pip install"),
        ("4.3.5", False, "4.3.5, which is too old.*pip install"),
        ("4.7.1", True, r"cutlass\.py, which hides the CuTe DSL"),
    ],
)
def test_a_missing_dsl_is_named_and_the_others_still_work(
    release, is_shadowed, message, fake_nvcc, monkeypatch, tmp_path
):
    monkeypatch.setattr(dsl, "_release", lambda name: release)
    monkeypatch.syspath_prepend(tmp_path)
    if is_shadowed:
        (tmp_path / "cutlass.py").write_text("")
        monkeypatch.delitem(sys.modules, "cutlass", raising=False)
    with pytest.raises(ct.BuildError, match=message):
        ct.CuteDSLGemmTemplate(PROBLEM, "h100").generate().precompile()
    assert not any(map(is_dsl, entered().configs()))
    assert entered().generate().precompile().exists()


def test_another_release_of_the_dsl_builds_afresh(fake_dsl, monkeypatch, request):
    caller = ct.CuteDSLGemmTemplate(PROBLEM, "h100").generate()
    first = caller.precompile()
    monkeypatch.setattr(dsl, "_release", lambda name: "99.0.0")
    dsl._find.cache_clear()
    request.addfinalizer(dsl._find.cache_clear)
    assert caller.precompile().parent != first.parent


@pytest.mark.parametrize("release", ["4.4.2", "4.5.2", "4.6.0"])
def test_an_old_dsl_costs_only_its_family(release, fake_nvcc, monkeypatch, capsys, setting):
    monkeypatch.setattr(dsl, "_release", lambda name: release)
    monkeypatch.setattr(dsl, "_find", dsl._find.__wrapped__)
    done = command(capsys, "doctor")
    assert done.status == 0
    assert f"only the dsl family is off: the CuTe DSL is version {release}" in done.out

    with pytest.raises(ct.InvalidInputError, match="must be the DSL's"):  # past the DSL's check
        ct.interop.cute_tensor_like(torch.ones(4), torch.float16, False)

    setting("FAMILY", "dsl")
    done = command(capsys, "doctor")
    assert (done.status, "FAIL  dsl" in done.out) == (1, True)
