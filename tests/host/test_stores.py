"""Races, damage, moves and later formats, on every store and for every family."""

import contextlib
import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from cutlass_templates import log
from cutlass_templates.build import files
from tests.host.helpers import command, heeding_permissions, snapshot
from tests.host.stores import FORK, STORES, stand_in_for_the_gpu

PRUNE_ALL = ["prune", "--max-size", "0B"]


@pytest.fixture(params=STORES)
def store(request, monkeypatch, fake_nvcc, fake_dsl):
    stand_in_for_the_gpu(monkeypatch)
    return STORES[request.param]


@pytest.fixture
def warnings(logged):
    return lambda: [each.message for each in logged.records if each.levelname == "WARNING"]


def before_each_write(monkeypatch, pattern, action):
    """`action` gets the path of a file in the cache, and gives the one to open instead."""
    original = Path.open

    def open_(path, mode="r", *args, **kwargs):
        is_ours = "w" in mode and pattern.partition("/")[0] in path.parts
        return original(action(path) if is_ours else path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_)


def test_sixteen_processes_on_one_cold_key_do_the_work_once(store, monkeypatch, cache_dir):
    expected = store.use()
    shutil.rmtree(cache_dir)
    before_each_write(monkeypatch, store.pattern, lambda path: time.sleep(0.2) or path)
    start, results = FORK.Barrier(16), FORK.Queue()

    def run():
        start.wait(60)
        results.put((*store.use_and_count(), len(log._warned)))

    processes = [FORK.Process(target=run, daemon=True) for _ in range(16)]
    for each in processes:
        each.start()
    values, work, warned = zip(*(results.get(timeout=120) for _ in processes), strict=True)
    assert (values, sum(work), sum(warned)) == ((expected,) * 16, 1, 0)


def test_a_writer_that_is_killed_leaves_nothing_in_the_way(store, monkeypatch, capsys, warnings):
    def die(path):
        os.close(os.open(path, os.O_CREAT))
        os.kill(os.getpid(), signal.SIGKILL)

    def run():
        before_each_write(monkeypatch, store.pattern, die)
        store.use()

    (writer := FORK.Process(target=run, daemon=True)).start()
    writer.join(120)
    assert writer.exitcode == -signal.SIGKILL
    assert [store.use_and_count()[1] for _ in "12"] == [1, 0]
    assert (command(capsys, "cache", "verify").status, warnings()) == (0, [])


def test_a_damaged_record_is_reported_and_made_again(store, capsys, warnings, logged):
    expected = store.use()
    path, whole = store.record(), store.record().read_bytes()
    wrong_types = json.dumps(dict.fromkeys(json.loads(whole), 7) | {"format": 1}).encode()
    versions = (whole.replace(b'"format": 1', b'"format": ' + x) for x in (b"0", b"1.5", b"true"))
    for text in (b"", whole[:-9], b"\xff\0" * 9, b"[]", b'{"format": 1}', wrong_types, *versions):
        path.write_bytes(text)
        log._warned.clear()
        logged.clear()
        assert f"{path.parent}" in command(capsys, "cache", "verify").err, text
        assert [store.use_and_count() for _ in "12"] == [(expected, 1), (expected, 0)]
        assert warnings() == [f"ignoring the damaged cache entry {path}"]
        assert path.read_bytes() == whole


def test_an_import_mends_a_record_that_is_json_but_makes_no_sense(store, capsys, tmp_path):
    expected = store.use()
    command(capsys, "cache", "export", tmp_path / "bundle")
    store.record().write_text('{"format": 1}')
    assert command(capsys, "cache", "import", tmp_path / "bundle").status == 0
    assert store.use_and_count() == (expected, 0)


def test_a_full_disk_costs_one_warning(store, monkeypatch, cache_dir, warnings):
    with monkeypatch.context() as patch:
        for pattern in ("binaries", "winners"):
            before_each_write(patch, pattern, lambda path: Path("/dev/full"))
        (first, work), second = store.use_and_count(), store.use_and_count()
    assert (work, second) == (1, (first, 0))
    assert ["No space left on device" in each for each in warnings()] == [True]
    assert not any(snapshot(cache_dir).values())


@contextlib.contextmanager
def read_only(folder):
    paths = [folder, *folder.rglob("*")]
    try:
        for path in paths:
            path.chmod(0o555)
        with heeding_permissions():
            with pytest.raises(PermissionError):
                (folder / "probe").touch()
            yield
    finally:
        for path in paths:
            path.chmod(0o755)


def test_a_read_only_folder_costs_one_warning(store, cache_dir, warnings, own_pool):
    cache_dir.mkdir()
    with read_only(cache_dir):
        (first, work), second = store.use_and_count(), store.use_and_count()
    assert (work, second) == (1, (first, 0))
    assert ["Permission denied" in each for each in warnings()] == [True]
    assert not list(cache_dir.iterdir())


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_moved_read_only_cache_needs_no_compiler(
    store, cache_dir, setting, warnings, no_dsl, frozen
):
    expected = store.use()
    moved = cache_dir.rename(cache_dir.with_name("moved"))
    before = snapshot(moved)
    assert not any(str(cache_dir.parent).encode() in each for each in before.values())
    for name, value in {"CACHE_DIR": moved, "NVCC": "/no/such/nvcc", "FROZEN": frozen}.items():
        setting(name, value)
    no_dsl()
    log.counters.clear()
    with read_only(moved):
        assert store.use() == expected
    assert (+log.counters, warnings(), snapshot(moved)) == ({}, [], before)


def test_a_later_format_is_left_untouched(store, capsys, tmp_path, warnings, logged, cache_dir):
    expected, bundle = store.use(), tmp_path / "bundle"
    command(capsys, "cache", "export", bundle)
    path = store.record()
    path.write_text(json.dumps({"format": 2, "renamed": json.loads(path.read_text())}))
    path.with_name("a-new-file").write_text("of that release")
    before, binaries = snapshot(path.parent), snapshot(cache_dir / "binaries")

    assert [store.use_and_count() for _ in "12"] == [(expected, 1), (expected, 0)]
    (warning,) = warnings()
    assert warning.startswith(f"{cache_dir} has entries from a newer cutlass-templates")
    for arguments in (["import", bundle], ["export", bundle], ["verify"], ["list"], PRUNE_ALL):
        log._warned.clear()
        logged.clear()
        assert command(capsys, "cache", *arguments).status == 0
        assert (snapshot(path.parent), warnings()) == (before, [warning]), arguments
    assert snapshot(cache_dir / "binaries") == binaries


def test_a_bucket_cannot_send_the_tuner_to_another_size(warnings):
    bucket = STORES["bucket"]
    expected = bucket.use()
    bucket.record().write_text('{"format": 1, "tuned_at": {"batch": 1, "m": 500000000}}')
    assert (bucket.use(), len(warnings())) == (expected, 1)


def test_a_damaged_record_does_not_hide_that_of_a_base_cache(store, cache_dir, setting):
    expected = store.use()
    setting("BASE_CACHE_DIRS", shutil.copytree(cache_dir, cache_dir.with_name("base")))
    store.record().write_text('{"format": 1}')
    assert store.use_and_count() == (expected, 0)


def test_a_record_is_written_even_if_prune_takes_its_folder(monkeypatch, warnings):
    prunes = iter([shutil.rmtree])
    before_each_write(monkeypatch, "winners", lambda x: (next(prunes, str)(x.parent), x)[1])
    STORES["bucket"].use()
    assert files.read_record(STORES["bucket"].record())
    assert warnings() == []
