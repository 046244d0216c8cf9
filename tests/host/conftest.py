import sys
from types import SimpleNamespace

import pytest
import torch
from torch._inductor import codecache
from torch._inductor.utils import fresh_cache

import cutlass_templates as ct
from cutlass_templates.build import dsl, pool
from tests.host.stand_in import StandIn
from tests.host.upgrades import Machine, forget

FAKE_NVCC = """#!/bin/sh
if [ "$1" = --version ]; then echo "Cuda compilation tools, release 13.0, V{version}"; exit; fi
case "$*" in *" -ptx "*) exit 1;; esac  # so a batch is built one by one
echo run >> {folder}/runs
if [ -e {folder}/before ]; then . {folder}/before; fi
if [ -e kernel.py ]; then exec cp kernel.py kernel.cubin; fi
for output; do :; done
cp kernel.cu "$output"
"""


@pytest.fixture(autouse=True)
def quick_cpu_kernels(monkeypatch):
    """Inductor's CPU kernels are not under test: each is built once, with no search for an ISA."""
    monkeypatch.setattr(codecache.CppPythonBindingsCodeCache, "cache_clear", lambda: None)
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        yield


@pytest.fixture
def gpu(monkeypatch):
    """The real Inductor, with empty caches, and a stand-in for all that needs a GPU."""
    ct.report(clear=True)
    with fresh_cache(), torch._inductor.config.patch({"cpp.weight_prepack": False}):
        yield StandIn(monkeypatch)
    torch.compiler.reset()


@pytest.fixture
def fake_nvcc(tmp_path, setting):
    """A compiler that copies its source, for tests of what surrounds the compiler."""

    def install(version="13.0.88"):
        path = tmp_path / f"nvcc-{version}"
        path.write_text(FAKE_NVCC.format(version=version, folder=tmp_path))
        path.chmod(0o755)
        setting("NVCC", path)

    (tmp_path / "cutlass/include/cute").mkdir(parents=True)
    (tmp_path / "cutlass/include/cute/config.hpp").write_text("")
    setting("CUTLASS_DIR", tmp_path / "cutlass")
    (tmp_path / "runs").write_text("")
    install()
    return SimpleNamespace(
        install=install,
        runs=lambda: (tmp_path / "runs").read_text().count("run"),
        before_each_build=(tmp_path / "before").write_text,
    )


@pytest.fixture
def direct(monkeypatch, fake_nvcc, setting):
    setting("EFFORT", "none")
    return StandIn(monkeypatch, real_stores=True)


@pytest.fixture
def fake_dsl(fake_nvcc, tmp_path, monkeypatch):
    """The same compiler, in place of the Python that would run the DSL."""
    python = SimpleNamespace(executable=tmp_path / "nvcc-13.0.88", path=sys.path)
    monkeypatch.setattr(dsl, "sys", python)


@pytest.fixture
def machine(monkeypatch, tmp_path, setting, capsys, fake_dsl):
    yield Machine(monkeypatch, tmp_path, setting, capsys)
    forget()


@pytest.fixture
def no_dsl(monkeypatch):
    """Gives a function that uninstalls it."""

    def uninstall():
        monkeypatch.setattr(dsl, "_release", lambda name: None)
        dsl._find.cache_clear()

    return uninstall


@pytest.fixture
def own_pool(monkeypatch):
    """Its threads start in this test, and end with it."""
    monkeypatch.setattr(pool, "submit", (fresh := pool._Pool()).submit)
    monkeypatch.setattr(pool, "prefetch", fresh.prefetch)
    monkeypatch.setattr(pool, "gathering", fresh.gathering)
    yield
    if fresh._executor:
        fresh._executor.shutdown()
