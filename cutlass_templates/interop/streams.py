"""torch's streams as the driver's, which is how a DSL kernel takes them."""

from typing import Any

import torch
from cuda.bindings import driver as cu

from cutlass_templates.runtime import driver


def default_stream() -> Any:
    """torch's default stream, as a `CUstream`."""
    return cu.CUstream(torch.cuda.default_stream(driver.current_index()).cuda_stream)


def current_stream() -> Any:
    """torch's current stream, as a `CUstream`."""
    return cu.CUstream(torch.cuda.current_stream(driver.current_index()).cuda_stream)
