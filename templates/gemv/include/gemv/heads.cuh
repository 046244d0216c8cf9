// The end of a GEMV whose epilogue works across a head. The head's columns are those of one cluster.
// Each CTA sends its products to the first, where one warp finishes them all.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "ct/append.cuh"
#include "ct/swap.cuh"
#include "gemv/gemv.cuh"

namespace ct {

template <class G, class Fusion>
struct ByHead {
  static constexpr int kHead = Fusion::kHead, kProducts = Fusion::kProducts;
  static constexpr int kCluster = kHead / G::kCols;
  static constexpr int kEach = (kHead + kWarpThreads - 1) / kWarpThreads;
  using Params = typename Fusion::Params;
  using At = Strip<G, Params, kCluster>;

  struct Shared {
    Barrier arrived;
    int64_t position;
    float products[kHead][kProducts];
    typename Fusion::Inputs inputs[kHead];  // in registers, they would cost every CTA its occupancy
  };

  const At at;

  __device__ __forceinline__ explicit ByHead(const Params* members) : at(members) {
    if (is_first() && threadIdx.x == 0) {
      shared().arrived.init(1);
      cutlass::arch::fence_barrier_init();
    }
    __syncwarp();
    cute::cluster_arrive_relaxed();
  }

  __device__ __forceinline__ void load() {
    // For the first CTA's barrier. Any later, and the others may have exited before the first waits.
    __syncwarp();
    cute::cluster_wait();
    if (!is_first()) return;
    const uint32_t first = Fusion::kJoinsColumns ? at.columns_before : 0;
    int64_t position = 0;
    if constexpr (Fusion::kAppends) {
      if (at.params->append.cache) position = at.params->append.position(at.row);
    }
#pragma unroll 1
    for (uint32_t col = threadIdx.x; col < kHead; col += G::kWarps * kWarpThreads) {
      shared().inputs[col] = Fusion::load(*at.params, at.batch, at.row, at.col + col, at.col + partner(col), first);
    }
    if (threadIdx.x == 0) shared().position = position;
  }

  // After a barrier of the CTA, whose first G::kCols threads hold `products`.
  __device__ __forceinline__ void finish(const float* products) {
    if (threadIdx.x < G::kCols) {
#pragma unroll
      for (int i = 0; i < kProducts; ++i) {
        const auto to = cute::cast_smem_ptr_to_uint(&shared().products[at.col % kHead + threadIdx.x][i]);
        cute::store_shared_remote(__float_as_uint(products[i]), to, cute::cast_smem_ptr_to_uint(&shared().arrived), 0);
      }
    }
    if (!is_first() || threadIdx.x >= kWarpThreads) return;
    // The phase cannot end before this arrival, however early the bytes come.
    if (threadIdx.x == 0) shared().arrived.expect_bytes(sizeof(Shared::products));
    const Params& params = *at.params;
    using Cached = typename Fusion::Cached;
    Cached* cached = nullptr;
    if constexpr (Fusion::kAppends) {
      const Append& append = params.append;
      if (append.cache) cached = append.row<Cached>(at.row, shared().position) + append.column<kHead>(at.col);
    }
    __syncwarp();
    shared().arrived.wait(0);

    const auto& all = shared().products;
    const auto& inputs = shared().inputs;
    float totals[Fusion::kSums + 1] = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      float terms[Fusion::kSums + 1];
      Fusion::terms(params, all[column(i)], all[partner(column(i))], inputs[column(i)], terms);
#pragma unroll
      for (int sum = 0; sum < Fusion::kSums; ++sum) totals[sum] = __fadd_rn(totals[sum], is_inside(i) ? terms[sum] : 0.0f);
    }
#pragma unroll
    for (int sum = 0; sum < Fusion::kSums; ++sum) totals[sum] = warp_sum(totals[sum]);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const auto out = Fusion::compute(params, all[column(i)], all[partner(column(i))], inputs[column(i)], totals);
      if (!is_inside(i)) continue;
      Fusion::template store<0>(params, at.batch, at.row, at.col + column(i), out);
      if (cached) cached[column(i)] = convert<Cached>(out.out0);
    }
  }

 private:
  __device__ __forceinline__ static Shared& shared() {
    __shared__ Shared own;
    return own;
  }

  __device__ static bool is_first() { return blockIdx.x % kCluster == 0; }
  __device__ static bool is_inside(int i) { return kHead % kWarpThreads == 0 || i * kWarpThreads + threadIdx.x < kHead; }
  __device__ static int column(int i) { return is_inside(i) ? i * kWarpThreads + threadIdx.x : 0; }
  __device__ static int partner(int col) { return swap_partner<kHead, Fusion::kDistance>(col); }
};

}  // namespace ct
