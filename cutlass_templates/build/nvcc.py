"""One run of nvcc: from a self-contained job to its binary."""

import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from cutlass_templates import log, settings
from cutlass_templates.build.files import digest
from cutlass_templates.build.toolchain import Compiler, Toolchain, find_toolchain
from cutlass_templates.errors import BuildError

FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-Xptxas=-v")
TIMEOUT_S = 900
_ERROR_LINES = 20


class InterruptedBuildError(BuildError):
    """The build failed through no fault of its source, and may pass next time."""


@dataclass(frozen=True)
class CompileJob:
    """All that nvcc reads to build a cubin, apart from the toolchain's own headers.

    A subclass is another kind of job, with its own files, compiler or command.
    """

    source_file: ClassVar[str] = "kernel.cu"
    binary_file: ClassVar[str] = "kernel.cubin"

    name: str
    source: str
    #: (include path, text) pairs. They travel with the job, so what is hashed is what is built.
    headers: tuple[tuple[str, str], ...]
    arch: str
    flags: tuple[str, ...] = FLAGS

    @cached_property
    def key(self) -> str:
        return digest(self.source, self.headers, self.arch, self.flags)

    def find_compiler(self) -> Compiler:
        return find_toolchain()

    def build(self, compiler: Any) -> tuple[bytes, str]:
        """The binary and the compiler's report on it. `compiler` is from `find_compiler`."""
        return compile_cubin(self, compiler)


def run_compiler(
    tool: str, job: CompileJob, command: Sequence[str | Path], files: Mapping[str, str]
) -> tuple[bytes | None, subprocess.CompletedProcess[str]]:
    """Runs it in a private folder that holds `files`. There is no binary if it reports an error."""
    log.counters["compiled"] += 1
    try:
        with tempfile.TemporaryDirectory(prefix="cutlass-templates-") as name:
            folder = Path(name)
            for path, text in files.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_text(text, encoding="utf-8")
            result = subprocess.run(
                command,
                cwd=folder,
                env=settings.environment(),
                capture_output=True,
                errors="replace",
                timeout=TIMEOUT_S,
            )
            if result.returncode == 0:
                return (folder / job.binary_file).read_bytes(), result
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InterruptedBuildError(f"{tool} could not build {job.name}: {error}") from error
    if result.returncode < 0:
        raise InterruptedBuildError(
            f"{tool} was killed by signal {-result.returncode} while it built {job.name}. "
            "If memory ran out, lower CUTLASS_TEMPLATES_JOBS."
        )
    return None, result


def compile_cubin(job: CompileJob, toolchain: Toolchain) -> tuple[bytes, str]:
    """The cubin, and ptxas's report on it."""
    return run_nvcc(job, toolchain, "-cubin")


def run_nvcc(job: CompileJob, toolchain: Toolchain, *options: str) -> tuple[bytes, str]:
    command = [
        str(toolchain.nvcc),
        *job.flags,
        f"-gencode=arch={job.arch.replace('sm', 'compute')},code={job.arch}",
        "-Iinclude",
        f"-I{toolchain.cutlass_include}",
        *(*options, job.source_file, "-o", job.binary_file),
    ]
    files = {job.source_file: job.source} | {f"include/{path}": text for path, text in job.headers}
    binary, result = run_compiler("nvcc", job, command, files)
    if binary is not None:
        return binary, result.stderr
    lines = (result.stderr + result.stdout).strip().splitlines()
    first = next((i for i, line in enumerate(lines) if re.search(r"error|fatal", line)), 0)
    raise BuildError(
        f"nvcc failed on {job.name}: " + "\n".join(lines[first : first + _ERROR_LINES])
    )
