// Split-K within a cluster. Each CTA sums a slice of K for the same tile, and the partial sums
// meet in distributed shared memory. They are added in rank order, so the result does not depend
// on timing, and there is no workspace to size, clear or share between streams.
#pragma once

#include "ct/epilogue.cuh"

namespace ct {

// Every thread of the cluster passes two of these, and the producer's warps do nothing else:
// first all partial sums are written, then all have been read.
__device__ __forceinline__ void cluster_barrier() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

__device__ __forceinline__ float4 load_from_cta(const float4* local, uint32_t rank) {
  float4 value;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(local), rank)));
  return value;
}

// A CTA has one tile, so the stages are free to hold the partial sums.
template <class G, class Fusion>
__device__ __forceinline__ void reduce_and_finish(Accumulators<G>& acc, Epilogue<G, Fusion>& epilogue, Storage<G>& smem) {
  constexpr int kThreads = G::kConsumers * kGroupThreads;
  constexpr int kChunks = Place<G>::kChunks;
  constexpr int kQuads = Fragment<G>::kSize / 4;
  static_assert(sizeof(acc) * kThreads <= sizeof(smem.stages));
  const auto quad = [&](int chunk, int product, int q) {
    return reinterpret_cast<float4*>(smem.stages) + ((chunk * G::kProducts + product) * kQuads + q) * kThreads + threadIdx.x;
  };

  named_wait(kConsumers, kThreads);
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
    for (int product = 0; product < G::kProducts; ++product) {
#pragma unroll
      for (int q = 0; q < kQuads; ++q) {
        const float* sums = &acc.at(product, Place<G>::row_block(chunk), Place<G>::col_in_tile(chunk) / 2 + 4 * q);
        *quad(chunk, product, q) = {sums[0], sums[1], sums[2], sums[3]};
      }
    }
  }
  epilogue.publish();
  cluster_barrier();

  // The CTAs deal each warp's chunks out among themselves.
#pragma unroll 1
  for (int chunk = (Scheduler<G>::split() + epilogue.at.warp) % G::kSplitK; chunk < kChunks; chunk += G::kSplitK) {
    Fragment<G> sums[G::kProducts] = {};
#pragma unroll
    for (int split = 0; split < G::kSplitK; ++split) {
#pragma unroll
      for (int product = 0; product < G::kProducts; ++product) {
#pragma unroll
        for (int q = 0; q < kQuads; ++q) {
          const float4 part = load_from_cta(quad(chunk, product, q), split * G::kSharers + Scheduler<G>::sharer());
          float* total = &sums[product][4 * q];
          total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
        }
      }
    }
    epilogue.finish(chunk, sums);
  }
  cluster_barrier();
}

}  // namespace ct
