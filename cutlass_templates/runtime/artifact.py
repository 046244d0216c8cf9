"""`Artifact`: all that a launch needs, as plain data. Loading one takes no template or compiler.

Artifacts arrive in bundles, so nothing in one is evaluated as code. A size is a tree: a number, the
name of a symbol, or a list of a function's name and its arguments.
"""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

import sympy

from cutlass_templates.build.library import LibraryJob
from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.build.stored_jobs import stored_job
from cutlass_templates.errors import CantImplementError, InvalidInputError
from cutlass_templates.spec import collective
from cutlass_templates.spec import launch as spec

#: A later release may add fields, with defaults, in this same format. It may not change a default.
FORMAT = 1

_FUNCTIONS = {
    name: getattr(sympy, name)
    for name in ("Add", "Mul", "Pow", "Mod", "Min", "Max", "ceiling", "floor")
}
_CLASSES = {
    name: value
    for module in (spec, collective)
    for name, value in vars(module).items()
    if isinstance(value, type) and dataclasses.is_dataclass(value)
}


def _size_to_json(size: Any) -> Any:
    if size.is_Integer:
        return int(size)
    if size.is_Rational:
        return ["Rational", size.p, size.q]
    if size.is_Symbol:
        return size.name
    if _FUNCTIONS.get(name := type(size).__name__) is not type(size):
        raise CantImplementError(f"an artifact cannot hold the size {size}")
    return [name, *map(_size_to_json, size.args)]


def _size_from_json(tree: Any) -> Any:
    if isinstance(tree, str):
        return sympy.Symbol(tree)
    if type(tree) is int:
        return sympy.Integer(tree)
    name, *branches = tree
    args = [_size_from_json(each) for each in branches]
    if name == "Rational":
        return sympy.Rational(*map(int, args))
    return _FUNCTIONS[name](*args, evaluate=False)


def to_json(value: Any) -> Any:
    """A `Launch`, or any part of one. A field that holds its default is left out."""
    if isinstance(value, sympy.Basic):
        return {"size": _size_to_json(value)}
    if isinstance(value, tuple | list):
        return [to_json(each) for each in value]
    if value is None or isinstance(value, str | int | float):
        return value
    if _CLASSES.get(name := type(value).__name__) is not type(value):
        raise CantImplementError(f"an artifact cannot hold a {name}")
    fields = ((x, getattr(value, x.name)) for x in dataclasses.fields(value))
    return {name: {x.name: to_json(held) for x, held in fields if held != x.default}}


def _from_json(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(_from_json, data))
    if not isinstance(data, dict):
        return data
    ((name, body),) = data.items()
    if name == "size":
        return _size_from_json(body)
    return _CLASSES[name](**{field: _from_json(held) for field, held in body.items()})


@dataclass(frozen=True)
class Artifact:
    name: str
    #: Names the binary's folder in the cache, and covers its source, headers and flags.
    key: str
    arch: str
    #: Whether the binary is a shared library, and not a cubin.
    is_library: bool
    launch: spec.Launch

    @classmethod
    def of(cls, job: CompileJob, launch: spec.Launch) -> "Artifact":
        return cls(job.name, job.key, job.arch, isinstance(job, LibraryJob), launch)

    def job(self) -> CompileJob | None:
        """What the launcher loads the binary by. None if the cache lacks it."""
        return stored_job(self.name, self.key, self.arch, self.is_library)

    def to_json(self) -> dict[str, Any]:
        """Raises CantImplementError if a user's launch has a class or a function of its own."""
        return {"format": FORMAT, **{name: to_json(value) for name, value in vars(self).items()}}

    @classmethod
    def from_json(cls, data: Any) -> "Artifact":
        """Refuses a class or a field that it does not know, since a launch would ignore it."""
        try:
            fields = {name: _from_json(value) for name, value in data.items()}
            if fields.pop("format") != FORMAT:
                raise ValueError(f"its format is not {FORMAT}")
            result = cls(**fields)
            if not isinstance(result.launch, spec.Launch):
                raise ValueError("it has no launch")
            if not re.fullmatch("[0-9a-f]{64}", result.key):
                raise ValueError("its key is no sha256")
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise InvalidInputError(
                f"a stored kernel is damaged, or is from a later cutlass-templates ({error!r})"
            ) from error
        return result
