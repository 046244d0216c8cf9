// Which output tiles a CTA computes, and in what order.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

namespace ct {

// The corner of one output tile. It may lie past the edge when a cluster overhangs the matrix.
struct Tile {
  int batch;
  int row;
  int col;
};

// Clusters take units of work in turn: unit = cluster, cluster + clusters, and so on. A unit is
// one tile for each CTA of the cluster or, under split-K, one tile that they share.
template <class G>
struct Scheduler {
  static constexpr uint32_t kUnitRows = G::kTileM * G::kClusterM;
  static constexpr uint32_t kUnitCols = G::kTileN * G::kClusterN;

  const typename G::Params& params;

  __device__ static uint32_t rank() { return blockIdx.x % G::kClusterSize; }
  __device__ static uint32_t first_unit() { return blockIdx.x / G::kClusterSize; }
  __device__ static uint32_t unit_step() { return gridDim.x / G::kClusterSize; }

  __device__ uint32_t units_down() const { return (params.rows + kUnitRows - 1) / kUnitRows; }
  __device__ uint32_t units_across() const { return (params.cols + kUnitCols - 1) / kUnitCols; }
  __device__ uint32_t units() const { return units_down() * units_across() * params.batches; }

  // Every split runs the same count. Blocks past the end of K load as zeros.
  __device__ uint32_t k_blocks() const {
    constexpr uint32_t kSpan = G::kTileK * G::kSplitK;
    return (params.depth + kSpan - 1) / kSpan;
  }

  __device__ int first_k() const { return G::kSplitK > 1 ? rank() * k_blocks() * G::kTileK : 0; }

  // Units are walked in bands `swizzle` wide, so that one wave's tiles form a near-square block
  // and share their operands in L2. A band of rows sweeps the columns, or the reverse.
  __device__ Tile tile(uint32_t unit) const {
    const uint32_t banded = params.band_cols ? units_across() : units_down();
    const uint32_t swept = params.band_cols ? units_down() : units_across();
    const uint32_t batch = unit / (banded * swept);
    unit -= batch * banded * swept;

    const uint32_t full_width = ::min(static_cast<uint32_t>(params.swizzle), banded);
    const uint32_t band = unit / (full_width * swept);
    unit -= band * full_width * swept;
    const uint32_t width = ::min(full_width, banded - band * full_width);
    const uint32_t within = band * full_width + unit % width;
    // Odd bands run backwards, and so begin with the operand that L2 still holds.
    const uint32_t along = band % 2 ? swept - 1 - unit / width : unit / width;

    const uint32_t down = params.band_cols ? along : within;
    const uint32_t across = params.band_cols ? within : along;
    return {static_cast<int>(batch),
            static_cast<int>(down * kUnitRows + (G::kClusterM > 1 ? rank() * G::kTileM : 0)),
            static_cast<int>(across * kUnitCols + (G::kClusterN > 1 ? rank() * G::kTileN : 0))};
  }
};

}  // namespace ct
