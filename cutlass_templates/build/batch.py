"""Builds several kernels from one parse of their headers, which is most of nvcc's time for each.

nvcc turns all the sources into one PTX file, each in a namespace of its own. ptxas then makes a
cubin for each job, from that job's kernels alone.
"""

import contextlib
import re
from collections.abc import Hashable, Iterator, Sequence

from cutlass_templates import log, settings
from cutlass_templates.build import files
from cutlass_templates.build.binaries import Binary, find_binary, save_binary
from cutlass_templates.build.nvcc import CompileJob, InterruptedBuildError, run_nvcc
from cutlass_templates.build.toolchain import Toolchain, find_toolchain
from cutlass_templates.errors import BuildError

#: More would save little, and keep the first kernel waiting.
MAX_JOBS = 4
_INCLUDE = re.compile(r"^#include .*$", re.MULTILINE)
_GLOBAL_SCOPE = re.compile(r"(?<== )::")


def kind(job: CompileJob) -> Hashable:
    """Jobs of one kind can be built together."""
    if not job.is_batchable:
        return job.key
    return job.headers, job.arch, job.flags, *_INCLUDE.findall(job.source)


def _in_namespace(job: CompileJob) -> str:
    name = f"in_{job.name}"
    body = _GLOBAL_SCOPE.sub(f"{name}::", _INCLUDE.sub("", job.source))
    return f"namespace {name} {{{body}\n}}"


class _PtxJob(CompileJob):
    binary_file = "kernel.ptx"


class _CubinJob(CompileJob):
    source_file = "kernel.ptx"


def _ptx(jobs: Sequence[CompileJob], toolchain: Toolchain) -> str:
    first = jobs[0]
    source = "\n".join([*_INCLUDE.findall(first.source), *map(_in_namespace, jobs)])
    joined = _PtxJob(first.name, source, first.headers, first.arch, first.flags)
    return run_nvcc(joined, toolchain, "-ptx")[0].decode()


def _cubin(job: CompileJob, ptx: str, toolchain: Toolchain) -> tuple[bytes, str]:
    entries = [f"-Xptxas=--entry={x}" for x in re.findall(rf"\.entry ({job.name}\w*)", ptx)]
    own = _CubinJob(job.name, ptx, (), job.arch, job.flags)
    return run_nvcc(own, toolchain, "-cubin", *entries)


def build(jobs: Sequence[CompileJob]) -> Iterator[tuple[CompileJob, Binary]]:
    """Stores the binaries that the cache lacks, for jobs of one kind, and gives each as it is made.

    It stops if a source does not compile. Built alone, that one gets an error of its own.
    """
    missing = [job for job in jobs if not find_binary(job)]
    if len(missing) < 2 or settings.frozen():
        return
    with contextlib.ExitStack() as stack:
        for key in sorted(job.key for job in missing):  # in one order, or two processes deadlock
            stack.enter_context(files.locked(key))
        missing = [job for job in missing if not find_binary(job)]
        try:
            toolchain = find_toolchain()
            ptx = _ptx(missing, toolchain) if missing else ""
            for job in missing:
                yield job, save_binary(job, toolchain, *_cubin(job, ptx, toolchain))
        except InterruptedBuildError:
            raise
        except BuildError as error:
            log.logger().debug("building %d kernels one by one: %s", len(missing), error)
