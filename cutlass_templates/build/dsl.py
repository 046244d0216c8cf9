"""The CuTe DSL as a compiler: found without importing it, and run in a process of its own."""

import importlib.metadata
import importlib.util
import re
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from cutlass_templates.build.files import digest
from cutlass_templates.build.nvcc import CompileJob, run_compiler
from cutlass_templates.errors import BuildError

DISTRIBUTION = "nvidia-cutlass-dsl"
MIN_DSL = (4, 7, 1)
#: Among a job's headers: the script that compiles it.
SCRIPT = "compile.py"
_CURE = f'Run `pip install "{DISTRIBUTION}>={".".join(map(str, MIN_DSL))}"`.'
_ERROR_LINES = 20


@dataclass(frozen=True)
class DSL:
    version: tuple[int, ...]
    #: Covers the releases of the DSL and of its compilers, which ship as packages of their own.
    fingerprint: str

    def __str__(self) -> str:
        return f"CuTe DSL {'.'.join(map(str, self.version))} [{self.fingerprint[:8]}]"


def _release(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def find_dsl() -> DSL:
    """A release that can build the DSL family."""
    if (dsl := find_any_dsl()).version < MIN_DSL:
        release = ".".join(map(str, dsl.version))
        raise BuildError(f"the CuTe DSL is version {release}, which is too old. {_CURE}")
    return dsl


def find_any_dsl() -> DSL:
    """Whichever release is installed, since users' own kernels may need an older one."""
    return _find(tuple(sys.path))


@cache
def _find(_path: tuple[str, ...]) -> DSL:
    spec, release = importlib.util.find_spec("cutlass"), _release(DISTRIBUTION)
    if spec is None or release is None:
        raise BuildError(f"the CuTe DSL is not installed. {_CURE}")
    if not any(Path(x, "cute").is_dir() for x in spec.submodule_search_locations or ()):
        raise BuildError(
            f"`import cutlass` finds {spec.origin}, which hides the CuTe DSL. Rename or uninstall "
            "it: the package named `cutlass` on PyPI is unrelated."
        )
    version = tuple(map(int, re.findall(r"\d+", release)[:3]))
    compilers = [_release(f"{DISTRIBUTION}-libs-{each}") for each in ("base", "cu12", "cu13")]
    return DSL(version, digest(DISTRIBUTION, release, compilers))


@dataclass(frozen=True)
class DSLJob(CompileJob):
    """Its source is a Python module, and its headers are the modules that it imports."""

    source_file: ClassVar[str] = "kernel.py"

    flags: tuple[str, ...] = ()

    def find_compiler(self) -> DSL:
        return find_dsl()

    def build(self, compiler: Any) -> tuple[bytes, str]:
        path = [str(Path(each).absolute()) for each in sys.path]
        command = [sys.executable, str(SCRIPT), self.arch, *path]
        files = dict(self.headers) | {self.source_file: self.source}
        binary, result = run_compiler("the DSL", self, command, files)
        if binary is not None:
            return binary, result.stderr
        lines = without_colours(result.stderr).strip().splitlines()[-_ERROR_LINES:] or [""]
        cause = next((x for x in lines if re.match(r"error|[\w.]*Error\b", x)), lines[-1])
        raise BuildError("\n".join([f"the DSL failed on {self.name}: {cause}", *lines]))


def without_colours(text: str) -> str:
    """The DSL colours its errors, wherever they go."""
    return re.sub(r"\x1b\[[0-9;]*m", "", text)
