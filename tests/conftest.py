import logging
import os
import sys
from collections import Counter

import pytest
import torch

from cutlass_templates import log

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def pytest_addoption(parser):
    parser.addoption("--fuzz-seconds", type=float, default=0, help="for each test of test_fuzz.py")
    parser.addoption("--kernel-cache", help="keep GPU tests' kernels in this folder between runs")
    parser.addoption("--first-release", help="a folder with its files, where git has no history")
    parser.addoption("--every-config", action="store_true", help="test all configs, not a sample")
    parser.addoption("--seed", type=int, default=0, help="draws the differential test's cases")
    parser.addoption("--programs", type=int, help="how many the compiler's differential test draws")
    parser.addoption("--calls", type=int, default=60, help="its calls for each kernel")


def pytest_terminal_summary(terminalreporter):
    """Adds up what the tests that passed have counted with `record_property`."""
    totals = Counter()
    for report in terminalreporter.stats.get("passed", []):
        totals.update(dict(report.user_properties))
    for what, count in totals.items():
        terminalreporter.write_line(f"{count} {what}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "gpu" and not HAS_HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(scope="session")
def shared_cache(request, tmp_path_factory):
    kept = request.config.getoption("--kernel-cache")
    return os.path.abspath(kept) if kept else str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(autouse=True)
def cache_dir(monkeypatch, tmp_path):
    """Each test starts with no settings but strictness, and with an empty cache."""
    for name in list(os.environ):
        if name.startswith("CUTLASS_TEMPLATES_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CUTLASS_TEMPLATES_STRICT", "1")
    monkeypatch.setenv("CUTLASS_TEMPLATES_CACHE_DIR", str(tmp_path / "cache"))
    log.counters.clear()
    log._warned.clear()
    if dispatch := sys.modules.get("cutlass_templates.inductor.lowering.dispatch"):
        dispatch._abandoned.clear()
        dispatch.programs_of.cache_clear()
        dispatch._runners.cache_clear()
    if precedents := sys.modules.get("cutlass_templates.inductor.autotune.precedents"):
        precedents._made.clear()
    if registered := sys.modules.get("cutlass_templates.codegen.families.registered"):
        registered._entries.clear()
    return tmp_path / "cache"


@pytest.fixture
def setting(monkeypatch):
    return lambda name, value: monkeypatch.setenv(f"CUTLASS_TEMPLATES_{name}", str(value))


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "cutlass_templates")
    return caplog
