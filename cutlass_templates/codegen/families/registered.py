"""`ct.register_template`, and the templates that packages register through an entry point."""

import importlib.metadata
import inspect
import threading
import uuid
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from cutlass_templates import compat, log
from cutlass_templates.build.dsl import DSLJob, find_dsl
from cutlass_templates.build.files import digest
from cutlass_templates.build.toolchain import find_toolchain
from cutlass_templates.codegen.families.built_in import FAMILIES
from cutlass_templates.codegen.families.family import Family
from cutlass_templates.codegen.families.user_template import RegisteredTemplate
from cutlass_templates.codegen.template import CUTLASSTemplate, is_ours
from cutlass_templates.errors import InvalidInputError
from cutlass_templates.workload import recorder

ENTRY_POINTS = "cutlass_templates.templates"

_T = TypeVar("_T", bound=type[CUTLASSTemplate])


@dataclass(frozen=True)
class _Entry:
    kind: type[CUTLASSTemplate]
    family: Family
    #: Of its Python code, as it was when the class was registered.
    code_hash: str


_entries: dict[str, _Entry] = {}
_lock = threading.RLock()
_has_loaded_entry_points = False
_is_loading = ContextVar("is_loading", default=False)


def _code_hash(kind: type) -> str:
    """A class from a notebook has no file, so it counts as a new one each time."""
    bases = [x for x in kind.__mro__ if issubclass(x, CUTLASSTemplate) and not is_ours(x)]
    try:
        return digest([Path(inspect.getfile(each)).read_bytes().hex() for each in bases])
    except (TypeError, OSError):
        return uuid.uuid4().hex


def _check(kind: type[CUTLASSTemplate]) -> None:
    if not isinstance(kind, type) or not issubclass(kind, CUTLASSTemplate):
        raise InvalidInputError(f"register_template takes a CUTLASSTemplate subclass, not {kind!r}")
    name = kind.__name__
    if is_ours(kind):
        raise InvalidInputError(f"{name} is built in; register a subclass of your own")
    if inspect.isabstract(kind):
        raise InvalidInputError(f"{name} must define `{min(kind.__abstractmethods__)}`")
    try:
        inspect.signature(kind).bind("problem", "gpu")
    except TypeError as error:
        raise InvalidInputError(f"{name}(problem, gpu) must make a template: {error}") from None
    if not name.isidentifier() or name.lower() in FAMILIES:
        raise InvalidInputError(f"{name!r} cannot name a family; rename the class")
    # A class that is defined again, as in a notebook, replaces its earlier self.
    earlier = _entries.get(name.lower())
    if earlier and earlier.kind.__module__ not in (kind.__module__, "__main__"):
        raise InvalidInputError(
            f"{earlier.kind.__module__} has already registered a {earlier.kind.__name__}; "
            f"rename the one in {kind.__module__}"
        )
    kind._source_files()


def _add(kind: type[CUTLASSTemplate]) -> bool:
    """Returns whether it is new."""
    with _lock:
        if any(each.kind is kind for each in _entries.values()):
            return False
        _check(kind)
        family = Family(
            name=kind.__name__.lower(),
            template=partial(RegisteredTemplate, kind),
            find_compiler=find_dsl if kind._job_type is DSLJob else find_toolchain,
        )
        _entries[family.name] = _Entry(kind, family, _code_hash(kind))
        return True


def register_template(cls: _T) -> _T:
    """Lets a template compete with our kernels in torch.compile, `gemm`, `autotune` and `warm`.

    Problems that were tuned without it are tuned again, and torch.compile's graphs are dropped.
    Its family's name, for `CUTLASS_TEMPLATES_FAMILY`, is the name of the class.

    Args:
        cls: A subclass of `CUTLASSTemplate`. It is called as `cls(problem, gpu)`, and raises
            `CantImplementError` for a problem that it does not support.

    Returns:
        The class, so that this can be its decorator.
    """
    if _add(cls) and not _is_loading.get():
        for forget in recorder.on_switch:
            forget()
        if compat.is_dynamo_loaded():
            torch.compiler.reset()
    return cls


def _load_entry_points() -> None:
    """This precedes the first search, and may be in a compilation, so nothing is dropped."""
    token = _is_loading.set(True)
    try:
        for point in importlib.metadata.entry_points(group=ENTRY_POINTS):
            try:
                _add(point.load())
            except Exception as error:
                log.warn_once(f"cannot register the template {point.value}: {error!r}")
    finally:
        _is_loading.reset(token)


def _registered() -> dict[str, _Entry]:
    """By name, so that the order of imports changes nothing."""
    global _has_loaded_entry_points
    with _lock:
        if not _has_loaded_entry_points:
            _has_loaded_entry_points = True
            _load_entry_points()
        return dict(sorted(_entries.items()))


def families() -> dict[str, Family]:
    return {name: each.family for name, each in _registered().items()}


def classes() -> dict[str, type[CUTLASSTemplate]]:
    return {name: each.kind for name, each in _registered().items()}


def import_paths() -> dict[str, str]:
    """By family, where another process finds the class, as `module:name`."""
    return {name: f"{x.__module__}:{x.__qualname__}" for name, x in classes().items()}


def fingerprints() -> dict[str, str]:
    """By family, a hash of its Python files, its Jinja files and its headers."""
    return {k: digest(x.code_hash, x.kind._source_files()) for k, x in _registered().items()}
