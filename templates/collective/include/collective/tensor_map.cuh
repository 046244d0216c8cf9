// TMA's description of an fp64 operand, made on the host.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "collective/interface.cuh"

namespace ct {

// Rows must be contiguous. A box lands in shared memory as `box_rows` swizzled lines of 128 bytes.
inline const char* describe(CUtensorMap& map, const Tensor<const double>& tensor, int64_t batch,
                            int64_t rows, int64_t cols, uint32_t box_rows) {
  // The library is not linked against the driver, which a machine that only builds may lack.
  static const auto encode = [] {
    void* found = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault);
#endif
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(found);
  }();
  if (!encode) return "the driver cannot make tensor maps";
  const cuuint64_t sizes[] = {cuuint64_t(cols), cuuint64_t(rows), cuuint64_t(batch)};
  const cuuint64_t strides[] = {tensor.row_stride * sizeof(double), tensor.batch_stride * sizeof(double)};
  const cuuint32_t box[] = {128 / sizeof(double), box_rows, 1}, steps[] = {1, 1, 1};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT64, 3, const_cast<double*>(tensor.data), sizes, strides, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return status == CUDA_SUCCESS ? nullptr : "the driver refused an operand's tensor map";
}

}  // namespace ct
