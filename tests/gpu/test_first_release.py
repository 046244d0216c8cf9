"""What the first release makes on this GPU, with the real nvcc, runs under this one."""

import subprocess
from pathlib import Path

import pytest

from tests.gpu.places import COMMAND, FROZEN, ROOT, Places

REVISION = "d7bd8a7"
SETTINGS = {"EFFORT": "fast", "FORCE": 1, "STRICT": 1}
#: Both releases run these. Each checks its results, and prints its launches and its work.
COMMON = """
import json, pickle, sys, torch
import cutlass_templates as ct
from cutlass_templates import log
from cutlass_templates.bench.profile import kernel_counts, ours_among

class Model(torch.nn.Module):
    def forward(self, a, b):
        return (a @ b.T).relu()

torch.manual_seed(0)
SHAPES = ((300, 520, 136), (16, 256, 16384), (1, 512, 1024))
OPERANDS = [
    [torch.randint(-1, 2, (rows, k), device="cuda").bfloat16() for rows in (m, n)]
    for m, n, k in SHAPES
]

def check(function, count=1):
    run = lambda: [function(*each) for each in OPERANDS[:count]]
    for found, (a, b) in zip(run(), OPERANDS):
        assert torch.equal(found, Model()(a.double(), b.double()).bfloat16())
    print(json.dumps({"ours": ours_among(kernel_counts(run)).total(), "work": log.counters}))
"""
DIRECT = COMMON + "check(lambda a, b: ct.gemm(a, b.T, 'relu(acc)'), len(SHAPES))"
COMPILED = COMMON + "check(torch.compile(Model(), backend='cutlass'))"
SAVE = f"""{COMMON}
caller = ct.CuteGemmTemplate(ct.GemmProblem(*SHAPES[0], epilogue="relu(acc)")).generate()
with open("request.pickle", "wb") as file:
    pickle.dump(caller.request, file)
exported = torch.export.export(Model(), tuple(OPERANDS[0]))
options = dict(package_path="model.pt2", inductor_configs=ct.inductor_options(None))
torch._inductor.aoti_compile_and_package(exported, **options)
print(json.dumps(ct.__file__))
"""
PACKAGE = f"""{COMMON}
ct.register_ops()
check(torch._inductor.aoti_load_package("model.pt2"))
"""
REQUEST = f"""{COMMON}
with open("request.pickle", "rb") as file:
    request = pickle.load(file)
assert request.benchmark().median_us > 0
check(lambda a, b: request._program([a, b.T])[0])
"""


@pytest.fixture(scope="module")
def first_source(request, tmp_path_factory):
    if given := request.config.getoption("--first-release"):
        return Path(given).resolve()
    archive = subprocess.run(["git", "archive", REVISION], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs git's history, or --first-release with the files of {REVISION}")
    folder = tmp_path_factory.mktemp("first")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def today(first_source, tmp_path_factory):
    """This release, in a folder that holds what the first one made."""
    folder = tmp_path_factory.mktemp("made")
    first = Places(folder, first_source, **SETTINGS)
    first.script("recording", COMPILED, RECORD=folder / "work.csv")
    assert [first.script("first", x)["ours"] for x in (DIRECT, COMPILED)] == [3, 1]
    assert Path(first.script("first", SAVE)).is_relative_to(first_source)
    first("first", *COMMAND, "cache", "export", "bundle.zip")
    return Places(folder, **SETTINGS)


def test_its_bundle_serves_frozen_with_no_nvcc(today):
    today("server", *COMMAND, "cache", "import", "bundle.zip")
    for script, launches in ((DIRECT, 3), (COMPILED, 1), (PACKAGE, 1)):
        assert today.script("server", script, **FROZEN) == {"ours": launches, "work": {}}


def test_its_winners_need_no_search(today):
    today("builder", *COMMAND, "cache", "import", "bundle.zip")
    found = today.script("builder", DIRECT)
    assert (found["ours"], found["work"].get("tuned")) == (3, None)


def test_its_recording_warms_a_cache(today):
    today("warmed", *COMMAND, "warm", "work.csv")
    assert today.script("warmed", COMPILED, **FROZEN) == {"ours": 1, "work": {}}


@pytest.mark.parametrize("script", [PACKAGE, REQUEST], ids=["package", "request"])
def test_its_package_and_its_request_run_from_an_empty_cache(today, script, tmp_path):
    assert today.script(tmp_path.name, script)["ours"] == 1
