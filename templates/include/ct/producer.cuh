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

  // Gives a function that loads one side of a stage, for the tile in hand.
  const auto loader = [&] {
    const auto* params = &scheduler.owner(members, tile);
    // Weights that are read only once should not drive a model's activations out of L2.
    const bool is_streamed = G::kSwapped && params->cols <= G::kTileN && params->batches == 1;
    return [&, params, is_streamed](bool is_lhs, uint32_t block, uint32_t stage) {
      const int k = first_k + block * G::kTileK;
      if (is_lhs) {
        G::Lhs::load(&params->lhs0, smem.full[stage], smem.lhs(stage), tile.batch, tile.row, k, rank,
                     is_streamed ? kEvictFirst : kEvictNormal);
      } else {
        G::Rhs::load(&params->rhs0, smem.full[stage], smem.rhs(stage), tile.batch, tile.col, k, rank);
      }
    };
  };

  // With `early_b`, no kernel that may still be running writes B. So the ring fills with it meanwhile.
  uint32_t early = !G::kGrouped && members->early_b ? ::min(k_blocks, uint32_t{G::kStages}) : 0;
#pragma unroll 1
  for (uint32_t block = 0; block < early; ++block) {
    smem.full[block].expect_bytes(Storage<G>::kStageBytes);
    loader()(G::kSwapped, block, block);
  }
  wait_for_previous_kernel();
  let_next_kernel_start();
#pragma unroll 1
  for (uint32_t block = 0; block < early; ++block) loader()(!G::kSwapped, block, block);
  if constexpr (G::kGrouped) {
    // The grid is sized for the most units that any offsets could give.
    if (!scheduler.seek(unit)) return;
    tile = scheduler.tile(unit);
  }

  RingCursor<G::kStages> cursor;
  cursor.skip(early);
  while (true) {
    const auto load = loader();
#pragma unroll 1
    for (uint32_t block = early; block < k_blocks; ++block, cursor.step()) {
      smem.empty[cursor.stage].wait(cursor.phase ^ 1);
      smem.full[cursor.stage].expect_bytes(Storage<G>::kStageBytes);
      load(true, block, cursor.stage);
      load(false, block, cursor.stage);
    }
    early = 0;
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
