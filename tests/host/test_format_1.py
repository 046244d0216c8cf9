"""A cache as the first release wrote it, with stand-ins for binaries. It must always open."""

import platform
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import cutlass_templates as ct
from cutlass_templates.build import inventory
from cutlass_templates.build.binaries import get_binary
from cutlass_templates.build.dsl import DSLJob
from cutlass_templates.build.library import LibraryJob
from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.codegen.families.registry import candidate_families
from cutlass_templates.inductor.autotune import benchmark
from cutlass_templates.inductor.task import Task
from cutlass_templates.runtime import driver
from cutlass_templates.tune import loop
from tests.host.helpers import command
from tests.host.stores import H100


@pytest.fixture(autouse=True)
def frozen_on_it(cache_dir, setting, logged):
    shutil.copytree(Path(__file__).with_name("cache_format_1"), cache_dir)
    setting("FROZEN", 1)
    yield
    assert not [each for each in logged.get_records("call") if each.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("kind", "headers"),
    [(CompileJob, (("ct/a.cuh", "a header"),)), (DSLJob, ()), (LibraryJob, ())],
)
def test_a_binary(kind, headers, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    job = kind("cutlass_00000000", "the source\n", headers, "sm_90a", ())
    assert get_binary(job).cubin == b"the source\n"


@pytest.mark.parametrize(
    ("m", "config", "name", "knobs"),
    [
        (64, "DSL 64x16 cooperative", "cutlass_b2c30706", {"swizzle": 8, "band_cols": False}),
        (128, "CUTLASS pingpong 64x128x64", "cutlass_4a7dbdad", {"swizzle": 8}),
    ],
)
def test_another_familys_winner_and_its_comparison(m, config, name, knobs, monkeypatch):
    monkeypatch.setattr(driver, "describe", lambda index: H100)
    problem = ct.GemmProblem(m, 32, 16, epilogue="relu(acc)")
    winner = loop.stored(candidate_families(problem, H100)).winner
    assert (str(winner.config), winner.runtime_args) == (config, knobs)
    as_it_was = SimpleNamespace(name=name, runtime_args=knobs)
    outcome = benchmark.run(
        Task(problem), as_it_was, benchmark.Against.INDUCTOR, torch.device("cpu")
    )
    assert outcome == benchmark.Outcome(1.0, 10.0)


def test_the_candidates_of_a_problem_that_is_not_tuned(capsys, cache_dir):
    untuned = [each.needed_kernels for each in inventory.problems(cache_dir) if not each.tunings]
    assert untuned == [{"cutlass_00000000"}]
    assert "4 problems (3 tuned), 3 binaries" in command(capsys, "cache", "list").out
