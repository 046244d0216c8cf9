"""`warm --ray` on a real cluster. Its compilers and its GPUs are stand-ins."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.host.conftest import FAKE_NVCC
from tests.host.helpers import command, wait_for
from tests.host.ray_node import PRIVATE

RUN = [sys.executable, "-m", "tests.host.ray_node"]
ROOT = Path(__file__).parents[2]


class Node:
    """It has a compiler and a cache of its own."""

    def __init__(self, folder, session, head, gpus, version):
        self.folder = folder
        folder.mkdir()
        (folder / "runs").touch()
        (folder / "nvcc").write_text(FAKE_NVCC.format(version=version, folder=folder))
        (folder / "nvcc").chmod(0o755)
        own = {"NVCC": folder / "nvcc", "CACHE_DIR": folder / "cache"}
        env = {f"CUTLASS_TEMPLATES_{name}": str(path) for name, path in own.items()}
        self.process = subprocess.Popen(
            [*RUN, "node", session, str(gpus), *([head.address] if head else [])],
            env=os.environ | PRIVATE | env | {"NODE_FOLDER": str(folder), "PYTHONPATH": str(ROOT)},
            stdout=subprocess.PIPE,
            text=True,
        )
        self.address = self.process.stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:")

    @property
    def builds(self):
        return (self.folder / "runs").read_text().count("run")

    def family(self):
        return [parent := psutil.Process(self.process.pid), *parent.children(recursive=True)]

    def kill(self):
        for each in self.family() if self.process.poll() is None else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        self.process.wait()


@pytest.fixture
def add_node(tmp_path, fake_nvcc):
    nodes = []
    with tempfile.TemporaryDirectory(
        ignore_cleanup_errors=True
    ) as session:  # sockets' paths are short

        def add(gpus=0, version="13.0.88"):
            folder = tmp_path / f"node{len(nodes)}"
            nodes.append(Node(folder, session, nodes[0] if nodes else None, gpus, version))
            return nodes[-1]

        yield add
        for node in nodes:
            node.kill()


@pytest.fixture
def start_warm(tmp_path):
    (tmp_path / "work.csv").write_text("m,n,k,epilogue\n512,512,512,\n16,2048,512,relu(acc)\n")

    def start(head):
        arguments = ["warm", tmp_path / "work.csv", "--top", "4", "--json", "--ray", head.address]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*RUN, *arguments], cwd=ROOT, env=os.environ | PRIVATE, **pipes)

    return start


def finish(driver):
    try:
        out, err = driver.communicate(timeout=240)
    finally:
        driver.kill()
    assert driver.returncode == 0, err
    result = json.loads(out)
    return [result[name] for name in ("compiled", "cached", "tuned", "failed")], err


def test_a_lost_nodes_builds_are_retried(add_node, start_warm, fake_nvcc, cache_dir):
    head, doomed = add_node(), add_node()
    (head.folder / "before").write_text("sleep 1")
    (doomed.folder / "before").write_text("sleep 200")
    driver = start_warm(head)
    wait_for(lambda: doomed.builds or driver.poll() is not None)
    ends = [
        end.ip
        for process in (*head.family(), *doomed.family())
        if process.is_running()
        for connection in process.net_connections("tcp")
        for end in filter(None, (connection.laddr, connection.raddr))
    ]
    doomed.kill()

    assert finish(driver)[0] == [8, 0, 0, 0]
    assert (head.builds, doomed.builds, fake_nvcc.runs()) == (8, 1, 0)
    assert len(list(cache_dir.rglob("*.cubin"))) == 8
    assert not (head.folder / "cache").exists()
    assert {ip.removeprefix("::ffff:") for ip in ends} == {"127.0.0.1"}


def test_a_node_with_another_toolchain_is_refused_by_name(add_node, start_warm):
    head, other = add_node(), add_node(gpus=1, version="12.8.93")
    counts, err = finish(start_warm(head))
    assert (counts, other.builds) == ([8, 0, 0, 0], 0)
    assert "node1" in err
    assert "is refused: its toolchain, nvcc 12.8.93" in err


def test_a_lost_gpus_row_goes_to_another(add_node, start_warm, capsys):
    head, doomed = add_node(gpus=1), add_node(gpus=1)
    (doomed.folder / "doomed").touch()
    driver = start_warm(head)
    wait_for(lambda: (doomed.folder / "tuning").exists() or driver.poll() is not None)
    doomed.kill()
    assert finish(driver)[0] == [8, 0, 2, 0]
    assert "2 problems (2 tuned)" in command(capsys, "cache", "list").out
    assert finish(start_warm(head))[0] == [0, 2, 0, 0]
