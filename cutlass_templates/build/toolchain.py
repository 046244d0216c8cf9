"""Finds nvcc and CUTLASS's headers, and fingerprints them."""

import hashlib
import importlib.util
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

from cutlass_templates import settings
from cutlass_templates.build.files import digest
from cutlass_templates.errors import BuildError

MIN_NVCC = (12, 4)
_NVCC_CURE = (
    'Install it with `pip install torch "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]"`, '
    f"or set {settings.PREFIX}NVCC to its path."
)


class Compiler(Protocol):
    """What the store of binaries needs to know of any compiler."""

    @property
    def version(self) -> tuple[int, ...]: ...

    @property
    def fingerprint(self) -> str:
        """A sha256 of everything but the source that can change a binary."""


@dataclass(frozen=True)
class Toolchain:
    nvcc: Path
    version: tuple[int, ...]
    cutlass_include: Path
    #: Covers everything but the source that can change a binary, and no path.
    fingerprint: str

    def __str__(self) -> str:
        return f"nvcc {'.'.join(map(str, self.version))} [{self.fingerprint[:8]}]"


def find_toolchain() -> Toolchain:
    return _find(
        settings.nvcc(), settings.cuda_home(), settings.cutlass_dir(), settings.nvcc_environment()
    )


@cache
def _find(
    named: str | None,
    cuda_home: Path | None,
    cutlass_dir: Path | None,
    environment: tuple[tuple[str, str], ...],
) -> Toolchain:
    nvcc, version = _find_nvcc(named, cuda_home)
    if "NVCC_CCBIN" not in dict(environment) and not (shutil.which("gcc") and shutil.which("g++")):
        raise BuildError("nvcc needs a host compiler, and g++ is not on the PATH. Install g++.")
    include = _find_cutlass(cutlass_dir)
    return Toolchain(nvcc, version, include, digest(version, environment, _hash_tree(include)))


def _package_folders(name: str) -> list[Path]:
    """Where a package lives, found without importing it."""
    spec = importlib.util.find_spec(name)
    return [Path(each) for each in (spec and spec.submodule_search_locations) or ()]


def _nvcc_candidates(cuda_home: Path | None) -> Iterator[Path]:
    if cuda_home:
        yield cuda_home / "bin" / "nvcc"
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    for folder in _package_folders("nvidia"):
        yield from sorted(folder.glob("cu*/bin/nvcc"), reverse=True)
    yield Path("/usr/local/cuda/bin/nvcc")


def _find_nvcc(named: str | None, cuda_home: Path | None) -> tuple[Path, tuple[int, ...]]:
    if named and not shutil.which(named):
        raise BuildError(
            f"nvcc was not found: {settings.PREFIX}NVCC is {named!r}, which is not a program. "
            + _NVCC_CURE
        )
    candidates = [Path(shutil.which(named) or named)] if named else _nvcc_candidates(cuda_home)
    refusals = ""
    for path in filter(Path.is_file, candidates):
        version = _version(path)
        if version and version >= MIN_NVCC:
            return path.absolute(), version
        found = f"is version {'.'.join(map(str, version))}" if version else "did not run as nvcc"
        refusals += f"{path} {found}. "
    oldest = ".".join(map(str, MIN_NVCC))
    raise BuildError(f"nvcc {oldest} or newer was not found. {refusals}{_NVCC_CURE}")


def _version(nvcc: Path) -> tuple[int, ...] | None:
    try:
        result = subprocess.run(
            [nvcc, "--version"],
            env=settings.environment(),
            capture_output=True,
            errors="replace",
            timeout=60,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.search(r"\bV(\d+)\.(\d+)\.(\d+)", result.stdout)
    return tuple(map(int, match.groups())) if match else None


def _find_cutlass(checkout: Path | None) -> Path:
    roots = [checkout] if checkout else [x / "source" for x in _package_folders("cutlass_library")]
    for root in roots:
        if (root / "include" / "cute" / "config.hpp").is_file():
            return root / "include"
    if checkout:
        raise BuildError(f"{settings.PREFIX}CUTLASS_DIR is {checkout}, which has no include/cute")
    raise BuildError("CUTLASS's headers were not found. Run `pip install nvidia-cutlass`.")


def _hash_tree(root: Path) -> str:
    hasher = hashlib.sha256()
    for path in sorted(filter(Path.is_file, root.rglob("*"))):
        hasher.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return hasher.hexdigest()
