"""`ct.compare`."""

import contextlib
import re
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from cutlass_templates import compat
from cutlass_templates.bench import profile, timer
from cutlass_templates.comparison.accuracy import worst_error
from cutlass_templates.comparison.memory import peak_bytes
from cutlass_templates.comparison.subject import Results, Subject
from cutlass_templates.comparison.summary import COMPILE, EAGER, MAX_AUTOTUNE, OURS, Comparison, Run
from cutlass_templates.errors import DeviceError, InvalidInputError
from cutlass_templates.inductor import report
from cutlass_templates.inductor.autotune import ptxas
from cutlass_templates.inductor.backend import backend
from cutlass_templates.runtime import driver

#: We capture each compiled step ourselves, so that plain torch.compile gets a CUDA graph too.
_MODE = "max-autotune-no-cudagraphs"
#: In the order of their first calls. Ours is last, so no build loads the host while another tunes.
_CONTENDERS: dict[str, dict[str, Any]] = {
    EAGER: {},
    COMPILE: {"backend": "inductor"},
    MAX_AUTOTUNE: {"backend": "inductor", "mode": _MODE},
    OURS: {"backend": backend, "mode": _MODE},
}
#: The frames after a graph break are shared by all contenders, and by earlier comparisons.
_RECOMPILE_LIMIT = 256
#: How the report names a 16-bit or fp32 product of one row, or the sum that stands for one.
_ONE_ROW = re.compile(r"1x\d+ (add)?mm$|1x\d+x\d+ (bf16|fp16|fp32) ")

Steps = Mapping[str, Callable[[], Any]]


def compare(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Did `model(*args, **kwargs)` get faster, and is it right? Print the result for a table.

    It runs the model in eager, with torch.compile, with max-autotune and with our backend. If
    gradients are enabled and the model is in training mode, a step is a forward and a backward
    pass. The model, its arguments and the random state are left as they were.

    Args:
        model: A module, or any function that returns tensors, on a CUDA GPU.
    """
    if not callable(model):
        raise InvalidInputError(f"the model must be callable, and is a {type(model).__name__}")
    if not driver.has_gpu():
        raise DeviceError("torch sees no CUDA GPU, and compare times a model on one")
    subject = Subject(model, args, kwargs)
    if subject.device.type != "cuda":
        raise InvalidInputError(f"the model runs on {subject.device}, and must be on a CUDA GPU")
    ptxas.share_with_workers()
    steps = {name: subject.step(**options) for name, options in _CONTENDERS.items()}
    earlier, notes = report.tally(), list[str]()
    limit = compat.dynamo_config.patch(recompile_limit=_RECOMPILE_LIMIT)
    with torch.cuda.device(subject.device), limit, subject.from_the_start():
        fields = _first_calls(subject, steps, notes)
        for name, step in steps.items():
            fields[name]["peak_bytes"] = peak_bytes(subject, step)
        replays = _captured(subject, {name: steps[name] for name in steps if name != EAGER}, notes)
        called = {name: step for name, step in steps.items() if name not in replays}
        times = timer.measure_steps(replays, subject.restore_tensors, are_graphs=True)
        times |= timer.measure_steps(called, subject.restore_tensors, are_graphs=False)
        subject.restore_tensors()
        entries = report.report_since(earlier)
        has_gemvs = any(_ONE_ROW.match(entry.gemm) for entry in entries if not entry.kernel)
        breakdown_us = profile.breakdown_us((called | replays)[OURS], has_gemvs)
    return Comparison(
        device=driver.describe(subject.device.index).name,
        is_training=subject.is_training,
        runs={name: Run(time_us=times[name], **fields[name]) for name in steps},
        breakdown_us=breakdown_us,
        report=entries,
        notes=tuple(notes),
    )


def _reference(subject: Subject, notes: list[str]) -> Results | str:
    """The precise results, or else the name of the contender whose results stand in for them."""
    if subject.is_random:
        notes.append(
            f"The step draws random numbers, so errors are against {COMPILE}, from one seed."
        )
        return COMPILE
    wide = str(subject.wide).removeprefix("torch.")
    try:
        with subject.from_the_start():
            results = subject.precise()
    except (
        RuntimeError,
        TypeError,
        ValueError,
        AssertionError,
    ) as error:  # a kernel lacks the type
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        notes.append(f"Errors are against eager, since the model failed in {wide} ({cause}).")
        return EAGER
    notes.append(f"Errors are against eager in {wide}.")
    return results


def _first_calls(subject: Subject, steps: Steps, notes: list[str]) -> dict[str, dict[str, Any]]:
    true = _reference(subject, notes)
    fields = {}
    for name, step in steps.items():
        torch.cuda.empty_cache()  # tuning needs room, in blocks of other sizes
        with subject.from_the_start():
            torch.cuda.synchronize()
            start = time.perf_counter()
            found = step()
            torch.cuda.synchronize()
            own = {
                "first_call_s": time.perf_counter() - start,
                "error": None,
                "gradient_error": None,
            }
            if isinstance(true, Results):
                own["error"] = worst_error(found.outputs, true.outputs, pooled=False)
                own["gradient_error"] = worst_error(found.gradients, true.gradients, pooled=True)
            elif true == name:  # an output may be one of the tensors that are put back
                true = found._replace(outputs=[each.clone() for each in found.outputs])
            fields[name] = own
            del found
    return fields


def _waits_for_the_gpu(subject: Subject, step: Callable[[], Any]) -> bool:
    subject.restore_tensors()
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            torch.cuda.set_sync_debug_mode("warn")
            step()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(each.message) for each in caught)


def _captured(subject: Subject, steps: Steps, notes: list[str]) -> dict[str, Callable[[], Any]]:
    """A CUDA graph of each step, or none at all, so that they are timed alike."""
    if not any(_waits_for_the_gpu(subject, step) for step in steps.values()):
        with contextlib.suppress(RuntimeError):
            replays = timer.capture_steps(steps, subject.restore_tensors)
            notes.append("Compiled steps are timed as CUDA graphs, and eager as it is called.")
            return replays
    notes.append("The step cannot be captured in a CUDA graph, so all times include the host's.")
    return {}
