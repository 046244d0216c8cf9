"""Writes docs/api.md from the docstrings of the public names: `python docs/make_api.py`."""

import dataclasses
import enum
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cutlass_templates as ct

PAGE = Path(__file__).with_name("api.md")
_MODULES = {"ct": ct, "ct.testing": ct.testing, "ct.interop": ct.interop}
#: Of these classes, only these members are for users.
_SHOWN = {"CollectiveConfig": (), "GemmProblem": ("inputs", "outputs", "with_usual_types")}
_HEAD = """# API reference

`python docs/make_api.py` makes this page from the docstrings. Each name here keeps working in later
releases. `ct.__version__` is the installed release.

```python
import cutlass_templates as ct
```"""


def _signature(name: str, value: Any) -> str:
    """With no annotations, whose text differs between releases of Python."""
    own = inspect.signature(value).parameters.values()
    shown = [x.replace(annotation=x.empty) for x in own if not re.match("self$|_", x.name)]
    return f"{name}{inspect.Signature(shown)}"


def _prose(value: Any) -> str:
    """The docstring as Markdown. Each entry under `Args:` becomes an item of a list."""
    text = inspect.cleandoc(value.__doc__ or "")
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"(?m)^ {4}([\w*, ]+): ", r"- `\1`: ", text).replace("Args:\n", "")
    return re.sub(r"(Returns|Raises):\n *", r"\1: ", text)


def _members(cls: type) -> Iterator[str]:
    for name, member in vars(cls).items():
        function = getattr(member, "__func__", member)
        is_private = name.startswith("_") and name != "__call__"
        is_inherited = any(name in vars(base) for base in cls.__mro__[1:])
        if is_private or is_inherited or name not in _SHOWN.get(cls.__name__, [name]):
            continue
        if inspect.isfunction(function):
            shown = _signature(name, getattr(cls, name))
        elif hasattr(member, "fget") or hasattr(member, "attrname"):  # a property, cached or not
            shown = name
        else:
            continue
        summary = " ".join(_prose(function).partition("\n\n")[0].split()).replace("|", r"\|")
        yield f"| `{shown}` | {summary} |"


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    is_error = isinstance(value, type) and issubclass(value, Exception)
    if not is_error and not isinstance(value, enum.EnumMeta):
        yield f"```python\n{_signature(name, value)}\n```"
    is_generated = (
        dataclasses.is_dataclass(value) and f"{value.__name__}(" in (value.__doc__ or "")[:40]
    )
    if not value.__doc__ or is_generated:
        raise SystemExit(f"{name} has no docstring")
    yield _prose(value)
    if isinstance(value, type) and (members := list(_members(value))):
        yield "\n".join(["| member | |", "|---|---|", *members])


def render() -> str:
    parts = [_HEAD]
    for prefix, module in _MODULES.items():
        parts.append(f"## `{prefix}`")
        for name in sorted(module.__all__, key=str.lower):
            if callable(value := getattr(module, name)):
                parts += _entry(f"{prefix}.{name}", value)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
