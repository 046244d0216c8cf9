"""`ct.gemm`: calling our kernels with no compiler in between."""
