"""The cache's lock files, and file systems that have no locks."""

import errno
import fcntl
import os
import shutil
from pathlib import Path

import filelock
import pytest
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager

from cutlass_templates.build import files
from cutlass_templates.build.binaries import get_binary
from cutlass_templates.build.nvcc import CompileJob
from tests.host.helpers import command
from tests.host.stores import FORK

JOB = CompileJob("cutlass_00000000", "the source", (), "sm_90a")
pytestmark = pytest.mark.usefixtures("fake_nvcc")


def refuse_locks(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.fixture
def no_waiting(monkeypatch):
    """A lock that is taken then fails a test, and does not hang it."""
    monkeypatch.setattr(files, "FileLock", lambda path, _: filelock.FileLock(path, 0))


def test_the_floor_of_filelock_works_without_locks_and_runs_on_python_3_10():
    project = ProjectMetadata(str(Path(__file__).parents[2]), PluginManager()).core
    (wanted,) = (x for x in project.dependencies_complex.values() if x.name == "filelock")
    assert list(wanted.specifier.filter(["3.16.1", "3.21.2", "3.29.0", "4.1.0"])) == ["4.1.0"]


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_cache_that_is_copied_to_where_there_are_no_locks_works(
    code, monkeypatch, cache_dir, setting, fake_nvcc, logged, capsys, no_waiting
):
    get_binary(JOB)
    (cache_dir / "locks" / f"{JOB.key}.lock").touch()  # as in an older cache
    setting("CACHE_DIR", shutil.copytree(cache_dir, cache_dir.with_name("copy")))
    refuse_locks(monkeypatch, code)
    fake_nvcc.install("13.1.0")
    assert [get_binary(JOB).path.read_bytes() for _ in "12"] == [b"the source"] * 2
    assert fake_nvcc.runs() == 2
    assert "Removed 2 binaries" in command(capsys, "cache", "prune", "--max-size", "0B").out
    warnings = [x.message for x in logged.records if x.levelname == "WARNING"]
    assert ["has no locks" in x for x in warnings] == [True] * (code != errno.ENOSYS)


def test_with_no_locks_two_processes_may_write_one_binary(monkeypatch, tmp_path):
    folder, rename = tmp_path / "entry", Path.rename

    def after_another(draft, target):
        monkeypatch.setattr(Path, "rename", rename)
        files.write_folder(folder, {"a": b"theirs", "b": b"theirs"})
        rename(draft, target)

    monkeypatch.setattr(Path, "rename", after_another)
    files.write_folder(folder, {"a": b"ours", "b": b"ours"})
    assert [x.read_bytes() for x in folder.iterdir()] == [b"theirs"] * 2
    assert not list(tmp_path.glob(".*"))


def test_a_lock_excludes_although_its_file_comes_and_goes(tmp_path):
    (counter := tmp_path / "counter").write_text("0")

    def count():
        for _ in range(300):
            with files.locked(JOB.key):
                counter.write_text(str(int(counter.read_text()) + 1))
            files.remove_free_locks()

    processes = [FORK.Process(target=count, daemon=True) for _ in range(4)]
    for each in processes:
        each.start()
    for each in processes:
        each.join(120)
    assert counter.read_text() == "1200"


def test_pruning_leaves_only_the_locks_that_are_held(cache_dir, capsys):
    get_binary(JOB)
    for name in ("0" * 64, "1" * 64 + ".lock"):
        (cache_dir / "locks" / name).touch()
    (cache_dir / "locks" / "notes").write_text("not ours")
    with files.locked(held := "2" * 64):
        assert command(capsys, "cache", "prune", "--max-size", "0B").status == 0
        assert {x.name for x in cache_dir.rglob("*") if x.is_file()} == {held, "notes"}
    assert [x.name for x in (cache_dir / "locks").iterdir()] == ["notes"]
