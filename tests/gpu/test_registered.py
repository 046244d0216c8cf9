"""A user's registered template, really built and run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import cutlass_templates as ct
from examples import custom_template
from examples.custom_template import SimpleGemmTemplate
from tests.gpu.helpers import assert_exact, exact, ints, our_launches


@pytest.fixture
def alone(setting):
    setting("FAMILY", "SimpleGemmTemplate")
    setting("FORCE", 1)
    ct.register_template(SimpleGemmTemplate)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_runs_inside_a_compiled_model(alone, dtype):
    def layer(x, weight, bias):
        return F.linear(x, weight, bias).relu()

    weight, bias = ints(304, 200, dtype=dtype), ints(304, dtype=dtype)
    compiled = torch.compile(layer, backend="cutlass")
    for x in (ints(m, 200, dtype=dtype) for m in (500, 37, 1000)):
        assert_exact(compiled(x, weight, bias), (exact(x, weight.T) + bias).relu())
        assert our_launches(lambda x=x: compiled(x, weight, bias)) == 1
    assert all(each.config.startswith("SimpleGemmTemplate: ") for each in ct.report())


def test_it_is_timed_beside_our_kernels_and_loses():
    ct.register_template(SimpleGemmTemplate)
    result = ct.autotune(ct.GemmProblem(1024, 1024, 1000), effort="fast")
    theirs = [each for each in result.candidates if "SimpleGemmTemplate" in str(each.config)]
    assert [each.time_us is not None for each in theirs] == [True] * 3
    assert isinstance(result.winner.config, ct.GemmConfig)


def test_the_example_reports_its_own_kernels(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(ct.__file__).parents[1]), prepend=os.pathsep)
    out = subprocess.check_output([sys.executable, custom_template.__file__], text=True)
    assert out.count("(SimpleGemmTemplate: SimpleConfig") == 2
    assert "2 of 2 calls run on our kernels" in out
