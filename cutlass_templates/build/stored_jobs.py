"""Jobs whose binary is in the cache but cannot be built again, as their headers have changed."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from cutlass_templates import settings
from cutlass_templates.build import files
from cutlass_templates.build.binaries import SOURCE_FILES, find_binary
from cutlass_templates.build.library import LibraryJob
from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.build.toolchain import Compiler
from cutlass_templates.errors import BuildError


@dataclass(frozen=True, kw_only=True)
class StoredJob(CompileJob):
    """It has no compiler, so the store gives it the binary of any toolchain."""

    stored_key: str

    @cached_property
    def key(self) -> str:
        return self.stored_key

    def find_compiler(self) -> Compiler:
        raise BuildError(f"{self.name} has left the cache, and this release cannot build it")


@dataclass(frozen=True, kw_only=True)
class StoredLibraryJob(StoredJob, LibraryJob):
    pass


def stored_job(name: str, key: str, arch: str, is_library: bool) -> CompileJob | None:
    """None unless the cache has the whole binary."""
    kind = StoredLibraryJob if is_library else StoredJob
    binary = find_binary(kind(name, "", (), arch, stored_key=key))
    if binary is None or binary.path is None:
        return None
    paths = filter(Path.is_file, map(binary.path.with_name, SOURCE_FILES))
    source = "".join(path.read_text("utf-8", "replace") for path in paths)
    return kind(name, source, (), arch, stored_key=key)


@lru_cache(maxsize=16)
def _keys_by_name(folder: Path, _keys: frozenset[Path]) -> dict[str, str]:
    entries = ((x, files.read_record(x)) for x in folder.glob("[0-9a-f]*/[0-9a-f]*/entry.json"))
    return {record["name"]: path.parent.parent.name for path, record in entries if record}


def key_of(name: str) -> str | None:
    """The key of the binary that has this kernel name, in any cache."""
    folders = (root / "binaries" for root in settings.cache_dirs())
    found = (_keys_by_name(each, frozenset(each.glob("*"))).get(name) for each in folders)
    return next(filter(None, found), None)
