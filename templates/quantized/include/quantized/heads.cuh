// A quad of an epilogue that works across a head. The head's quads are neighbouring lanes of a warp.
#pragma once

#include "ct/append.cuh"
#include "ct/swap.cuh"
#include "quantized/epilogue.cuh"

namespace ct {

template <class G, class Fusion>
struct InHead {
  static constexpr int kHead = Fusion::kHead, kDistance = Fusion::kDistance;
  static constexpr int kLanes = kHead / kQuad;
  // Otherwise the columns that a swap pairs are in the same quad.
  static constexpr bool kSwapsQuads = kDistance >= kQuad;

  struct Loaded {
    typename Fusion::Inputs inputs[kQuad];
    int64_t position;
  };
  struct Products {
    float own[kQuad][G::kProducts], others[kQuad][G::kProducts];

    __device__ const float* other(int i) const { return kSwapsQuads ? others[i] : own[i ^ kDistance % kQuad]; }
  };

  __device__ __forceinline__ static void load(const QuantizedTile<G>& tile, int row, int col, Loaded& loaded) {
    const auto& params = *tile.params;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const int other = kSwapsQuads ? partner(col) + i : col + (i ^ kDistance % kQuad);
      loaded.inputs[i] = Fusion::load(params, 0, tile.row + row, tile.col + col + i, tile.col + other, tile.columns_before);
    }
    if constexpr (Fusion::kAppends) loaded.position = params.append.cache ? params.append.position(tile.row + row) : 0;
  }

  __device__ __forceinline__ static void read(const TileSums<G>& sums, int row, int col, Products& products) {
    sums.read(row, col, products.own);
    if constexpr (kSwapsQuads) sums.read(row, partner(col), products.others);
  }

  __device__ __forceinline__ static void finish(
      const QuantizedTile<G>& tile, int row, int col, const Loaded& loaded, const Products& products) {
    const auto& params = *tile.params;
    float totals[Fusion::kSums + 1] = {};
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      float terms[Fusion::kSums + 1];
      Fusion::terms(params, products.own[i], products.other(i), loaded.inputs[i], terms);
#pragma unroll
      for (int sum = 0; sum < Fusion::kSums; ++sum) totals[sum] = __fadd_rn(totals[sum], terms[sum]);
    }
    const uint32_t head_lanes = ~0u >> (kWarpThreads - kLanes) << (threadIdx.x % kWarpThreads / kLanes * kLanes);
#pragma unroll
    for (int sum = 0; sum < Fusion::kSums; ++sum) {
#pragma unroll
      for (int lanes = kLanes / 2; lanes; lanes /= 2) totals[sum] += __shfl_xor_sync(head_lanes, totals[sum], lanes);
    }

    typename Fusion::Outputs results[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) results[i] = Fusion::compute(params, products.own[i], products.other(i), loaded.inputs[i], totals);
    Fusion::store(params, tile.row + row, tile.col + col, results);
    if constexpr (Fusion::kAppends) {
      if (params.append.cache) store_in_cache(params.append, tile.row + row, tile.col + col, loaded.position, results);
    }
  }

 private:
  __device__ static int partner(int col) { return swap_partner<kHead, kDistance>(col); }

  // A position outside the cache is a fault. `Append::row` would name the cause, but an assertion is
  // a call, and in a kernel with one ptxas waits for each WGMMA before it issues the next.
  __device__ __forceinline__ static void store_in_cache(
      const Append& append, uint32_t row, int col, int64_t position, const typename Fusion::Outputs (&results)[kQuad]) {
    using Cached = typename Fusion::Cached;
    if (position < -append.capacity || position >= append.capacity) return fault();
    position += (position < 0) * append.capacity;
    Cached* to = static_cast<Cached*>(append.cache) + row / append.tokens * append.sequence_stride +
                 position * append.position_stride + append.column<kHead>(col);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) to[i] = convert<Cached>(results[i].out0);
  }
};

}  // namespace ct
