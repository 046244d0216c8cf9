// Which output tiles a CTA computes, and in what order.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

namespace ct {

// The corner of one output tile. It may lie past the edge when a cluster overhangs the matrix.
struct Tile {
  int member;  // which of the sibling GEMMs it belongs to
  int batch;
  int row;
  int col;
  int end;  // where its group ends along M, in a grouped GEMM
};

// Clusters take units of work in turn: unit = cluster, cluster + clusters, and so on. A unit is
// one tile for each of the CTAs that share an operand. Under split-K several CTAs sum each tile,
// and the unit's team may be more than one cluster.
// Siblings lie side by side in one grid of units, and each starts on a whole unit. Groups follow
// one another as batches do, but their sizes are in device memory. They cut either M or K. With
// `kFills`, the rows past the last are one more group, whose product is 0.
template <class G>
struct Scheduler {
  static constexpr uint32_t kUnitRows = G::kTileM * G::kClusterM;
  static constexpr uint32_t kUnitCols = G::kTileN * G::kClusterN;
  static constexpr uint32_t kTeamSize = G::kSharers * G::kSplitK;
  static constexpr bool kHasOffsets = G::kGrouped || G::kGroupsK;
  static constexpr bool kDepthVaries = G::kFills || G::kGroupsK;

  const typename G::Params* members;
  // The group that `seek` has reached: its span along M or K, and its span of units.
  int group = -1;
  int begin = 0;
  int end = 0;
  uint32_t units_before = 0;
  uint32_t units_seen = kHasOffsets ? 0 : units_down() * units_across() * members->batches;

  __device__ static uint32_t rank() { return blockIdx.x % G::kClusterSize; }
  __device__ static uint32_t sharer() { return blockIdx.x % G::kSharers; }
  __device__ static uint32_t first_sharer() { return rank() / G::kSharers * G::kSharers; }
  __device__ static uint32_t split() { return blockIdx.x % kTeamSize / G::kSharers; }
  __device__ static uint32_t first_unit() { return blockIdx.x / kTeamSize; }
  __device__ static uint32_t unit_step() { return gridDim.x / kTeamSize; }

  __device__ static const typename G::Params& owner(const typename G::Params* members, const Tile& tile) {
    return members[G::kMembers > 1 ? tile.member : 0];
  }

  __device__ uint32_t rows_in(int member) const { return G::kGrouped && !G::kSwapped ? end - begin : members[member].rows; }
  __device__ uint32_t cols_in(int member) const { return G::kGrouped && G::kSwapped ? end - begin : members[member].cols; }
  __device__ uint32_t down_in(int member) const { return (rows_in(member) + kUnitRows - 1) / kUnitRows; }
  __device__ uint32_t across_in(int member) const { return (cols_in(member) + kUnitCols - 1) / kUnitCols; }
  __device__ uint32_t joined_in(int member) const { return G::kJoinRows ? down_in(member) : across_in(member); }

  __device__ uint32_t units_joined() const {
    uint32_t total = 0;
#pragma unroll
    for (int member = 0; member < G::kMembers; ++member) total += joined_in(member);
    return total;
  }

  __device__ uint32_t units_down() const { return G::kJoinRows ? units_joined() : down_in(0); }
  __device__ uint32_t units_across() const { return G::kJoinRows ? across_in(0) : units_joined(); }

  __device__ bool is_past_groups() const { return G::kFills && group == members->batches; }

  // Whether there is such a unit. The units that are sought never fall.
  __device__ bool seek(uint32_t unit) {
    if constexpr (kHasOffsets) {
      while (unit >= units_seen && group + 1 < members->batches + G::kFills) {
        // Offsets that fall, or lie outside A, cannot lead a tile out of bounds.
        const int limit = G::kGroupsK ? members->depth : G::kSwapped ? members->cols : members->rows;
        ++group;
        begin = end;
        end = is_past_groups() ? limit : ::max(begin, ::min(members->offsets(group, 0, 0), limit));
        units_before = units_seen;
        units_seen += units_down() * units_across();
      }
    }
    return unit < units_seen;
  }

  // Every split runs the same count. Blocks past the end of K load as zeros.
  // In a sum of products, the depths of the further pairs follow the first's.
  __device__ uint32_t k_blocks_of(int pair) const {
    constexpr uint32_t kSpan = G::kTileK * G::kSplitK;
    return ((&members->depth)[pair] + kSpan - 1) / kSpan;
  }

  // Where the depth varies, these are of the unit that was last sought. A product of nothing takes
  // one block from before the start of K, which loads as zeros.
  __device__ uint32_t k_blocks() const {
    if (is_past_groups()) return 1;
    if (G::kGroupsK) return ::max(1, (end - begin + G::kTileK - 1) / G::kTileK);
    uint32_t total = k_blocks_of(0);
    if constexpr (G::kPairs > 1) {
#pragma unroll
      for (int pair = 1; pair < G::kPairs; ++pair) total += k_blocks_of(pair);
    }
    return total;
  }

  __device__ int first_k() const {
    if (is_past_groups()) return -G::kTileK;
    // TMA cannot clip at a group's end. Its map starts where the group does, and the blocks end with it.
    if (G::kGroupsK) return end - begin - static_cast<int>(k_blocks()) * G::kTileK;
    return G::kSplitK > 1 ? split() * k_blocks() * G::kTileK : 0;
  }

  // The tile of the unit that was last sought.
  // Units are walked in bands `swizzle` wide, so that one wave's tiles form a near-square block
  // and share their operands in L2. A band of rows sweeps the columns, or the reverse.
  __device__ Tile tile(uint32_t unit) const {
    const auto& params = members[0];
    const uint32_t banded = params.band_cols ? units_across() : units_down();
    const uint32_t swept = params.band_cols ? units_down() : units_across();
    const uint32_t batch = kHasOffsets ? group - is_past_groups() : unit / (banded * swept);
    unit -= kHasOffsets ? units_before : batch * banded * swept;

    const uint32_t full_width = ::min(static_cast<uint32_t>(params.swizzle), banded);
    const uint32_t band = unit / (full_width * swept);
    unit -= band * full_width * swept;
    const uint32_t width = ::min(full_width, banded - band * full_width);
    const uint32_t within = band * full_width + unit % width;
    // Odd bands run backwards, and so begin with the operand that L2 still holds.
    const uint32_t along = band % 2 ? swept - 1 - unit / width : unit / width;

    uint32_t down = params.band_cols ? along : within;
    uint32_t across = params.band_cols ? within : along;
    uint32_t& joined = G::kJoinRows ? down : across;
    int member = 0;
#pragma unroll
    for (int earlier = 0; earlier + 1 < G::kMembers; ++earlier) {
      if (member == earlier && joined >= joined_in(earlier)) {
        joined -= joined_in(earlier);
        ++member;
      }
    }
    const uint32_t row = down * kUnitRows + (G::kClusterM > 1 ? sharer() * G::kTileM : 0);
    const uint32_t col = across * kUnitCols + (G::kClusterN > 1 ? sharer() * G::kTileN : 0);
    const int first = G::kGrouped ? begin : 0;
    return {member, static_cast<int>(batch), static_cast<int>(row) + (G::kSwapped ? 0 : first),
            static_cast<int>(col) + (G::kSwapped ? first : 0), end};
  }
};

}  // namespace ct
