"""What the first release really wrote, with a compiler that copies its source, still works.

`first_release/` holds its bundle and its pickled requests for the problems below, the name and the
config of each winner, and the bundle's call specs of `model`.
"""

import gzip
import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import fresh_cache

import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.build.binaries import get_binary
from cutlass_templates.runtime.artifact import to_json
from cutlass_templates.tune import first_release
from examples.custom_template import SimpleGemmTemplate
from tests.host.helpers import command, snapshot
from tests.host.stand_in import ints

HERE = Path(__file__).with_name("first_release")
WINNERS = json.loads((HERE / "winners.json").read_text())
SPECS = (HERE / "specs.txt").read_text().splitlines()
PROBLEMS = {
    "cute": ct.GemmProblem(512, 256, 128, epilogue="relu(acc + bias[n])"),
    "gemv": ct.GemmProblem(1, 256, 512),
    "collective": ct.GemmProblem(64, 32, 16, "fp64"),
    "dsl": ct.GemmProblem(96, 32, 16, "fp16"),
    "own": ct.GemmProblem(40, 24, 8, "fp32"),
}
X, UP, BIAS, K, V, DOWN = INPUTS = [
    ints(*shape) for shape in ((24, 16), (32, 16), (48,), (16, 32), (32, 32), (48, 16))
]


def model(x, up, bias, k, v, down):
    y = F.linear(x, up).relu()
    return F.linear(y, k), F.linear(y, v), F.linear(x, down) * bias + bias


def run_compiled():
    with fresh_cache():
        found = torch.compile(model, backend="cutlass")(*INPUTS)
    torch.testing.assert_close(found, model(*INPUTS), rtol=0, atol=0)


def run_specs():
    fused = torch.ops.cutlass_templates.fused
    (y,) = fused(SPECS[0], [X, UP.T])
    found = (*fused(SPECS[1], [y, K.T, y, V.T]), *fused(SPECS[2], [X, DOWN.T, BIAS]))
    torch.testing.assert_close(found, model(*INPUTS), rtol=0, atol=0)


def tune(case):
    problem = PROBLEMS[case]
    return ct.autotune(SimpleGemmTemplate(problem, "h100") if case == "own" else problem)


def name_in(spec):
    return json.loads(spec.replace("'", '"'))["routes"][0]["kernel"]["name"]


@pytest.fixture
def gpu(machine, capsys):
    assert command(capsys, "cache", "import", HERE / "bundle.zip").status == 0
    return machine


@pytest.fixture(scope="module")
def requests():
    found = pickle.loads(gzip.decompress((HERE / "requests.pickle.gz").read_bytes()))
    return dict(zip(PROBLEMS, found, strict=True))


@pytest.mark.parametrize("case", PROBLEMS)
def test_a_winner_is_checked_once_and_not_searched_for(gpu, case, setting, cache_dir):
    setting("FAMILY", "dsl" * (case == "dsl"))
    before = snapshot(cache_dir)
    first, second = tune(case), tune(case)
    assert (str(first.winner.config), first.cached) == (WINNERS[case][1], True)
    assert gpu.checked == [first.winner.name] == [second.winner.name] != [WINNERS[case][0]]
    assert log.counters == {"compiled": 1, "checked": 1}
    assert len(second.candidates) > 1
    assert before.items() <= snapshot(cache_dir).items()


def test_warm_renews_a_winner_for_the_next_bundle(gpu, capsys, tmp_path):
    (path := tmp_path / "work.csv").write_text("m,n,k,epilogue\n512,256,128,relu(acc + bias[n])")
    done = json.loads(command(capsys, "warm", path, "--json").out)
    assert (done["compiled"], done["tuned"], len(checked := list(gpu.checked))) == (1, 0, 1)
    gpu.ship()
    assert [tune("cute").winner.name] == checked


def test_a_winner_of_a_low_effort_does_not_stand_for_a_higher_one(gpu):
    assert not ct.autotune(PROBLEMS["cute"], effort="default").cached


def test_a_winner_of_one_family_does_not_stand_for_all(gpu):
    assert not tune("dsl").cached


