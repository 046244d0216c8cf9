"""`cutlass-templates doctor`: one line for each thing that could stand in the way."""

import importlib.metadata
import tempfile
from collections.abc import Callable

import torch

from cutlass_templates import settings
from cutlass_templates.build.dsl import find_dsl
from cutlass_templates.build.nvcc import compile_cubin
from cutlass_templates.build.pool import worker_count
from cutlass_templates.build.toolchain import find_toolchain
from cutlass_templates.codegen.families import registered
from cutlass_templates.codegen.families.hopper import CuteGemmTemplate
from cutlass_templates.codegen.families.registry import (
    candidate_families,
    has_kernels_for,
    named_families,
)
from cutlass_templates.errors import BuildError, CutlassTemplatesError, DeviceError
from cutlass_templates.runtime import driver
from cutlass_templates.spec.problem import GemmProblem
from cutlass_templates.tune.gpu_benchmarker import GpuBenchmarker

_PROBLEM = GemmProblem(200, 264, 136, epilogue="relu(acc + bias[n])")
_NOT_NEEDED = f"not needed under {settings.PREFIX}FROZEN"


def has_hopper() -> bool:
    return driver.has_gpu() and driver.resolve(None).capability == 90


def _backend() -> str:
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="cutlass"):
        raise CutlassTemplatesError('torch cannot find backend="cutlass"; install the package')
    return f'torch {torch.__version__} finds backend="cutlass"'


def _settings() -> str:
    settings.check()
    named_families()
    flags = (settings.force, settings.frozen, settings.strict)
    on = "".join(f", {flag.__name__}" for flag in flags if flag())
    users = "".join(f", template {each}" for each in registered.import_paths().values())
    return f"effort {settings.effort()}, {worker_count()} parallel builds{on}{users}"


def _cache() -> str:
    folder = settings.cache_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if not settings.frozen():
            raise CutlassTemplatesError(
                f"cannot write to {folder} ({error.strerror}); set {settings.PREFIX}CACHE_DIR"
            ) from error
    return str(folder)


def _toolchain() -> str:
    if settings.frozen():
        return _NOT_NEEDED
    toolchain = find_toolchain()
    job = CuteGemmTemplate(_PROBLEM, "h100").generate().request._job
    compile_cubin(job, toolchain)
    return (
        f"nvcc {'.'.join(map(str, toolchain.version))} at {toolchain.nvcc} built a kernel for "
        f"{job.arch}, with the headers in {toolchain.cutlass_include}"
    )


def _dsl() -> str:
    if settings.frozen():
        return _NOT_NEEDED
    try:
        return str(find_dsl())
    except BuildError as error:
        if "dsl" in settings.families():
            raise
        return f"only the dsl family is off: {error}"


def _gpu() -> str:
    if not driver.has_gpu():
        return "none: kernels can be generated and built here, but not run"
    index = driver.current_index()
    device = driver.describe(index)
    found = "{}, {}, driver for CUDA {}.{}".format(device.name, device.arch, *driver.version())
    if not has_kernels_for(device):
        return f"{found}: there are no kernels for it, so torch.compile will use the baseline"
    if settings.frozen():
        return found
    caller = candidate_families(_PROBLEM, device).generate()
    if wrong := GpuBenchmarker(_PROBLEM, torch.device("cuda", index)).check(caller):
        raise DeviceError(f"{found}: {wrong}")
    return f"{found}: {caller.name} ran and matched the reference"


def run_doctor() -> bool:
    """Returns whether all is well."""
    checks: dict[str, Callable[[], str]] = {
        "backend": _backend,
        "settings": _settings,
        "cache": _cache,
        "toolchain": _toolchain,
        "dsl": _dsl,
        "gpu": _gpu,
    }
    healthy = True
    for name, check in checks.items():
        try:
            print(f"ok    {name:<10} {check()}")
        except CutlassTemplatesError as error:
            print(f"FAIL  {name:<10} {error}")
            healthy = False
    return healthy
