"""Bad settings and outputs that cannot be written end in one line."""

import json
import os
import subprocess
import sys

import pytest

import cutlass_templates as ct
from cutlass_templates.cli import main
from tests.host.helpers import command

MAIN = [sys.executable, "-m", "cutlass_templates.cli.main"]
NO_HOME = "~nosuchuser/x"
BAD_SETTINGS = [
    *((name, NO_HOME) for name in ("CACHE_DIR", "BASE_CACHE_DIRS", "RECORD", "CUTLASS_DIR")),
    *((name, "lots") for name in ("EFFORT", "JOBS", "LOG", "CODE_CACHE", "TRIAL_SECONDS", "FORCE")),
    ("JOBS", "0"),
    pytest.param("JOBS", "9" * 5000, id="JOBS-long"),
]
pytestmark = pytest.mark.usefixtures("fake_nvcc")


@pytest.fixture
def workload(tmp_path):
    rows = "".join(f"{m},8,8\n" for m in range(2, 15))
    (tmp_path / "work.csv").write_text(f"m,n,k\n{rows}")
    return tmp_path / "work.csv"


@pytest.mark.parametrize(("name", "value"), BAD_SETTINGS)
def test_a_bad_setting_is_one_error_for_all_rows(capsys, workload, setting, name, value):
    setting(name, value)
    done = command(capsys, "warm", workload)
    assert (done.status, done.err.count("\n")) == (1, 1)
    assert done.err.startswith(f"error: CUTLASS_TEMPLATES_{name} is {value!r}")
    assert f"FAIL  settings   CUTLASS_TEMPLATES_{name}" in command(capsys, "doctor").out


@pytest.mark.parametrize("arguments", [["list"], ["verify"], ["prune", "--max-size", "0B"]])
def test_the_home_of_no_user_is_one_line(capsys, setting, arguments):
    setting("CACHE_DIR", NO_HOME)
    done = command(capsys, "cache", *arguments)
    assert (done.status, done.err.count("\n")) == (1, 1)
    assert "~nosuchuser is no home folder" in done.err


def test_a_recording_in_the_home_of_no_user_is_refused():
    with pytest.raises(ct.InvalidInputError, match="no home folder"), ct.record(NO_HOME):
        pass


def test_a_cause_that_rows_share_is_printed_once(capsys, workload, setting, no_dsl):
    setting("NVCC", "/no/such/nvcc")
    no_dsl()
    done = command(capsys, "warm", workload, "--json", "--top", 1)
    assert done.err.count("nvcc was not found") == 1
    assert "line 2 (also 3, 4, 5, 6, 7, 8, 9, 10, 11, 12 and 2 more): 2x8x8: nvcc" in done.err
    assert [each["line"] for each in json.loads(done.out)["errors"]] == [*range(2, 15)]


@pytest.mark.parametrize("shape", ["99999999999x8x8", "8x99999999999x8", "8x8x99999999999"])
def test_a_refusal_that_families_share_is_printed_once(capsys, shape):
    done = command(capsys, "render", shape)
    assert (done.status, done.err) == (1, "error: a size is more than 2147479552\n")


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", ["warm {} --dry-run --json", "cache list", "--help"])
def test_a_full_output_is_one_line(workload, arguments, unbuffered):
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [*MAIN, *arguments.format(workload).split()],
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            stdout=full,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert done.stderr == "error: cannot write the output: No space left on device\n"
    assert done.returncode == 1


def test_a_path_that_the_output_cannot_encode_is_escaped(setting, tmp_path):
    setting("CACHE_DIR", tmp_path / "größe")
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"gr\xf6\xdfe: 0 problems" in subprocess.check_output([*MAIN, "cache", "list"], env=env)


def test_running_out_of_memory_is_one_line(capsys, workload, monkeypatch):
    monkeypatch.setattr(main, "run_warm", lambda *_: bytes(2**60))
    done = command(capsys, "warm", workload)
    assert (done.status, done.err) == (1, "error: out of memory\n")
