// The producer: one thread that keeps the ring of stages full.
#pragma once

#include <type_traits>

#include "ct/operand.cuh"
#include "ct/scheduler.cuh"
#include "ct/storage.cuh"

namespace ct {

template <class Params, class = void>
constexpr bool kHasEdgeMap = false;
template <class Params>
constexpr bool kHasEdgeMap<Params, std::void_t<decltype(Params::a_edge)>> = true;

// How a CTA loads its share of a tile's A. TMA fills a row past the edge more slowly than it loads
// one, so the last rows have a map of their own. What then stays in the stage is never stored.
template <class G>
struct RowsOfA {
  // How many maps after A's own it lies, or -1 if the share has no rows.
  int map = 0;
  uint32_t stage_bytes = Storage<G>::kStageBytes;

  __device__ __forceinline__ RowsOfA(const typename G::Params& params, const Tile& tile, int rank) {
    if constexpr (kHasEdgeMap<typename G::Params>) {
      using A = std::conditional_t<G::kSwapped, typename G::Rhs, typename G::Lhs>;
      const int left = G::kSwapped ? params.cols - tile.col : params.rows - tile.row;
      const int own = left - A::first_line(rank);
      if (own < A::kLines) map = own > 0 ? &params.a_edge - (G::kSwapped ? &params.rhs0 : &params.lhs0) : -1;
      stage_bytes -= A::kBytes - ::max(0, ::min(left, A::kRows)) * A::kRowBytes;
    }
  }
};

// That of the right operand, whose columns may alternate between the two products.
template <class G>
__device__ __forceinline__ int first_column(const Tile& tile) {
  return G::kInterleaved ? 2 * tile.col : tile.col;
}

template <class G>
__device__ __forceinline__ void prefetch_operand_maps(const typename G::Params* members) {
#pragma unroll
  for (int member = 0; member < G::kMembers; ++member) {
    if constexpr (!G::kGathers) G::Lhs::prefetch_maps(&members[member].lhs0);
    G::Rhs::prefetch_maps(&members[member].rhs0);
    if constexpr (kHasEdgeMap<typename G::Params>) cute::prefetch_tma_descriptor(&members[member].a_edge);
  }
}

// The other CTA's consumers still arrive on our barriers, so ours must outlive them.
template <class G>
__device__ __forceinline__ void wait_for_sharers(Storage<G>& smem, RingCursor<G::kStages>& cursor) {
  if constexpr (G::kSharers > 1) {
#pragma unroll 1
    for (int stage = 0; stage < G::kStages; ++stage, cursor.step()) {
      smem.empty[cursor.stage].wait(cursor.phase ^ 1);
    }
  }
}

// `tile` is the CTA's first, unless that depends on the groups' sizes.
template <class G>
__device__ __forceinline__ void produce(const typename G::Params* members, Storage<G>& smem, Tile tile) {
  Scheduler<G> scheduler{members};
  uint32_t k_blocks = scheduler.k_blocks();
  int first_k = scheduler.first_k();
  const int rank = scheduler.rank();
  uint32_t unit = scheduler.first_unit();

  const auto rows_of_a = [&] { return RowsOfA<G>(scheduler.owner(members, tile), tile, rank); };
  // Gives a function that loads one side of a stage, for the tile in hand.
  const auto loader = [&](int a) {
    const auto* params = &scheduler.owner(members, tile);
    // Weights that are read only once should not drive a model's activations out of L2.
    const bool is_streamed = G::kSwapped && params->cols <= G::kTileN && params->batches == 1;
    return [&, params, a, is_streamed](bool is_lhs, uint32_t block, uint32_t stage) {
      const int k = first_k + block * G::kTileK;
      const int layer = G::kGroupsK ? scheduler.begin : tile.batch;
      if (is_lhs != G::kSwapped && a < 0) return;
      if (is_lhs) {
        G::Lhs::load(&params->lhs0 + (G::kSwapped ? 0 : a), smem.full[stage], smem.lhs(stage), layer, tile.row, k, rank,
                     is_streamed ? kEvictFirst : kEvictNormal);
      } else {
        G::Rhs::load(&params->rhs0 + (G::kSwapped ? a : 0), smem.full[stage], smem.rhs(stage), layer, first_column<G>(tile), k, rank);
      }
    };
  };

  // With `early_b`, no kernel that may still be running writes B. So the ring fills with it meanwhile.
  uint32_t early = !scheduler.kHasOffsets && members->early_b ? ::min(k_blocks, uint32_t{G::kStages}) : 0;
#pragma unroll 1
  for (uint32_t block = 0; block < early; ++block) {
    smem.full[block].expect_bytes(rows_of_a().stage_bytes);
    loader(0)(G::kSwapped, block, block);
  }
  wait_for_previous_kernel();
  let_next_kernel_start();
#pragma unroll 1
  for (uint32_t block = 0; block < early; ++block) loader(rows_of_a().map)(!G::kSwapped, block, block);
  if constexpr (Scheduler<G>::kHasOffsets) {
    // The grid is sized for the most units that any offsets could give.
    if (!scheduler.seek(unit)) return;
    tile = scheduler.tile(unit);
  }

  RingCursor<G::kStages> cursor;
  cursor.skip(early);
  while (true) {
    if constexpr (Scheduler<G>::kDepthVaries) k_blocks = scheduler.k_blocks(), first_k = scheduler.first_k();
#pragma unroll 1
    for (uint32_t block = early; block < k_blocks; ++block, cursor.step()) {
      smem.empty[cursor.stage].wait(cursor.phase ^ 1);
      const RowsOfA<G> a = rows_of_a();  // held across the wait, it would spill
      const auto load = loader(a.map);
      smem.full[cursor.stage].expect_bytes(a.stage_bytes);
      load(true, block, cursor.stage);
      load(false, block, cursor.stage);
    }
    early = 0;
    unit += scheduler.unit_step();
    if (!scheduler.seek(unit)) break;
    tile = scheduler.tile(unit);
  }
  wait_for_sharers(smem, cursor);
}

}  // namespace ct
