// The main loop: one warpgroup multiplies its rows of a tile, a stage at a time.
#pragma once

#include "ct/operand.cuh"
#include "ct/scheduler.cuh"
#include "ct/storage.cuh"
#include "ct/wgmma.cuh"

namespace ct {

// A warpgroup's sums, in blocks of 64 rows. A gated pair doubles the blocks when the weights are
// on the left, and the width of each block when they are on the right.
template <class G>
struct Accumulators {
  static constexpr int kBlocks = G::kRowBlocks * (G::kSwapped ? G::kProducts : 1);
  static constexpr int kValues = G::kTileN / 2 * (G::kSwapped ? 1 : G::kProducts);

  typename G::Sum values[kBlocks][kValues];

  __device__ typename G::Sum& at(int product, int row_block, int index) {
    return G::kSwapped ? values[product * G::kRowBlocks + row_block][index]
                       : values[row_block][product * (G::kTileN / 2) + index];
  }

  // A sum as the epilogue sees it. One that is stored as an integer keeps its bits.
  __device__ static float to_float(float sum) { return sum; }
  __device__ static float to_float(uint32_t sum) {
    return G::kStoresSums ? __uint_as_float(sum) : static_cast<float>(static_cast<int32_t>(sum));
  }
};

template <class G>
struct MainLoop {
  using Lhs = typename G::Lhs;
  using Rhs = typename G::Rhs;
  using Block = typename G::Sum[Accumulators<G>::kValues];
  static constexpr int kBlocks = Accumulators<G>::kBlocks;

  Storage<G>& smem;
  const uint64_t lhs;
  const uint64_t rhs;
  const int first_row;
  const int lane;
  RingCursor<G::kStages> cursor;

  __device__ MainLoop(Storage<G>& smem, int first_row, int lane)
      : smem(smem),
        lhs(Lhs::descriptor(smem.lhs(0) + first_row * Lhs::kRowBytes)),
        rhs(Rhs::descriptor(smem.rhs(0))),
        first_row(first_row),
        lane(lane) {}

  // `rows` of the tile are wanted. `all_issued` runs while the last WGMMAs are still in flight.
  template <class Callback>
  __device__ __forceinline__ void run(Accumulators<G>& acc, uint32_t k_blocks, int rows, Callback all_issued) {
    if constexpr (G::kPromotes) {
      static_assert(!G::kPingPong);
      acc = {};
#pragma unroll 1
      for (uint32_t block = 0; block < k_blocks; ++block) promote(acc);
    } else {
      pipeline<kBlocks>(acc, k_blocks, rows - first_row, all_issued);
    }
  }

  // For a sum whose added products have a scale. They come first, and their sum is scaled in fp32.
  template <class Callback>
  __device__ __forceinline__ void run_rescaling(Accumulators<G>& acc, uint32_t added_blocks, uint32_t own_blocks,
                                                Callback all_issued) {
    pipeline<kBlocks>(acc, added_blocks, 0, [] {});
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < Accumulators<G>::kValues; ++i) acc.values[block][i] *= G::kAddedScale;
      pin(acc.values[block]);
    }
    pipeline<kBlocks, /*Continues*/ true>(acc, own_blocks, 0, all_issued);
  }

 private:
  // Multiplies the first `Live` blocks. Each group of a grouped GEMM ends in a tile of its own, which
  // on average is half empty, so there a shorter loop is worth its code.
  template <int Live, bool Continues = false, class Callback>
  __device__ __forceinline__ void pipeline(Accumulators<G>& acc, uint32_t k_blocks, int rows, Callback all_issued) {
    if constexpr (G::kGrouped && !G::kSwapped && Live > 0) {
      if (rows <= (Live - 1) * 64) return pipeline<Live - 1>(acc, k_blocks, rows, all_issued);
    }
    uint32_t previous = issue<Live>(acc, Continues);
#pragma unroll 1
    for (uint32_t block = 1; block < k_blocks; ++block) {
      const uint32_t current = issue<Live>(acc, true);
      wait_for_wgmmas<1>();
      release(previous);
      previous = current;
    }
    all_issued();
    wait_for_wgmmas<0>();
    release(previous);
#pragma unroll
    for (int block = 0; block < Live; ++block) pin(acc.values[block]);
  }

  __device__ __forceinline__ void multiply(Block& sums, uint32_t stage, int block, int step, bool accumulate) {
    const int bytes = block / G::kRowBlocks * Lhs::kPartBytes + block % G::kRowBlocks * 64 * Lhs::kRowBytes;
    const uint64_t a = Lhs::advance(Lhs::advance(lhs, stage * Storage<G>::kStageBytes), bytes, step);
    const uint64_t b = Rhs::advance(Rhs::advance(rhs, stage * Storage<G>::kStageBytes), 0, step);
    if (accumulate || step > 0) {
      G::mma_add(sums, a, b);
    } else {
      G::mma_set(sums, a, b);
    }
  }

  // Starts the WGMMAs of the next stage, and returns that stage.
  template <int Live>
  __device__ __forceinline__ uint32_t issue(Accumulators<G>& acc, bool accumulate) {
    const uint32_t stage = cursor.stage;
    smem.full[stage].wait(cursor.phase);
    begin_wgmmas();
#pragma unroll
    for (int step = 0; step < kStepsPerStage; ++step) {
#pragma unroll
      for (int block = 0; block < Live; ++block) multiply(acc.values[block], stage, block, step, accumulate);
    }
    commit_wgmmas();
    cursor.step();
    return stage;
  }

  // The tensor cores keep only about 14 bits of an fp8 sum. So each stage is summed by itself, and
  // then added in fp32, while another warpgroup has the tensor cores.
  __device__ __forceinline__ void promote(Accumulators<G>& acc) {
    const uint32_t stage = cursor.stage;
    smem.full[stage].wait(cursor.phase);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      Block part;
      begin_wgmmas();
#pragma unroll
      for (int step = 0; step < kStepsPerStage; ++step) multiply(part, stage, block, step, false);
      commit_wgmmas();
      wait_for_wgmmas<0>();
      pin(part);
      if constexpr (G::kScaled) {
        add_scaled(acc.values[block], part, smem.scales[stage], block);
      } else {
        if (block == kBlocks - 1) release(stage);
#pragma unroll
        for (int i = 0; i < Accumulators<G>::kValues; ++i) acc.values[block][i] += part[i];
      }
      pin(acc.values[block]);  // or the next block's WGMMAs would start first, in more registers
    }
    if constexpr (G::kScaled) {
      __syncwarp();
      release(stage);
    }
    cursor.step();
  }

  __device__ __forceinline__ void add_scaled(Block& sums, const Block& part, const float* scales, int block) {
    const float* rows = scales + first_row + block * 64 + threadIdx.x % kGroupThreads / kWarpThreads * 16 + lane / 4;
    const float* cols = scales + G::kTileM;
#pragma unroll
    for (int i = 0; i < Accumulators<G>::kValues; i += 2) {
      const float row = rows[i / 2 % 2 * 8];
      const float2 col = G::kSameColumnScales ? float2{*cols, *cols} : reinterpret_cast<const float2*>(cols)[i / 4 * 4 + lane % 4];
      sums[i] += part[i] * (row * col.x);
      sums[i + 1] += part[i + 1] * (row * col.y);
    }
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
