"""The only reader of the environment. Values are read on use, and never on a warm call."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path

import platformdirs

from cutlass_templates.errors import InvalidInputError

PREFIX = "CUTLASS_TEMPLATES_"
EFFORTS = ("none", "fast", "default", "max")
_LOG_LEVELS = ("debug", "info", "warning", "error")
_YES = ("1", "true", "yes", "on")
_NO = ("0", "false", "no", "off")
_MAX_TRIAL_SECONDS = 86400
_MAX_DIGITS = 100
_overrides: dict[str, str] = {}
_usual_effort = ContextVar("usual_effort", default="default")


@contextlib.contextmanager
def overridden(**values: str) -> Iterator[None]:
    """Values for the whole process that hide the environment's, by name without the prefix."""
    before = dict(_overrides)
    _overrides.update(values)
    try:
        yield
    finally:
        _overrides.clear()
        _overrides.update(before)


def _text(name: str) -> str:
    return _overrides.get(name, os.environ.get(PREFIX + name, "")).strip()


def expanded(path: str | os.PathLike[str], origin: str) -> Path:
    """The absolute path, with `~` expanded. `origin` says in an error who gave it."""
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:
        text, home = os.fspath(path), Path(path).parts[0]
        raise InvalidInputError(f"{origin} is {text!r}, but {home} is no home folder") from None


def _path(name: str) -> Path | None:
    return expanded(text, PREFIX + name) if (text := _text(name)) else None


def _choice(name: str, choices: Sequence[str]) -> str | None:
    value = _text(name).lower()
    if value and value not in choices:
        raise InvalidInputError(f"{PREFIX}{name} is {value!r}; use one of {', '.join(choices)}")
    return value or None


def _flag(name: str, default: bool = False) -> bool:
    value = _choice(name, _YES + _NO)
    return default if value is None else value in _YES


def cache_dir() -> Path:
    return _path("CACHE_DIR") or platformdirs.user_cache_path("cutlass-templates")


def cache_dirs() -> list[Path]:
    """The writable cache, then the read-only ones beneath it."""
    bases = filter(None, _text("BASE_CACHE_DIRS").split(os.pathsep))
    paths = (expanded(each, f"{PREFIX}BASE_CACHE_DIRS") for each in bases)
    return list(dict.fromkeys([cache_dir(), *paths]))


def record() -> Path | None:
    return _path("RECORD")


def nvcc() -> str | None:
    return os.path.expanduser(_text("NVCC")) or None


def cutlass_dir() -> Path | None:
    return _path("CUTLASS_DIR")


def log_level() -> str | None:
    if _text("LOG") == "1":
        return "info"
    return None if _text("LOG") == "0" else _choice("LOG", _LOG_LEVELS)


def effort() -> str:
    return _choice("EFFORT", EFFORTS) or _usual_effort.get()


@contextlib.contextmanager
def usual_effort(value: str) -> Iterator[None]:
    """This thread's effort, unless the user has set one."""
    token = _usual_effort.set(value)
    try:
        yield
    finally:
        _usual_effort.reset(token)


def families() -> tuple[str, ...]:
    """The only families that may be used. Empty when any may. The registry checks the names."""
    return tuple(_text("FAMILY").lower().replace(",", " ").split())


def force() -> bool:
    return _flag("FORCE")


def frozen() -> bool:
    return _flag("FROZEN")


def strict() -> bool:
    return _flag("STRICT")


def code_cache() -> bool:
    return _flag("CODE_CACHE", default=True)


def jobs() -> int | None:
    text = _text("JOBS")
    if text and not (text.isdecimal() and len(text) < _MAX_DIGITS and int(text) > 0):
        raise InvalidInputError(f"{PREFIX}JOBS is {text!r}; use a positive whole number")
    return int(text) if text else None


def trial_seconds() -> float:
    text = _text("TRIAL_SECONDS") or "10"
    if not text.replace(".", "", 1).isdecimal() or float(text) > _MAX_TRIAL_SECONDS:
        raise InvalidInputError(
            f"{PREFIX}TRIAL_SECONDS is {text!r}; use a number from 0 to {_MAX_TRIAL_SECONDS}"
        )
    return float(text)


def check() -> None:
    """Raises InvalidInputError for the first bad value."""
    paths = (cache_dirs, record, cutlass_dir)
    flags = (force, frozen, strict, code_cache)
    for read in (*paths, *flags, log_level, effort, jobs, trial_seconds):
        read()


def cuda_home() -> Path | None:
    text = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return Path(text) if text else None


def environment() -> dict[str, str]:
    """A copy to start a process with. Inheriting fails if another thread sets a variable."""
    values = {name: os.environ.get(name) for name in os.environ}
    return {name: value for name, value in values.items() if value is not None}


def nvcc_environment() -> tuple[tuple[str, str], ...]:
    """The variables through which nvcc takes options that are not on its command line."""
    names = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")
    return tuple((name, os.environ[name]) for name in names if os.environ.get(name))
