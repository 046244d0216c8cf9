"""`LibraryJob`: a source that nvcc builds into a shared library, host code and all."""

import platform
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from cutlass_templates.build.files import digest
from cutlass_templates.build.nvcc import BYTES_PER_BUILD, FLAGS, CompileJob, run_nvcc
from cutlass_templates.build.toolchain import Toolchain

#: Each library holds its own CUDA runtime. They would share statics if symbols were not hidden.
_LIBRARY_FLAGS = (
    "-shared",
    "-cudart=static",
    "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-gnu-unique",
    "-Xlinker=--exclude-libs=ALL,--strip-all",
    "-Wno-deprecated-declarations",
)


@dataclass(frozen=True)
class LibraryJob(CompileJob):
    binary_file: ClassVar[str] = "kernel.so"

    flags: tuple[str, ...] = (*FLAGS, *_LIBRARY_FLAGS)

    @cached_property
    def key(self) -> str:
        return digest(self.source, self.headers, self.arch, self.flags, platform.machine())

    @property
    def memory_bytes(self) -> int:
        """nvcc peaks at 2.9 GiB with CUTLASS's builders, and at 0.5 GiB without."""
        return BYTES_PER_BUILD * (3 if "collective/builder.cuh" in self.source else 1)

    def build(self, compiler: Toolchain) -> tuple[bytes, str]:
        # NVIDIA's wheels keep the runtime in lib, and their nvcc looks for it in lib64.
        return run_nvcc(self, compiler, f"-L{compiler.nvcc.parent.parent / 'lib'}")
