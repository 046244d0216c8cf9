"""What torch saves of a compilation carries our kernels to another machine."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.compiler._cache import CacheArtifactManager

import cutlass_templates as ct
from cutlass_templates import log
from tests.host.stand_in import ints

INPUTS = ints(24, 16), ints(32, 16), ints(8, 32)


def mlp(x, up, down):
    """A fused GEMM, and one among Inductor's choices."""
    return (F.linear(F.linear(x, up).relu(), down),)


def run(machine):
    """Gives the hits in Inductor's graph cache."""
    machine.restart()
    counters.clear()
    assert torch.equal(torch.compile(mlp, backend="cutlass")(*INPUTS)[0], mlp(*INPUTS)[0])
    assert len(machine.launches) >= 2
    return counters["inductor"]["fxgraph_cache_hit"]


@pytest.fixture(autouse=True)
def _own_caches(machine, cache_dir, setting):
    setting("CACHE_DIR", cache_dir)
    setting("FORCE", 1)
    with fresh_cache(), CacheArtifactManager.with_fresh_cache():
        yield


def become_a_server(setting, folder):
    for name, value in {"CACHE_DIR": folder, "NVCC": "/no/such/nvcc", "FROZEN": 1}.items():
        setting(name, value)


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_frozen_server_starts_warm(is_warm, machine, setting, tmp_path):
    assert run(machine) == 0
    if is_warm:
        CacheArtifactManager.clear()
        assert run(machine) == 1
    saved, kernels = torch.compiler.save_cache_artifacts()[0], machine.ran
    become_a_server(setting, tmp_path / "server")
    with fresh_cache():
        torch.compiler.load_cache_artifacts(saved)
        assert run(machine) == 1
    assert machine.ran == kernels and not machine.checked and not log.counters["tuned"]
    if not is_warm:  # the winners have come too
        with fresh_cache():
            assert run(machine) == 0 and machine.ran == kernels


def test_without_artifacts_a_new_cache_is_filled(machine, setting, tmp_path):
    run(machine)
    setting("CACHE_DIR", tmp_path / "new")
    assert run(machine) == 0 and log.counters["tuned"] == 2


def test_a_damaged_bundle_costs_only_a_warning(machine, logged):
    folder = Path(torch._inductor.runtime.runtime_utils.cache_dir(), "cutlass_templates_artifacts")
    folder.mkdir()
    (folder / "cut.bundle").write_text('"UEsDBA=="')
    run(machine)
    assert "load_cache_artifacts are not used" in logged.text


LOAD = """
import sys, torch
loaded = [torch._inductor.CompiledArtifact.load(path=sys.argv[1], format="unpacked")]
loaded += [torch._inductor.CompiledArtifact.load(path=sys.argv[2])]
assert torch._inductor.select_algorithm.extern_kernels.cutlass_gemm
import pytest
from tests.host.stand_in import StandIn
from tests.host.test_cache_artifacts import INPUTS, mlp
gpu = StandIn(pytest.MonkeyPatch(), real_stores=True)
assert all(torch.equal(each(*INPUTS)[0], mlp(*INPUTS)[0]) for each in loaded)
print(len(gpu.launches))
"""


def test_a_standalone_artifact_runs_in_a_process_that_never_imported_us(setting, tmp_path):
    graph = torch.fx.experimental.proxy_tensor.make_fx(mlp)(*INPUTS)
    options = {"config_patches": ct.inductor_options(None)}
    compiled = torch._inductor.standalone_compile(
        graph, INPUTS, dynamic_shapes="from_example_inputs", options=options
    )
    paths = [str(tmp_path / name) for name in ("folder", "file")]
    compiled.save(path=paths[0], format="unpacked")
    compiled.save(path=paths[1])
    become_a_server(setting, tmp_path / "server")
    with fresh_cache():
        command = [sys.executable, "-c", LOAD, *paths]
        assert subprocess.check_output(command, cwd=Path(__file__).parents[2]).split()[-1] == b"4"
