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
      using Cached = typename Fusion::Cached;
      if (const Append& append = params.append; append.cache) {
        Cached* to = append.row<Cached>(tile.row + row, loaded.position) + append.column<kHead>(tile.col + col);
#pragma unroll
        for (int i = 0; i < kQuad; ++i) to[i] = convert<Cached>(results[i].out0);
      }
    }
  }

 private:
  __device__ static int partner(int col) { return swap_partner<kHead, kDistance>(col); }
};

}  // namespace ct