@pytest.mark.parametrize("case", PROBLEMS)
def test_a_frozen_server_runs_the_very_binary_with_its_own_launch(gpu, case, requests):
    gpu.ship(HERE / "bundle.zip")
    request, then = tune(case).winner.request, requests[case]
    assert (request.name, request.source) == (WINNERS[case][0], then.source)
    assert get_binary(request._job).cubin == then.source.encode()
    assert request._job.binary_file == then._job.binary_file
    assert to_json(request._launch) == to_json(then._launch)
    assert request._runtime_values == then._runtime_values
    assert (gpu.checked, log.counters) == ([], {})


@pytest.mark.parametrize(
    ("case", "file", "old", "new"),
    [
        ("cute", "cute/gemm.cu.jinja", "{{ threads }}", "{{ threads + 32 }}"),
        ("cute", "cute/gemm.cu.jinja", "{{ params }}", "{{ params | replace('int r', 'long r') }}"),
        ("cute", "cute/gemm.cu.jinja", "{{ side.rows }}", "{{ side.rows * 2 }}"),
        ("gemv", "gemv/gemv.cu.jinja", "{{ value }}", "{{ value * 2 }}"),
        ("dsl", "dsl/gemm.py.jinja", "{{ offset }}", "{{ offset + 128 }}"),
        ("collective", "collective/gemm.cu.jinja", "{{ value }}", "Other{{ value }}"),
    ],
)
def test_a_binary_with_another_interface_is_not_run(gpu, case, file, old, new):
    gpu.ship(HERE / "bundle.zip")
    gpu.edit(file, old, new)
    with pytest.raises(ct.BuildError, match="FROZEN forbids"):
        tune(case).winner.precompile()


def test_a_users_binary_needs_the_same_source_and_no_headers_of_its_own(requests):
    template, source = SimpleGemmTemplate(PROBLEMS["own"], "h100"), requests["own"].source
    assert first_release.has_same_interface(source, source, template)
    assert not first_release.has_same_interface(source, source.replace("Idx.x", "Idx.z"), template)
    template.include_dirs = ["."]
    assert not first_release.has_same_interface(source, source, template)


def test_a_compiled_model_keeps_its_winners_even_where_it_now_rounds(gpu):
    run_compiled()
    assert "bf16(acc)" in gpu.problems[-1].epilogue
    assert (sorted(gpu.checked), log.counters["tuned"]) == (sorted(gpu.ran), 0)
    assert len(gpu.ran) == 3


def test_a_frozen_model_runs_only_the_binaries_that_round_as_it_does(gpu, setting):
    gpu.ship(HERE / "bundle.zip")
    setting("STRICT", 0)
    run_compiled()
    assert gpu.ran == [name_in(each) for each in SPECS[:2]]
    assert not log.counters


def test_call_specs_run_frozen_on_their_own_binaries(gpu):
    gpu.ship(HERE / "bundle.zip")
    run_specs()
    assert (gpu.ran, log.counters) == ([name_in(each) for each in SPECS], {})


def test_call_specs_are_checked_once_for_all_processes(gpu):
    run_specs()
    assert (gpu.checked, log.counters["tuned"]) == (ran := gpu.ran, 0)
    gpu.restart()
    run_specs()
    assert (gpu.ran, gpu.checked, log.counters) == (ran, [], {})


@pytest.mark.parametrize("case", PROBLEMS)
def test_a_pickled_request_builds_and_runs(gpu, requests, case):
    request = replace(requests[case])
    assert request.precompile().read_text() == request.source
    m, n, k = (request.problem.sizes()[name] for name in "mnk")
    dtype = getattr(torch, request.problem.inputs[0].dtype.torch_name)
    a, b, bias = ints(m, k, dtype=dtype), ints(n, k, dtype=dtype).T, ints(n)
    (found,) = request._program([a, b, bias] if case == "cute" else [a, b])
    assert torch.equal(found, (a @ b + bias).relu() if case == "cute" else a @ b)
    assert pickle.loads(pickle.dumps(request)) == request
