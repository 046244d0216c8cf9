"""One run of nvcc: from a self-contained job to a cubin."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from cutlass_templates import log
from cutlass_templates.build.files import digest
from cutlass_templates.build.toolchain import Toolchain
from cutlass_templates.errors import BuildError

FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-Xptxas=-v")
TIMEOUT_S = 900
_ERROR_LINES = 20


class InterruptedBuildError(BuildError):
    """The build failed through no fault of its source, and may pass next time."""


@dataclass(frozen=True)
class CompileJob:
    """All that nvcc reads, apart from the toolchain's own headers."""

    name: str
    source: str
    #: (include path, text) pairs. They travel with the job, so what is hashed is what is built.
    headers: tuple[tuple[str, str], ...]
    arch: str
    flags: tuple[str, ...] = FLAGS

    @cached_property
    def key(self) -> str:
        return digest(self.source, self.headers, self.arch, self.flags)


def compile_cubin(job: CompileJob, toolchain: Toolchain) -> tuple[bytes, str]:
    """The cubin, and ptxas's report on it."""
    command = [
        str(toolchain.nvcc),
        *job.flags,
        f"-gencode=arch={job.arch.replace('sm', 'compute')},code={job.arch}",
        "-Iinclude",
        f"-I{toolchain.cutlass_include}",
        *("-cubin", "kernel.cu", "-o", "kernel.cubin"),
    ]
    log.counters["compiled"] += 1
    try:
        with tempfile.TemporaryDirectory(prefix="cutlass-templates-") as name:
            folder = Path(name)
            (folder / "kernel.cu").write_text(job.source, encoding="utf-8")
            for path, text in job.headers:
                (folder / "include" / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / "include" / path).write_text(text, encoding="utf-8")
            result = subprocess.run(
                command, cwd=folder, capture_output=True, errors="replace", timeout=TIMEOUT_S
            )
            if result.returncode == 0:
                return (folder / "kernel.cubin").read_bytes(), result.stderr
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InterruptedBuildError(f"nvcc could not build {job.name}: {error}") from error
    if result.returncode < 0:
        raise InterruptedBuildError(
            f"nvcc was killed by signal {-result.returncode} while it built {job.name}. "
            "If memory ran out, lower CUTLASS_TEMPLATES_JOBS."
        )
    lines = (result.stderr + result.stdout).strip().splitlines()
    first = next((i for i, line in enumerate(lines) if re.search(r"error|fatal", line)), 0)
    raise BuildError(
        f"nvcc failed on {job.name}: " + "\n".join(lines[first : first + _ERROR_LINES])
    )
