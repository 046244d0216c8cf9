// A tile's sums in shared memory. Those of its splits and slices are added in a fixed order.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "quantized/storage.cuh"

namespace ct {

constexpr int kQuad = 4;

template <class G>
struct TileSums {
  const QuantizedStorage<G>& smem;

  // Under split-K, every thread of the cluster calls both.
  __device__ static void wait_for_stores() {
    if constexpr (G::kSplitK == 1) {
      named_wait(kConsumers, G::kConsumers * kGroupThreads);
    } else {
      // A fence for all memory would wait for a round trip to L2.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
      asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
      asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
      cluster_barrier();
    }
  }

  // Each value that a thread loaded has been used by now.
  __device__ static void wait_for_loads() {
    if constexpr (G::kSplitK > 1) cluster_barrier();
  }

  // Those of four neighbouring columns.
  __device__ __forceinline__ void read(int row, int col, float (&totals)[kQuad][G::kProducts]) const {
#pragma unroll
    for (int product = 0; product < G::kProducts; ++product) {
      float4 total = load(0, row, product * G::kTileN + col);
#pragma unroll
      for (int index = 1; index < G::kSplitK * G::kSlicedK; ++index) {
        const float4 part = load(index, row, product * G::kTileN + col);
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
      totals[0][product] = total.x, totals[1][product] = total.y, totals[2][product] = total.z, totals[3][product] = total.w;
    }
  }

 private:
  __device__ __forceinline__ float4 load(int index, int row, int line) const {
    const float* own = &smem.sums[index % G::kSlicedK][row][line];
    return G::kSplitK > 1 ? remote(own, index / G::kSlicedK) : *reinterpret_cast<const float4*>(own);
  }

  __device__ static float4 remote(const float* own, int split) {
    float4 x;
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
                 : "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(own), split)));
    return x;
  }

  __device__ static void cluster_barrier() {
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait.acquire;" ::: "memory");
  }
};

}  // namespace ct
