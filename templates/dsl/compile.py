"""Compiles the `main` of kernel.py, in the current folder, to kernel.cubin.

It runs in a process of its own, since the DSL's compiler is not thread-safe.
Its arguments are the architecture, then the `sys.path` on which to find the DSL.
"""

import importlib
import os
import sys
from pathlib import Path


def main(arch: str, *path: str) -> None:
    # What is hashed is what is built, so the user's options for their own kernels do not apply.
    for name in list(os.environ):
        if name.startswith("CUTE_DSL_") and name != "CUTE_DSL_LIBS":
            del os.environ[name]
    os.environ.update(CUDA_VISIBLE_DEVICES="", CUTE_DSL_ARCH=arch, CUTE_DSL_NO_CACHE="1")
    sys.path[:] = [os.getcwd(), *path]
    cute, kernel = map(importlib.import_module, ("cutlass.cute", "kernel"))
    compiled = cute.compile(kernel.main, 1, options=f"--gpu-arch {arch} --keep-cubin --keep-ptx")
    Path("kernel.cubin").write_bytes(compiled.__cubin__)


if __name__ == "__main__":
    main(*sys.argv[1:])
