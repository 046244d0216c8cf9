"""The Hopper GEMM in the CuTe DSL. These files travel with each job, as headers do for nvcc."""
