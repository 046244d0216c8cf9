"""Configs and template variables as JSON values, to hash and to store."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from cutlass_templates.errors import InvalidInputError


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
