"""`cache export`, `import`, `list`, `verify` and `prune`."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import pytest

import cutlass_templates as ct
from tests.host.helpers import command, heeding_permissions, snapshot
from tests.host.stand_in import StandIn

pytestmark = pytest.mark.usefixtures("fake_nvcc")
#: Written by the first release. Its binary is a stand-in.
FORMAT_1 = Path(__file__).with_name("bundle_format_1.zip")


@pytest.fixture
def cache(capsys):
    return lambda *arguments: command(capsys, "cache", *arguments)


@pytest.fixture
def winners(monkeypatch):
    """Two tuned problems, the older first, with six binaries each."""
    StandIn(monkeypatch, real_stores=True)
    problems = (ct.GemmProblem(512, 512, 512, dtype) for dtype in ("bf16", "fp16"))
    return [ct.autotune(each, effort="fast").winner for each in problems]


def names_in(folder):
    return {json.loads(path.read_text())["name"] for path in folder.rglob("entry.json")}


def test_a_bundle_has_the_winners_and_the_candidates_of_what_is_not_tuned(
    winners, cache, capsys, tmp_path, setting
):
    (tmp_path / "work.csv").write_text("m,n,k,layout\n512,512,512,rr")
    built = command(capsys, "warm", tmp_path / "work.csv", "--gpu", "h200", "--top", 3, "--json")
    assert "Wrote 5 binaries and 3 records" in cache("export", tmp_path / "bundle").out
    setting("CACHE_DIR", tmp_path / "other")
    assert "Added 5 binaries and 3 records" in cache("import", tmp_path / "bundle").out
    candidates = {each["name"] for each in json.loads(built.out)["kernels"]}
    assert names_in(tmp_path / "other") == {each.name for each in winners} | candidates
    assert "3 problems (2 tuned), 5 binaries" in cache("list").out
    assert cache("verify").status == 0


def test_with_no_records_every_binary_is_shipped(cache, tmp_path):
    assert "is empty" in cache("export", tmp_path / "bundle").err
    ct.CuteGemmTemplate(ct.GemmProblem(8, 8, 8), "h100").generate().precompile()
    assert "Wrote 1 binaries" in cache("export", tmp_path / "bundle").out


def test_export_replaces_only_a_bundle(winners, cache, tmp_path):
    (tmp_path / "notes").write_text("mine")
    for name, manifest in {"another zip": "{}", "later": '{"format": 2}'}.items():
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr("manifest.json", manifest)
    before = snapshot(tmp_path)
    for name, cause in {"notes": "no bundle", "another zip": "no bundle", "later": "later"}.items():
        done = cache("export", tmp_path / name)
        assert (done.status, f"{cause}" in done.err.partition("exists and")[2]) == (1, True)
    assert snapshot(tmp_path) == before
    assert [cache("export", tmp_path / "bundle").status for _ in "12"] == [0, 0]


def test_an_import_keeps_what_is_sound_and_mends_what_is_not(winners, cache, tmp_path, cache_dir):
    cache("export", tmp_path / "bundle")
    binary, (kept, garbled) = winners[0].precompile(), cache_dir.glob("winners/*/*.json")
    kept.write_text(kept.read_text() + "\n")
    expected = snapshot(cache_dir)
    binary.write_bytes(b"cut")
    garbled.write_text("{")
    done = cache("verify")
    assert (done.status, f"{binary.parent} is damaged" in done.err) == (1, True)
    assert f"{garbled} is damaged" in done.err
    assert "Added 1 binaries and 1 records" in cache("import", tmp_path / "bundle").out
    assert {k: v for k, v in snapshot(cache_dir).items() if v} == {
        k: v for k, v in expected.items() if v
    }


def test_a_bundle_of_format_1_still_opens(cache):
    assert "Added 1 binaries and 3 records" in cache("import", FORMAT_1).out
    assert "1 problems (1 tuned), 1 binaries" in cache("list").out
    assert cache("verify").status == 0


def rehashed(files):
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    return files | {"manifest.json": json.dumps({"format": 1, "sha256": hashes})}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x, cubin: rehashed(x | {"../outside": b"x"}), "'../outside' is no path of a cache"),
        (lambda x, cubin: rehashed(x | {"/" + cubin: b"x"}), "is no path of a cache"),
        (lambda x, cubin: rehashed(x) | {cubin: b"other"}, "has the wrong hash"),
        (lambda x, cubin: rehashed(x | {cubin: b"other"}), "is no whole binary"),
        (lambda x, cubin: {k: v for k, v in rehashed(x).items() if k != cubin}, "not those of"),
        (lambda x, cubin: x, "has no manifest"),
        (lambda x, cubin: x | {"manifest.json": '{"format": 2}'}, "later cutlass-templates"),
        (lambda x, cubin: rehashed(x | {min(x): b'{"format": 2}'}), "later cutlass-templates"),
    ],
)
def test_an_unsound_bundle_writes_nothing(cache, tmp_path, change, cause):
    with zipfile.ZipFile(FORMAT_1) as good, zipfile.ZipFile(tmp_path / "bad", "w") as bad:
        files = {name: good.read(name) for name in good.namelist() if name != "manifest.json"}
        for name, data in change(files, next(x for x in files if x.endswith("cubin"))).items():
            bad.writestr(name, data)
    before = snapshot(tmp_path)
    done = cache("import", tmp_path / "bad")
    assert (done.status, snapshot(tmp_path)) == (1, before)
    assert cause in done.err


@pytest.mark.parametrize("name", ["CACHE_DIR", "BASE_CACHE_DIRS"])
@pytest.mark.parametrize("place", ["missing", "dangling", "file", "file/inside", "loop"])
def test_what_is_no_folder_is_not_a_sound_cache(cache, cache_dir, setting, tmp_path, name, place):
    cache_dir.mkdir()
    (tmp_path / "file").write_text("mine")
    (tmp_path / "dangling").symlink_to("missing")
    (tmp_path / "loop").symlink_to("loop")
    setting(name, tmp_path / place)
    done = cache("verify")
    assert (done.status, done.out, done.err.count("\n")) == (1, "", 1)
    assert str(tmp_path / place) in done.err


def test_base_caches_are_verified_before_the_writable_one_exists(cache, cache_dir, setting):
    cache("import", FORMAT_1)
    setting("BASE_CACHE_DIRS", cache_dir.rename(cache_dir.with_name("base")))
    assert cache("verify").status == 0


@pytest.mark.parametrize("arguments", [["list"], ["prune", "--max-size", "0B"], ["export", "x"]])
def test_a_file_is_not_taken_for_an_empty_cache(cache, cache_dir, arguments):
    cache_dir.write_text("mine")
    done = cache(*arguments)
    assert (done.status, cache_dir.read_text()) == (1, "mine")
    assert done.err == f"error: cannot read the cache in {cache_dir}: Not a directory\n"


@pytest.mark.parametrize("pattern", ["winners", "winners/*", "winners/*/*.json", "binaries/*"])
def test_what_cannot_be_read_is_not_called_sound(cache, cache_dir, pattern):
    cache("import", FORMAT_1)
    (path := next(cache_dir.glob(pattern))).chmod(0)
    with heeding_permissions():
        done = cache("verify")
    path.chmod(0o755)
    assert (done.status, str(path) in done.err) == (1, True)


def test_pruning_everything_leaves_no_file(cache, cache_dir):
    cache("import", FORMAT_1)
    assert list(cache_dir.glob("winners/buckets/*"))
    cache("prune", "--older-than", "1d")
    assert list(cache_dir.glob("winners/buckets/*"))
    cache("prune", "--max-size", "0B")
    assert snapshot(cache_dir) == {}


def age(folder, days):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - days * 86400,) * 2)


def test_prune_by_age_spares_what_was_used(winners, cache, cache_dir):
    age(cache_dir, 40)
    ct.autotune(winners[1].request.problem, effort="fast")
    assert "Removed 11 binaries and 1 problems" in cache("prune", "--older-than", "30d").out
    assert names_in(cache_dir) == {winners[1].name}
    assert cache("verify").status == 0


def test_prune_by_size_takes_the_losers_first(winners, cache, cache_dir):
    def size():
        return sum(map(len, snapshot(cache_dir).values()))

    age(winners[0].precompile().parent, 40)
    cache("prune", "--max-size", f"{(limit := size() // 2)}B")
    assert size() <= limit
    assert names_in(cache_dir) > {each.name for each in winners}
    cache("prune", "--max-size", "0B")
    assert size() == 0


@pytest.mark.parametrize("arguments", [[], ["--older-than", "30"], ["--max-size", "lots"]])
def test_prune_never_guesses(winners, cache, cache_dir, arguments):
    before = snapshot(cache_dir)
    assert (cache("prune", *arguments).status, snapshot(cache_dir)) == (1, before)


def test_the_commands_work_while_others_use_the_cache(cache, cache_dir, logged):
    cache_dir.mkdir()
    template = ct.CuteGemmTemplate(ct.GemmProblem(8, 8, 8), "h100")
    callers = [template.generate(config) for config in template.configs()[:3]]
    paths = []
    user = threading.Thread(target=lambda: paths.extend(x.precompile() for x in callers * 20))
    user.start()
    while user.is_alive():
        for arguments in (["list"], ["verify"], ["prune", "--max-size", "0B"]):
            assert cache(*arguments).status == 0
            time.sleep(0.01)  # or the user would hardly get the interpreter
    assert sum(map(bool, paths)) == 60
    assert not [each.message for each in logged.records if each.levelname == "WARNING"]


RANK = """
import os, pytest, cutlass_templates as ct
from cutlass_templates import log
from tests.host.stand_in import Benchmarker, StandIn
StandIn(pytest.MonkeyPatch(), real_stores=True)
Benchmarker.time_us = staticmethod(lambda caller: 1.0 + hash((os.getpid(), caller.name)) % 1000)
print(ct.autotune(ct.GemmProblem(512, 512, 512), effort="fast").winner.name, log.counters["tuned"])
"""


def test_ranks_tune_once_and_agree(fake_nvcc):
    fake_nvcc.before_each_build("sleep 0.3")
    start = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK], **start) for _ in range(3)]
    names, tuned = zip(*(rank.communicate()[0].split() for rank in ranks), strict=True)
    assert (len(set(names)), sorted(tuned), fake_nvcc.runs()) == (1, ["0", "0", "1"], 6)
