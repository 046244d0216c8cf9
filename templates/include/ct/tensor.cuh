// A strided (batch, row, column) view of global memory: the device side of `TensorArg`.
#pragma once

#include <cstdint>

namespace ct {

template <class T>
struct Tensor {
  T* data;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t col_stride;

  __device__ T* row(int64_t batch, int64_t index) const { return data + batch * batch_stride + index * row_stride; }

  __device__ T& operator()(int64_t batch, int64_t row, int64_t col) const {
    return data[batch * batch_stride + row * row_stride + col * col_stride];
  }
};

}  // namespace ct
