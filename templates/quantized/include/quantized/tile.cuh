// What one CTA computes. The splits of a tile are a cluster, and siblings follow one another.
#pragma once

#include <cstdint>

namespace ct {

template <class G>
struct QuantizedTile {
  // Tiles are walked in bands of so many rows, which stay in L2 while the weights pass once.
  static constexpr uint32_t kBandTiles = 2048 / G::kTileM;

  const typename G::Params* params;
  int row, col, split;
  int first_k, end_k;
  uint32_t columns_before = 0;  // of the earlier siblings

  __device__ __forceinline__ explicit QuantizedTile(const typename G::Params* members) : params(members) {
    const uint32_t down = (members->rows + G::kTileM - 1u) / G::kTileM;
    uint32_t index = blockIdx.x / G::kSplitK;
#pragma unroll
    for (int member = 0; member + 1 < G::kMembers; ++member) {
      const uint32_t count = down * across(members[member]);
      if (index < count) break;
      index -= count;
      columns_before += members[member].cols;
      ++params;
    }
    row = 0;
    if (down > 1) {
      const uint32_t band = index / (kBandTiles * across(*params));
      const uint32_t height = ::min(kBandTiles, down - band * kBandTiles);
      index -= band * kBandTiles * across(*params);
      row = (band * kBandTiles + index % height) * G::kTileM;
      index /= height;
    }
    col = index * G::kTileN;
    split = blockIdx.x % G::kSplitK;
    const uint32_t stages = (members->depth + G::kTileK - 1u) / G::kTileK;
    first_k = stages * split / G::kSplitK * G::kTileK;
    end_k = stages * (split + 1) / G::kSplitK * G::kTileK;
  }

  __device__ int rows() const { return ::min(G::kTileM, params->rows - row); }

 private:
  __device__ static uint32_t across(const typename G::Params& params) { return (params.cols + G::kTileN - 1u) / G::kTileN; }
};

}  // namespace ct
