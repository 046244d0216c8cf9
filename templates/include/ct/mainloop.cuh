// The main loop: one warpgroup multiplies its rows of a tile, a stage at a time.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>

#include "ct/operand.cuh"
#include "ct/scheduler.cuh"
#include "ct/storage.cuh"

namespace ct {

// A warpgroup's sums, in blocks of 64 rows. A gated pair doubles the blocks when the weights are
// on the left, and the width of each block when they are on the right.
template <class G>
struct Accumulators {
  static constexpr int kBlocks = G::kRowBlocks * (G::kSwapped ? G::kProducts : 1);
  static constexpr int kValues = G::kTileN / 2 * (G::kSwapped ? 1 : G::kProducts);

  float values[kBlocks][kValues];

  __device__ float& at(int product, int row_block, int index) {
    return G::kSwapped ? values[product * G::kRowBlocks + row_block][index]
                       : values[row_block][product * (G::kTileN / 2) + index];
  }

  // Stops the compiler from moving reads of the sums across an asynchronous WGMMA.
  __device__ void pin() {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) cute::warpgroup_fence_operand(values[block][i]);
    }
  }
};

template <class G>
struct MainLoop {
  using Lhs = typename G::Lhs;
  using Rhs = typename G::Rhs;

  Storage<G>& smem;
  const uint64_t lhs;
  const uint64_t rhs;
  const int lane;
  RingCursor<G::kStages> cursor;

  __device__ MainLoop(Storage<G>& smem, int first_row, int lane)
      : smem(smem),
        lhs(Lhs::descriptor(smem.lhs(0) + first_row * Lhs::kRowBytes)),
        rhs(Rhs::descriptor(smem.rhs(0))),
        lane(lane) {}

  // `all_issued` runs while the last WGMMAs are still in flight.
  template <class Callback>
  __device__ __forceinline__ void run(Accumulators<G>& acc, uint32_t k_blocks, Callback all_issued) {
    uint32_t previous = issue(acc, false);
#pragma unroll 1
    for (uint32_t block = 1; block < k_blocks; ++block) {
      const uint32_t current = issue(acc, true);
      cute::warpgroup_wait<1>();
      release(previous);
      previous = current;
    }
    all_issued();
    cute::warpgroup_wait<0>();
    release(previous);
    acc.pin();
  }

 private:
  // Starts the WGMMAs of the next stage, and returns that stage.
  __device__ __forceinline__ uint32_t issue(Accumulators<G>& acc, bool accumulate) {
    const uint32_t stage = cursor.stage;
    const uint64_t stage_lhs = Lhs::advance(lhs, stage * Storage<G>::kStageBytes);
    const uint64_t stage_rhs = Rhs::advance(rhs, stage * Storage<G>::kStageBytes);
    smem.full[stage].wait(cursor.phase);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < G::kTileK / 16; ++step) {
#pragma unroll
      for (int block = 0; block < Accumulators<G>::kBlocks; ++block) {
        const int bytes = block / G::kRowBlocks * Lhs::kPartBytes + block % G::kRowBlocks * 64 * Lhs::kRowBytes;
        const uint64_t a = Lhs::advance(stage_lhs, bytes, step);
        const uint64_t b = Rhs::advance(stage_rhs, 0, step);
        if (accumulate || step > 0) {
          G::mma_add(acc.values[block], a, b);
        } else {
          G::mma_set(acc.values[block], a, b);
        }
      }
    }
    cute::warpgroup_commit_batch();
    cursor.step();
    return stage;
  }

  __device__ __forceinline__ void release(uint32_t stage) {
    if constexpr (G::kSharers > 1) {
      if (lane < G::kSharers) smem.empty[stage].arrive_at(Scheduler<G>::first_sharer() + lane);
    } else {
      if (lane == 0) smem.empty[stage].arrive();
    }
  }
};

}  // namespace ct
