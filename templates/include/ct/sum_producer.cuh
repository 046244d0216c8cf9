// The producer of a sum of products. For each tile it walks the K of one pair of operands after
// another, the first pair last, so the consumers see one long K. A split takes a slice of each.
#pragma once

#include <cstddef>

#include "ct/producer.cuh"

namespace ct {

// Each further pair's tensor maps follow the first's, in the same order.
template <class G>
constexpr int kMapsPerPair = 2 + kHasEdgeMap<typename G::Params>;

template <class G>
__device__ __forceinline__ void prefetch_sum_maps(const typename G::Params* params) {
#pragma unroll
  for (int map = G::kPairs * kMapsPerPair<G> - 1; map >= 0; --map) cute::prefetch_tma_descriptor(&params->lhs0 + map);
}

template <class G>
__device__ __forceinline__ void produce_sum(const typename G::Params* params, Storage<G>& smem, Tile tile) {
  static_assert(G::kMembers == 1 && G::kProducts == 1 && !G::kGrouped);
  using Params = typename G::Params;
  static_assert(offsetof(Params, lhs0_1) == offsetof(Params, lhs0) + kMapsPerPair<G> * sizeof(CUtensorMap));
  static_assert(offsetof(Params, depth_1) == offsetof(Params, depth) + sizeof(int));
  Scheduler<G> scheduler{params};
  const int rank = scheduler.rank();
  uint32_t unit = scheduler.first_unit();
  // Weights that are read only once should not drive a model's activations out of L2.
  const bool is_streamed = G::kSwapped && params->cols <= G::kTileN && params->batches == 1;
  wait_for_previous_kernel();
  let_next_kernel_start();

  RingCursor<G::kStages> cursor;
  while (true) {
#pragma unroll 1
    for (int pair = G::kPairs - 1; pair >= 0; --pair) {
      const int span = scheduler.k_blocks_of(pair) * G::kTileK;
      const int first_k = G::kSplitK > 1 ? scheduler.split() * span : 0;
#pragma unroll 1
      for (int k = first_k; k < first_k + span; k += G::kTileK, cursor.step()) {
        smem.empty[cursor.stage].wait(cursor.phase ^ 1);
        const RowsOfA<G> a(*params, tile, rank);
        const int first_map = pair * kMapsPerPair<G>;
        Barrier& full = smem.full[cursor.stage];
        full.expect_bytes(a.stage_bytes);
        if (G::kSwapped || a.map >= 0) {
          G::Lhs::load(&params->lhs0 + first_map + (G::kSwapped ? 0 : a.map), full, smem.lhs(cursor.stage), tile.batch,
                       tile.row, k, rank, is_streamed ? kEvictFirst : kEvictNormal);
        }
        if (!G::kSwapped || a.map >= 0) {
          G::Rhs::load(&params->rhs0 + first_map + (G::kSwapped ? a.map : 0), full, smem.rhs(cursor.stage), tile.batch,
                       tile.col, k, rank);
        }
      }
    }
    unit += scheduler.unit_step();
    if (!scheduler.seek(unit)) break;
    tile = scheduler.tile(unit);
  }
  wait_for_sharers(smem, cursor);
}

}  // namespace ct
