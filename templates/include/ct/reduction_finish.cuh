// The small kernel that follows a GEMM with reductions, and combines their partials.
#pragma once

#include "ct/barrier.cuh"
#include "ct/tensor.cuh"

namespace ct {

// A CTA makes 32 neighbouring values of one result, a value in each lane. Warp w combines the parts
// w, w + Warps and so on, and then the warps are combined in order. So a value's order depends on
// the number of its parts alone.
template <int Warps>
struct Finisher {
  static constexpr int kLoads = 8;  // in flight in each thread

  uint32_t batches;
  // The results share the grid, one after another. This counts from the next result's first CTA.
  int64_t block = blockIdx.x;

  __device__ explicit Finisher(int batches) : batches(batches) {
    let_next_kernel_start();  // it may then load its weights behind the GEMM
    wait_for_previous_kernel();
  }

  // `out` is (batch, 1, size).
  template <class Op, class T>
  __device__ __forceinline__ void finish(const Tensor<float>& partials, const Tensor<T>& out, int parts, int size) {
    const uint32_t across = (size + kWarpThreads - 1) / kWarpThreads;
    const int64_t own = block;
    block -= int64_t{batches} * across;
    if (own < 0 || block >= 0) return;

    const int warp = threadIdx.x / kWarpThreads;
    const int lane = threadIdx.x % kWarpThreads;
    const uint32_t batch = static_cast<uint32_t>(own) / across;
    const int index = static_cast<uint32_t>(own) % across * kWarpThreads + lane;
    float total = Op::kIdentity;
#pragma unroll 1
    for (int first = warp; first < parts && index < size; first += kLoads * Warps) {
      float loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int part = first + i * Warps;
        loaded[i] = part < parts ? partials.row(batch, part)[index] : Op::kIdentity;
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) total = Op::apply(total, loaded[i]);
    }

    __shared__ float totals[Warps][kWarpThreads];
    totals[warp][lane] = total;
    __syncthreads();  // every warp's total is in shared memory
    if (warp > 0 || index >= size) return;
#pragma unroll
    for (int other = 1; other < Warps; ++other) total = Op::apply(total, totals[other][lane]);
    out(batch, 0, index) = static_cast<T>(total);
  }
};

}  // namespace ct
