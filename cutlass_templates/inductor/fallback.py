"""When we leave a GEMM to the baseline, and how we say so."""

import contextlib
import math
import re
import traceback
import uuid
from collections.abc import Iterator
from pathlib import Path

import torch

from cutlass_templates import log, settings
from cutlass_templates.build import files
from cutlass_templates.build.nvcc import InterruptedBuildError
from cutlass_templates.codegen.families.built_in import HOPPER, QUANTIZED
from cutlass_templates.codegen.families.registry import has_kernels_for, has_registered_template
from cutlass_templates.compat import inductor_cache_dir
from cutlass_templates.errors import CantImplementError, CutlassTemplatesError, FrozenMissError
from cutlass_templates.inductor.report import LEFT
from cutlass_templates.runtime import driver
from cutlass_templates.runtime.isolation import supervisor
from cutlass_templates.spec.problem import GemmProblem

MIN_MULTIPLY_ADDS = 2**24
#: Of exact fp32 in a microsecond on Hopper. A fusion spares each value's round trip, and a launch.
_FP32_MULTIPLY_ADDS, _FP32_VALUES_SPARED, _LAUNCH_US = 25e6, 4e5, 2
#: Our fp32 main loop is behind cuBLAS's, so a fusion must spare this share of the product's time.
_MIN_FP32_SAVING = 0.1
#: In the words of torch, the driver and cuBLAS, however the error has been wrapped since.
_OUT_OF_MEMORY = re.compile("OutOfMemoryError|CUDA error: out of memory|OUT_OF_MEMORY|ALLOC_FAILED")
_FROZEN_MISS = f"the cache lacks them and {settings.PREFIX}FROZEN is set; ct.report() lists them"


def require_usable(device: torch.device) -> None:
    """Raises CantImplementError where none of our kernels could run, whatever the GEMM."""
    if device.type != "cuda" or not driver.has_gpu():
        raise CantImplementError(f"it is on {device}, not on a CUDA GPU")
    if not has_kernels_for(found := driver.describe(device.index)):
        log.warn_once(
            f"there are no kernels for {found.name}, so every GEMM is left to the baseline"
        )
        raise CantImplementError(f"there are no kernels for {found.name} ({found.arch})")


def _is_hopper(device: torch.device) -> bool:
    """A graph that is surveyed with no GPU counts as one for Hopper."""
    is_known = device.type == "cuda" and driver.has_gpu()
    return not is_known or driver.describe(device.index).capability in HOPPER.capabilities


def runs_hoppers_kernels(problem: GemmProblem, device: torch.device) -> bool:
    return _is_hopper(device) and (HOPPER.multiplies(problem) or QUANTIZED.multiplies(problem))


def _is_lost_in_fp32(problem: GemmProblem, device: torch.device) -> bool:
    if problem.dtype != "fp32" or settings.effort() == "max" or not _is_hopper(device):
        return False
    multiply_adds = math.prod(problem.sizes().values())
    spared_us = multiply_adds / max(1, problem.sizes()["k"]) / _FP32_VALUES_SPARED + _LAUNCH_US
    return spared_us < _MIN_FP32_SAVING * multiply_adds / _FP32_MULTIPLY_ADDS


def require_worth_building(problem: GemmProblem, device: torch.device) -> None:
    """The other kernels take many times as long to build, which some products never repay."""
    is_outer = problem.k == 1 and problem.dtype in ("fp32", "tf32")
    if settings.force() or (runs_hoppers_kernels(problem, device) and not is_outer):
        return
    reason = None
    if is_outer:
        reason = "it is an outer product, which needs no GEMM"
    elif math.prod(problem.sizes().values()) < MIN_MULTIPLY_ADDS:
        reason = "it is too small to repay the building of collective kernels"
    elif _is_lost_in_fp32(problem, device):
        reason = "no fusion could save enough of this exact fp32 product to beat cuBLAS"
    if reason and not has_registered_template(problem):
        raise CantImplementError(reason)


def warn_package_needs_python(call: str, error: CantImplementError) -> None:
    log.warn_once(
        f"this package will need Python and ct.register_ops() for {call}, since {error}",
        topic="a package's Python",
    )


def _retry_file() -> Path:
    return Path(inductor_cache_dir(), "cutlass_templates_retry")


def retry_token() -> str:
    """Changes after a failure that may pass, so that Inductor's cache does not make it last."""
    try:
        return _retry_file().read_text(errors="replace")
    except OSError:
        return ""


def give_memory_back(error: BaseException) -> None:
    """The baseline's small tensors would otherwise split the tuner's large blocks, and pin them."""
    traceback.clear_frames(error.__traceback__)  # they hold the tuner's tensors
    supervisor.stop_all()
    torch.cuda.empty_cache()


def report_failure(subject: object, error: Exception) -> str:
    """Warns, once for each kind of failure, and returns the reason for `ct.report()`."""
    is_ours = isinstance(error, CutlassTemplatesError)
    cause = str(error) if is_ours else f"{type(error).__name__}: {error}".partition("\n")[0]
    general, topic = cause, type(error).__name__
    if isinstance(error, FrozenMissError):
        general = _FROZEN_MISS
    if is_full := bool(_OUT_OF_MEMORY.search(cause)):
        general = cause = topic = "the GPU ran out of memory while tuning"
        give_memory_back(error)
    if is_full or isinstance(error, InterruptedBuildError):
        with contextlib.suppress(OSError):
            files.write_file(_retry_file(), uuid.uuid4().hex.encode())
    log.warn_once(f"leaving GEMMs to plain Inductor: {general}", topic)
    reason = f"{LEFT}, since {cause}"
    log.logger().info("%s: %s", subject, reason, exc_info=None if is_ours or is_full else error)
    return reason


@contextlib.contextmanager
def falling_back(subject: object, reasons: list[str]) -> Iterator[None]:
    """A model that the baseline can compile must still compile when we fail. Adds to `reasons`."""
    try:
        yield
    except CantImplementError as error:
        reasons.append(f"{LEFT}, since {error}")
        log.logger().info("%s: %s", subject, reasons[-1])
    except Exception as error:
        if settings.strict():
            raise
        reasons.append(report_failure(subject, error))
