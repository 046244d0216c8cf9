"""Keeps Inductor from building each of Triton's candidates twice."""

import sys

from torch._inductor.runtime import compile_tasks


def share_with_workers() -> None:
    """Gives this process the ptxas that Inductor's workers use, unless the user has named one.

    In torch 2.11 only the workers set TRITON_PTXAS_PATH to torch's own. Their binaries then miss
    Triton's cache here, and are built again, one at a time. Where the two agree, it does nothing.
    """
    if choose := getattr(compile_tasks, "_set_triton_ptxas_path", None):
        choose()
    # An earlier compilation has left the other one's version there, and it is in the cache's key.
    compiler = sys.modules.get("triton.backends.nvidia.compiler")
    if forget := getattr(getattr(compiler, "get_ptxas_version", None), "cache_clear", None):
        forget()
