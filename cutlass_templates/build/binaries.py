"""The store of binaries: `binaries/<job key>/<toolchain fingerprint>/`.

The first level covers the source, our headers, the flags and the architecture. A machine with no
compiler can work that much out, and takes the binary of any toolchain.
"""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

from cutlass_templates import settings
from cutlass_templates.build import files
from cutlass_templates.build.nvcc import CompileJob, compile_cubin
from cutlass_templates.build.toolchain import Toolchain, find_toolchain
from cutlass_templates.errors import BuildError

FORMAT = 1


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    #: None when the cache could not be written.
    path: Path | None
    #: What ptxas said of registers and spills.
    report: str


#: Binaries that the disk would not take, by the folder that they belong in.
_unsaved: dict[Path, Binary] = {}


def get_binary(job: CompileJob) -> Binary:
    """Loads the job's binary, and builds it first if no process has."""
    home = settings.cache_dir() / "binaries" / job.key
    try:
        if settings.frozen():
            raise BuildError(
                f"{job.name} is not in the cache at {settings.cache_dir()}, "
                f"and {settings.PREFIX}FROZEN forbids building it"
            )
        toolchain = find_toolchain()
    except BuildError:
        for folder in sorted(home.glob("[0-9a-f]*")):
            if binary := _load(folder):
                return binary
        raise

    folder = home / toolchain.fingerprint
    if binary := _load(folder):
        return binary
    with files.locked(job.key):
        return _load(folder) or _build(job, toolchain, folder)


def _load(folder: Path) -> Binary | None:
    if folder in _unsaved:
        return _unsaved[folder]
    if (record := files.read_record(folder / "entry.json", FORMAT)) is None:
        return None
    path = folder / "kernel.cubin"
    try:
        cubin = path.read_bytes()
    except OSError:
        cubin = b""
    if hashlib.sha256(cubin).hexdigest() != record.get("sha256"):
        files.warn_damaged(folder)
        return None
    return Binary(cubin, path, str(record.get("report", "")))


def _build(job: CompileJob, toolchain: Toolchain, folder: Path) -> Binary:
    cubin, report = compile_cubin(job, toolchain)
    record = {
        "name": job.name,
        "arch": job.arch,
        "nvcc": ".".join(map(str, toolchain.version)),
        "sha256": hashlib.sha256(cubin).hexdigest(),
        "report": report,
    }
    # The key's lock is held, so a draft that is already here is that of a builder that died.
    draft = folder.with_name(".draft")
    try:
        if not files.is_newer(folder / "entry.json", FORMAT):
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            (draft / "kernel.cubin").write_bytes(cubin)
            (draft / "kernel.cu").write_text(job.source, encoding="utf-8")
            if files.write_record(draft / "entry.json", FORMAT, record):
                shutil.rmtree(folder, ignore_errors=True)
                draft.rename(folder)
                return Binary(cubin, folder / "kernel.cubin", report)
    except OSError as error:
        files.warn_unwritable(error)
    shutil.rmtree(draft, ignore_errors=True)
    return _unsaved.setdefault(folder, Binary(cubin, None, report))
