"""Configs and template variables as JSON values, to hash and to store."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from cutlass_templates.build.files import digest
from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.runtime import artifact
from cutlass_templates.spec.launch import Launch, without_later_arguments


def canonical(value: Any) -> Any:
    """Refuses what it cannot see into, since a key that misses a field serves the wrong kernel."""
    if isinstance(value, enum.Enum | sympy.Basic | torch.dtype):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {x.name: canonical(getattr(value, x.name)) for x in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [canonical(item) for item in value]
    raise InvalidInputError(
        f"a {type(value).__name__} cannot be part of a config or of a template's context; "
        "use numbers, strings, tuples, dicts and dataclasses"
    )


def _default(field: dataclasses.Field[Any]) -> Any:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()


def matches(stored: Any, value: Any) -> bool:
    """Whether `stored` is what `canonical` once made of this value.

    A field that was added to a dataclass since then is ignored while it holds its default. Every
    other field was stored, so a default that has changed cannot give one config for another.
    """
    if dataclasses.is_dataclass(value) and isinstance(stored, dict):
        fields = {x.name: (x, getattr(value, x.name)) for x in dataclasses.fields(value)}
        return stored.keys() <= fields.keys() and all(
            matches(stored[name], held) if name in stored else held == _default(field)
            for name, (field, held) in fields.items()
        )
    if isinstance(value, list | tuple) and isinstance(stored, list):
        return len(stored) == len(value) and all(map(matches, stored, value))
    return digest(stored) == digest(canonical(value))


def launch_key(launch: Launch) -> str:
    """A short hash, which a new field of a launch leaves as it is while it holds its default.

    Nor do the later arguments change it, so that code compiled without them finds its kernels.
    """
    launch = without_later_arguments(launch)
    try:
        return digest(artifact.to_json(launch))[:8]
    except CantImplementError:
        return digest(canonical(launch))[:8]
