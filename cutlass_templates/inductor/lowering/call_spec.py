"""Call specs: the string in each generated call that describes its task and its kernels in full.

So code from Inductor's cache, or from an exported package, works in a new process.
"""

import contextlib
import json
import math
import urllib.parse
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch

from cutlass_templates.codegen.caller import CUTLASSTemplateCaller
from cutlass_templates.codegen.families.built_in import FAMILIES, HOPPER
from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.inductor.autotune.outcome import Route
from cutlass_templates.inductor.task import Task
from cutlass_templates.tune import compiled_code, kernels

#: Exported packages hold specs, so every later release must read this format.
FORMAT = 1
#: A kernel for every M above some limit is tuned again at no less than this.
_LARGE_M = 4096


def _kernel_fields(caller: CUTLASSTemplateCaller) -> dict[str, Any]:
    """The hashes cover its source and launch, so Inductor's stored timings cannot go stale."""
    fields = kernels.describe_config(caller.config)
    if fields["family"] not in FAMILIES:
        # A user's config may hold quotes and backslashes, which a spec cannot.
        own = {"config": fields.pop("config"), "module": caller.config.module}
        own["sizes"] = caller.request.problem.sizes()
        fields["quoted"] = urllib.parse.quote(json.dumps(own, separators=(",", ":")), "{}[]:,")
    elif fields["family"] == HOPPER.name:
        del fields["family"]
    return {**compiled_code.identity(caller), **fields, "runtime_args": dict(caller.runtime_args)}


def make_spec(task: Task, routes: Sequence[Route]) -> str:
    listed = [
        {
            "max_m": None if route.max_m == math.inf else route.max_m,
            "kernel": route.kernel and _kernel_fields(route.kernel),
        }
        for route in routes
    ]
    return _text({"format": FORMAT, **task.to_json(), "routes": listed})


def _text(fields: dict[str, Any]) -> str:
    text = json.dumps(fields, separators=(",", ":"))
    return text.replace('"', "'")  # cpp_wrapper puts it between double quotes as it is


@contextlib.contextmanager
def _reading(spec: str) -> Iterator[dict[str, Any]]:
    """A spec may come from a file, so whatever its fields cause is reported as damage."""
    try:
        data = json.loads(spec.replace("'", '"'))
        if data["format"] > FORMAT:
            raise CantImplementError(
                "this model was compiled by a later cutlass-templates; upgrade it"
            )
        yield data
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InvalidInputError(
            f"a call in this compiled model is damaged ({error!r}); compile it again"
        ) from error


@cache
def task_of(spec: str) -> Task:
    with _reading(spec) as data:
        return Task.from_json(data)


def with_early_b(spec: str) -> str:
    with _reading(spec) as data:
        return _text(data | {"early_b": True})


def loads_b_early(spec: str) -> bool:
    with _reading(spec) as data:
        return data.get("early_b") is True


def with_appends(spec: str, position_dims: Sequence[int]) -> str:
    """For each sibling, the dimension of its cache that holds positions, or 0 if it has none."""
    with _reading(spec) as data:
        return _text(data | {"appends": list(position_dims)})


@cache
def appends_of(spec: str) -> list[int]:
    with _reading(spec) as data:
        return list(data["appends"])


def kernels_of(spec: str, device: torch.device) -> list[tuple[float, CUTLASSTemplateCaller | None]]:
    """Pairs of the largest M and its kernel, or None for the baseline."""
    task, result = task_of(spec), []
    call, m = (
        compiled_code.CompiledCall(task.problem, task.siblings, device),
        task.problem.sizes()["m"],
    )
    with _reading(spec) as data:
        limits = [route["max_m"] or math.inf for route in data["routes"]]
        if max(limits) != math.inf:
            raise ValueError("it has no route for a large M")
        for max_m, route in zip(limits, data["routes"], strict=True):
            caller = None
            if fields := route["kernel"]:
                own = json.loads(urllib.parse.unquote(fields.get("quoted", "{}")))
                entry = {"family": HOPPER.name, **fields, **own}
                tune_m = int(min(max_m, max(m, _LARGE_M))) if len(limits) > 1 else m
                caller = call.kernel(entry, tune_m)
            result.append((max_m, caller))
    return result
