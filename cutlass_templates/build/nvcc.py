"""One run of nvcc: from a self-contained job to its binary."""

import re
import signal
import struct
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from cutlass_templates import log, settings
from cutlass_templates.build.files import digest
from cutlass_templates.build.toolchain import Compiler, Toolchain, find_toolchain
from cutlass_templates.errors import BuildError

FLAGS = ("-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", "-Xptxas=-v")
TIMEOUT_S = 900
BYTES_PER_BUILD = 2**30
_ERROR_LINES = 20
#: How nvcc, g++ and Python say that a step of theirs was killed or had no memory, or no disk.
_NO_MEMORY = re.compile(
    r"Killed|due to signal 9|out of memory|memory exhausted|Cannot allocate memory|MemoryError"
    r"|bad_alloc|Memory allocation failure"
)
_NO_DISK = re.compile(r"No space left on device|Disk quota exceeded")
_MEMORY_CURE = f"If memory ran out, lower {settings.PREFIX}JOBS."
_DISK_CURE = "Free some space, or set TMPDIR to another folder."
#: nvcc runs its steps through a shell, and passes on the status that a shell gives for a signal.
_STOPPED = {128 + each: each for each in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)}
#: What that shell misreads in nvcc's own path, which is only put in double quotes.
_EXPANDED = re.compile(r'[$`"]')
#: What that shell would run as a command, or fail to parse, in the path of the source.
_EXECUTED = re.compile(r"`|\$[({]")
_ELF_MAGIC = b"\x7fELF"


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
    #: Whether its source means the same inside a namespace, and so can be built in a batch.
    is_batchable: bool = field(default=False, compare=False, repr=False)

    @cached_property
    def key(self) -> str:
        return digest(self.source, self.headers, self.arch, self.flags)

    @property
    def memory_bytes(self) -> int:
        """What to set aside for its compiler."""
        return BYTES_PER_BUILD

    def find_compiler(self) -> Compiler:
        return find_toolchain()

    def build(self, compiler: Any) -> tuple[bytes, str]:
        """The binary and the compiler's report on it. `compiler` is from `find_compiler`."""
        return compile_cubin(self, compiler)


def run_compiler(
    tool: str,
    job: CompileJob,
    command: Sequence[str | Path],
    files: Mapping[str, str],
    **variables: str,
) -> tuple[bytes | None, subprocess.CompletedProcess[str]]:
    """Runs it in a private folder that holds `files`. There is no binary if it reports an error."""
    log.counters["compiled"] += not job.binary_file.endswith(".ptx")
    try:
        with tempfile.TemporaryDirectory(prefix="cutlass-templates-") as name:
            folder = Path(name)
            for path, text in files.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_text(text, encoding="utf-8")
            result = subprocess.run(
                command,
                cwd=folder,
                env=settings.environment() | variables,
                capture_output=True,
                errors="replace",
                timeout=TIMEOUT_S,
            )
            binary = None if result.returncode else (folder / job.binary_file).read_bytes()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InterruptedBuildError(f"{tool} could not build {job.name}: {error}") from error
    if mishap := _mishap(job, binary, result):
        raise InterruptedBuildError(f"{tool} {mishap}")
    return binary, result


def _mishap(
    job: CompileJob, binary: bytes | None, result: subprocess.CompletedProcess[str]
) -> str | None:
    """What the machine, and not the source, did to a build."""
    status, said = result.returncode, result.stderr + result.stdout
    no_disk = f"ran out of space in {tempfile.gettempdir()} while it built {job.name}. {_DISK_CURE}"
    if binary is not None:
        return no_disk if _is_cut_short(binary) else None
    if number := -status if status < 0 else _STOPPED.get(status):
        return f"was killed by signal {number:d} while it built {job.name}. {_MEMORY_CURE}"
    if found := _NO_MEMORY.search(said):
        return f"stopped with `{found[0]}` while it built {job.name}. {_MEMORY_CURE}"
    return no_disk if _NO_DISK.search(said) else None


def _is_cut_short(binary: bytes) -> bool:
    """ptxas reports success even if it could not write. An ELF file ends with its two tables."""
    if not _ELF_MAGIC.startswith(binary[:4]):
        return False
    if len(binary) < 64:
        return True
    segments, sections, *sizes = struct.unpack_from("<QQ6x4H", binary, 32)
    return bool(len(binary) < max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]))


def compile_cubin(job: CompileJob, toolchain: Toolchain) -> tuple[bytes, str]:
    """The cubin, and ptxas's report on it."""
    return run_nvcc(job, toolchain, "-cubin")


def run_nvcc(job: CompileJob, toolchain: Toolchain, *options: str) -> tuple[bytes, str]:
    if found := _EXECUTED.search(folder := str(Path(tempfile.gettempdir()).resolve())):
        raise InterruptedBuildError(
            f"nvcc cannot work in {folder}, as its path holds {found[0]}. "
            "Set TMPDIR to another folder."
        )
    include = str(toolchain.cutlass_include)
    command = [
        str(toolchain.nvcc),
        *job.flags,
        f"-gencode=arch={job.arch.replace('sm', 'compute')},code={job.arch}",
        "-Iinclude",
        f'-I"{include}"' if "," in include else f"-I{include}",  # or nvcc takes it for a list
        *(*options, job.source_file, "-o", job.binary_file),
    ]
    files = {job.source_file: job.source} | {f"include/{path}": text for path, text in job.headers}
    # Its intermediate files go to the private folder, by a path that no shell can misread.
    binary, result = run_compiler("nvcc", job, command, files, TMPDIR=".")
    if binary is not None:
        return binary, result.stderr
    if found := _EXPANDED.search(str(toolchain.nvcc.resolve())):
        raise BuildError(
            f"nvcc cannot run from {toolchain.nvcc.resolve().parent}, as its path holds "
            f"{found[0]}. Install it elsewhere, or set {settings.PREFIX}NVCC to another."
        )
    if "Unsupported gpu architecture" in result.stderr:
        raise BuildError(
            f"{toolchain} cannot build for {job.arch}. Set {settings.PREFIX}NVCC to another: "
            "Blackwell needs 12.8 or newer."
        )
    lines = (result.stderr + result.stdout).strip().splitlines()
    first = next((i for i, line in enumerate(lines) if re.search(r"error|fatal", line)), 0)
    raise BuildError(
        f"nvcc failed on {job.name}: " + "\n".join(lines[first : first + _ERROR_LINES])
    )
