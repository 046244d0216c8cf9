"""Keeps Inductor from building each of Triton's candidates twice."""

import sys

from cutlass_templates import compat


def share_with_workers() -> None:
    """Gives this process the ptxas that Inductor's workers use, unless the user has named one.

    In torch 2.11 only the workers set TRITON_PTXAS_PATH to torch's own. Their binaries then miss
    Triton's cache here, and are built again, one at a time. Where the two agree, it does nothing.
    """
    if choose := compat.set_triton_ptxas_path:
        choose()
    # An earlier compilation has left the other one's version there, and it is in the cache's key.
    compiler = sys.modules.get("triton.backends.nvidia.compiler")
    if forget := getattr(getattr(compiler, "get_ptxas_version", None), "cache_clear", None):
        forget()
