// The persistent, warp-specialised Hopper GEMM. It computes lhs x rhs^T, where lhs is A and rhs
// is B or, with swapped operands, the reverse. `G` holds the printed constants of one config.
//
// Cooperative: the consumer warpgroups share each tile, a band of rows each.
// Ping-pong: two groups take tiles in turn, so one's epilogue hides behind the other's main loop.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "ct/epilogue.cuh"
#include "ct/gather_producer.cuh"
#include "ct/producer.cuh"
#include "ct/scales.cuh"
#include "ct/split_k.cuh"
#include "ct/sum_producer.cuh"

namespace ct {

template <class G, class Fusion>
__device__ __forceinline__ void consume(const typename G::Params* members, Storage<G>& smem, int warp, int lane) {
  Scheduler<G> scheduler{members};
  constexpr bool kDepthVaries = Scheduler<G>::kDepthVaries;
  uint32_t k_blocks = scheduler.k_blocks();
  const uint32_t step = scheduler.unit_step();
  const int group = warp / kGroupWarps;
  const int first_row = G::kPingPong ? 0 : group * G::kRowBlocks * 64;

  MainLoop<G> mainloop(smem, first_row, lane);
  Epilogue<G, Fusion> epilogue(members, smem, warp, lane, first_row);
  uint32_t unit = scheduler.first_unit();
  if (G::kPingPong && group == 1) {
    if constexpr (kDepthVaries) {
      wait_for_previous_kernel();
      scheduler.seek(unit);
      k_blocks = scheduler.k_blocks();
    }
    unit += step;
    mainloop.cursor.skip(k_blocks);
  }
  if (warp == 0 && cute::elect_one_sync()) epilogue.prefetch_maps();
  wait_for_previous_kernel();

#pragma unroll 1
  for (; scheduler.seek(unit); unit += (G::kPingPong ? 2 : 1) * step) {
    Accumulators<G> acc;
    const Tile tile = scheduler.tile(unit);
    if constexpr (kDepthVaries) k_blocks = scheduler.k_blocks();
    epilogue.begin(tile);
    const bool is_followed = G::kPingPong && scheduler.seek(unit + step);
    // Taking turns also keeps a group from running a lap ahead in the ring.
    if (G::kPingPong && unit >= step) named_wait(kTurn + group, 2 * kGroupThreads);
    const auto pass_turn = [&] {
      if (is_followed) named_arrive(kTurn + (group ^ 1), 2 * kGroupThreads);
    };
    if constexpr (G::kRescales) {
      mainloop.run_rescaling(acc, k_blocks - scheduler.k_blocks_of(0), scheduler.k_blocks_of(0), pass_turn);
    } else {
      mainloop.run(acc, k_blocks, tile.end - tile.row, pass_turn);
    }
    if constexpr (G::kPingPong) mainloop.cursor.skip(kDepthVaries ? scheduler.k_blocks() : k_blocks);

    if constexpr (G::kSplitK > 1) {
      reduce_and_finish(acc, epilogue, smem);
      break;
    } else {
      epilogue.publish();
      epilogue.run(acc);
    }
  }
  epilogue.drain();
}

// `members` holds the parameters of each sibling GEMM, or of the only one.
template <class G, class Fusion>
__device__ __forceinline__ void gemm(const typename G::Params* members) {
  extern __shared__ __align__(1024) char dynamic_smem[];
  static_assert(sizeof(Storage<G>) <= G::kSmemBytes);
  auto& smem = *reinterpret_cast<Storage<G>*>(dynamic_smem);
  // The shuffle tells the compiler that the whole warp agrees, which frees uniform registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpThreads, 0);
  const int lane = threadIdx.x % kWarpThreads;
  constexpr int kProducerWarp = G::kConsumers * kGroupWarps;

  // All that comes before the first load adds to the kernel's time, so the warps share it out.
  Tile first_tile = {};
  if (warp < kProducerWarp && cute::elect_one_sync()) {
    if (warp == kProducerWarp - 1) {
      if constexpr (G::kPairs > 1) {
        prefetch_sum_maps<G>(members);
      } else {
        prefetch_operand_maps<G>(members);
      }
    }
    smem.init_barriers(warp, Fusion::kStagedBytes > 0);
  } else if (warp == kProducerWarp && !Scheduler<G>::kHasOffsets) {
    first_tile = Scheduler<G>{members}.tile(Scheduler<G>::first_unit());
  }
  // The barriers exist before any thread, here or in the other CTA, touches them.
  __syncthreads();
  if constexpr (G::kSharers > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  if (warp >= kProducerWarp) {
    if constexpr (G::kConsumerRegisters > 0) cutlass::arch::warpgroup_reg_dealloc<G::kProducerRegisters>();
    if constexpr (G::kGathers) {
      produce_gathered<G>(members, smem, threadIdx.x % kGroupThreads);
    } else if (warp == kProducerWarp && cute::elect_one_sync()) {
      if constexpr (G::kPairs > 1) {
        produce_sum<G>(members, smem, first_tile);
      } else {
        produce<G>(members, smem, first_tile);
      }
    }
    if constexpr (G::kScaled) {
      if (warp == kProducerWarp + 1) produce_scales<G>(members, smem, lane);
    }
    if constexpr (G::kSplitK > 1) Exchange<G>::stand_by();
  } else {
    if constexpr (G::kConsumerRegisters > 0) cutlass::arch::warpgroup_reg_alloc<G::kConsumerRegisters>();
    consume<G, Fusion>(members, smem, warp, lane);
  }
}

}  // namespace ct
