// What every library of this family has in common. Each exports two C functions, which return
// null, or else the text of an error:
//
//   const char* ct_prepare();                                 once for each GPU
//   const char* ct_launch(const Params*, int sms, void* stream);
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "ct/tensor.cuh"

#define CT_EXPORT extern "C" __attribute__((visibility("default")))

namespace ct {

// CUTLASS counts in 32 bits, and a tile may overhang the edge.
constexpr int64_t kMaxSize = INT32_MAX - 4095;

inline const char* text_of(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

template <class Params>
const char* check_sizes(const Params& params) {
  const int64_t sizes[] = {params.batch, params.m, params.n, params.k};
  for (const int64_t size : sizes) {
    if (size < 1 || size > kMaxSize) return "a size is not between 1 and 2^31 - 4096";
  }
  return nullptr;
}

// Whether its rows are contiguous, and each starts on a multiple of `bytes`.
template <class T>
bool is_aligned(const Tensor<T>& tensor, int bytes) {
  const uint64_t starts = reinterpret_cast<uintptr_t>(tensor.data) |
                          tensor.row_stride * sizeof(T) | tensor.batch_stride * sizeof(T);
  return tensor.col_stride == 1 && starts % bytes == 0;
}

template <class Arguments>
const char* reserve_smem(void (*kernel)(Arguments), int bytes) {
  return text_of(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

struct Geometry {
  dim3 grid, block, cluster;
  int smem_bytes;
  // The kernel may start before the previous one ends, and waits before it touches global memory.
  bool dependent;
};

template <class Arguments>
const char* enqueue(void (*kernel)(Arguments), const Arguments& arguments, Geometry geometry,
                    void* stream) {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (geometry.cluster.x * geometry.cluster.y > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {geometry.cluster.x, geometry.cluster.y, 1};
  }
  if (geometry.dependent) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config = {geometry.grid, geometry.block, size_t(geometry.smem_bytes),
                                     static_cast<cudaStream_t>(stream), attributes, count};
  void* pointers[] = {const_cast<Arguments*>(&arguments)};
  return text_of(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), pointers));
}

}  // namespace ct
