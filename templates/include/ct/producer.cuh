// The producer: one thread that keeps the ring of stages full.
#pragma once

#include "ct/operand.cuh"
#include "ct/scheduler.cuh"
#include "ct/storage.cuh"

namespace ct {

template <class G>
__device__ __forceinline__ void prefetch_operand_maps(const typename G::Params* members) {
#pragma unroll
  for (int member = 0; member < G::kMembers; ++member) {
    G::Lhs::prefetch_maps(&members[member].lhs0);
    G::Rhs::prefetch_maps(&members[member].rhs0);
  }
}

// `tile` is the CTA's first, unless that depends on the groups' sizes.
template <class G>
__device__ __forceinline__ void produce(const typename G::Params* members, Storage<G>& smem, Tile tile) {
  Scheduler<G> scheduler{members};
  const uint32_t k_blocks = scheduler.k_blocks();
  const int first_k = scheduler.first_k();
  const int rank = scheduler.rank();
  uint32_t unit = scheduler.first_unit();

  wait_for_previous_kernel();
  let_next_kernel_start();
  if constexpr (G::kGrouped) {
    // The grid is sized for the most units that any offsets could give.
    if (!scheduler.seek(unit)) return;
    tile = scheduler.tile(unit);
  }

  RingCursor<G::kStages> cursor;
  while (true) {
    const auto& params = scheduler.owner(members, tile);
    // Weights that are read only once should not drive a model's activations out of L2.
    const bool is_streamed = G::kSwapped && params.cols <= G::kTileN && params.batches == 1;
#pragma unroll 1
    for (uint32_t block = 0; block < k_blocks; ++block, cursor.step()) {
      const int k = first_k + block * G::kTileK;
      Barrier& full = smem.full[cursor.stage];
      smem.empty[cursor.stage].wait(cursor.phase ^ 1);
      full.expect_bytes(Storage<G>::kStageBytes);
      G::Lhs::load(&params.lhs0, full, smem.lhs(cursor.stage), tile.batch, tile.row, k, rank,
                   is_streamed ? kEvictFirst : kEvictNormal);
      G::Rhs::load(&params.rhs0, full, smem.rhs(cursor.stage), tile.batch, tile.col, k, rank);
    }
    unit += scheduler.unit_step();
    if (!scheduler.seek(unit)) break;
    tile = scheduler.tile(unit);
  }

  if constexpr (G::kSharers > 1) {
    // The other CTA's consumers still arrive on our barriers, so ours must outlive them.
#pragma unroll 1
    for (int stage = 0; stage < G::kStages; ++stage, cursor.step()) {
      smem.empty[cursor.stage].wait(cursor.phase ^ 1);
    }
  }
}

}  // namespace ct
