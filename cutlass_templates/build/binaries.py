"""The store of binaries: `binaries/<job key>/<toolchain fingerprint>/`.

The first level covers the source, our headers, the flags and the architecture. A machine with no
compiler can work that much out, and takes the binary of any toolchain.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from cutlass_templates import settings
from cutlass_templates.build import files, records
from cutlass_templates.build.nvcc import CompileJob
from cutlass_templates.build.toolchain import Compiler
from cutlass_templates.errors import BuildError, FrozenMissError

#: What the kinds of job may call their files.
BINARY_FILES = ("kernel.cubin", "kernel.so", "kernel.o")
SOURCE_FILES = ("kernel.cu", "kernel.py")


@dataclass(frozen=True)
class Binary:
    #: The contents of the file, which for some kinds of job is not a cubin.
    cubin: bytes
    #: None when the cache could not be written.
    path: Path | None
    #: What ptxas said of registers and spills.
    report: str
    #: Whether the call that gave it had to run the compiler.
    is_new: bool = field(default=False, compare=False)


#: Binaries that the disk would not take, by the folder that they belong in.
_unsaved: dict[Path, Binary] = {}


Builder = Callable[[CompileJob], tuple[bytes, str]]


def _own_toolchain(job: CompileJob) -> Compiler:
    if settings.frozen():
        raise FrozenMissError(
            f"{job.name} is not in the cache at {settings.cache_dir()}, "
            f"and {settings.PREFIX}FROZEN forbids building it"
        )
    return job.find_compiler()


def find_binary(job: CompileJob, toolchain: Compiler | None = None) -> Binary | None:
    """That of the given toolchain or our own. Where we cannot build, that of any."""
    homes = [root / "binaries" / job.key for root in settings.cache_dirs()]
    try:
        name = (toolchain or _own_toolchain(job)).fingerprint
        folders = [home / name for home in homes]
    except BuildError:
        folders = [folder for home in homes for folder in sorted(home.glob("[0-9a-f]*"))]
    return next(filter(None, (_load(job, folder) for folder in folders)), None)


def get_binary(
    job: CompileJob, toolchain: Compiler | None = None, builder: Builder | None = None
) -> Binary:
    """Loads the job's binary, and builds it first if no process has."""
    if binary := find_binary(job, toolchain):
        return binary
    toolchain = toolchain or _own_toolchain(job)
    with files.locked(job.key):
        if binary := _load(job, _folder(job, toolchain)):
            return binary
        return save_binary(job, toolchain, *(builder(job) if builder else job.build(toolchain)))


def _folder(job: CompileJob, toolchain: Compiler) -> Path:
    return settings.cache_dir() / "binaries" / job.key / toolchain.fingerprint


def _load(job: CompileJob, folder: Path) -> Binary | None:
    if folder in _unsaved:
        return _unsaved[folder]
    if (record := files.read_record(folder / "entry.json")) is None:
        return None
    path = folder / job.binary_file
    try:
        cubin = path.read_bytes()
    except OSError:
        cubin = b""
    # A library has no symbol of its kernel's name, so another's would load, and run.
    if (record["name"], record["sha256"]) != (job.name, hashlib.sha256(cubin).hexdigest()):
        if folder.exists():  # or else it has just been pruned
            files.warn_damaged(folder)
        return None
    files.mark_used(folder / "entry.json")
    return Binary(cubin, path, str(record.get("report", "")))


def save_binary(job: CompileJob, toolchain: Compiler, cubin: bytes, report: str) -> Binary:
    """The caller holds the lock of the job's key."""
    folder = _folder(job, toolchain)
    record = {
        "name": job.name,
        "arch": job.arch,
        "nvcc": ".".join(map(str, toolchain.version)),
        "sha256": hashlib.sha256(cubin).hexdigest(),
        "report": report,
    }
    contents = {
        job.binary_file: cubin,
        job.source_file: job.source.encode(),
        "entry.json": records.to_bytes(record),
    }
    try:
        if not files.is_newer(folder / "entry.json"):
            files.write_folder(folder, contents)
            return Binary(cubin, folder / job.binary_file, report, is_new=True)
    except OSError as error:
        files.warn_unwritable(error)
    return replace(_unsaved.setdefault(folder, Binary(cubin, None, report)), is_new=True)
