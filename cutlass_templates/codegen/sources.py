"""The Jinja files and headers that templates are made of."""

import fnmatch
import posixpath
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import jinja2
import jinja2.meta

from cutlass_templates.build.package import TEMPLATES
from cutlass_templates.errors import InvalidInputError

_HEADER_SUFFIXES = (".h", ".hpp", ".cuh", ".inl")
#: The group is empty where a macro gives the file's name.
_INCLUDE = re.compile(r"""(?:\#\s*include(?:_next)?\b|__has_include\s*\()\s*(?:["<]([^">\n]*))?""")
#: A user's header in one of these folders replaces CUTLASS's own, which CUTLASS may include.
_CUTLASS_FOLDERS = ("cutlass/*", "cute/*")

Files = tuple[tuple[str, str], ...]


def read_headers(folders: Sequence[Path]) -> Files:
    """(include path, text) for every header below the folders. The first folder wins a name."""
    found: dict[str, str] = {}
    for folder in folders:
        if not folder.is_dir():
            raise InvalidInputError(f"the include folder {folder} does not exist")
        for path in sorted(folder.rglob("*")):
            if path.suffix in _HEADER_SUFFIXES:
                found.setdefault(path.relative_to(folder).as_posix(), path.read_text("utf-8"))
    return tuple(found.items())


@lru_cache(maxsize=1024)
def _dependencies(path: str, text: str) -> frozenset[str]:
    """Patterns for each file that the text may read. `#if` is ignored, so there may be too many."""
    names = {re.sub(r"\{\{.*\}\}|\[", "*", name) or "*" for name in _INCLUDE.findall(text)}
    # The source is compiled beside the folder `include`, which holds the headers.
    beside = posixpath.dirname(path)
    paths = (posixpath.normpath(posixpath.join(x, y)) for x in ("include", beside) for y in names)
    return frozenset(each.removeprefix("include/") for each in paths)


def included(source: str, headers: Files) -> Files:
    """The headers that a C++ source includes, directly or through another header."""
    texts, found = dict(headers), set[str]()
    waiting = [*_dependencies("", source), *_CUTLASS_FOLDERS]
    while waiting:
        pattern = waiting.pop()
        for name in fnmatch.filter(texts, pattern) if "*" in pattern else [pattern]:
            if name in texts and name not in found:
                found.add(name)
                waiting += _dependencies(f"include/{name}", texts[name])
    return tuple((name, texts[name]) for name in sorted(found))


@lru_cache(maxsize=256)
def _references(text: str) -> tuple[str | None, ...]:
    return tuple(jinja2.meta.find_referenced_templates(jinja2.Environment().parse(text)))


def read_template(path: Path) -> Files:
    """A Jinja file, then all that it includes: from its own folder, or else from ours."""
    found: dict[str, str] = {}

    def read(name: str) -> None:
        choices = (folder / name for folder in (path.parent, TEMPLATES))
        if (source := next(filter(Path.is_file, choices), None)) is None:
            raise InvalidInputError(f"the template file {path.parent / name} does not exist")
        found[name] = source.read_text("utf-8")
        try:
            references = _references(found[name])
        except jinja2.TemplateSyntaxError as error:
            raise InvalidInputError(f"{source}, line {error.lineno}: {error.message}") from error
        for reference in references:
            if reference is None:
                raise InvalidInputError(f"{source} must name what it includes with a constant")
            if reference not in found:
                read(reference)

    read(path.name)
    return tuple(found.items())


@lru_cache(maxsize=64)
def compile_template(files: Files) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.DictLoader(dict(files)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(files[0][0])
