// The Hopper GEMM for quantised weights. `G` holds the printed constants of one config.
//
// A CTA computes one tile, or one split of its K. Where several CTAs fit an SM, one's epilogue hides
// behind another's main loop. Under sliced-K its warpgroups take the stages in turn, so that a narrow
// tile keeps an SM busy without a large cluster.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "quantized/epilogue.cuh"
#include "quantized/mainloop.cuh"
#include "quantized/producers.cuh"

namespace ct {

// `members` holds the parameters of each sibling GEMM, or of the only one.
template <class G, class Ending>
__device__ __forceinline__ void quantized_gemm(const typename G::Params* members) {
  extern __shared__ __align__(1024) char dynamic_smem[];
  static_assert(sizeof(QuantizedStorage<G>) <= G::kSmemBytes);
  auto& smem = *reinterpret_cast<QuantizedStorage<G>*>(dynamic_smem);
  // The shuffle tells the compiler that the whole warp agrees, which frees uniform registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpThreads, 0);
  const int lane = threadIdx.x % kWarpThreads;
  constexpr int kConsumerWarps = G::kConsumers * kGroupWarps;

  const QuantizedTile<G> tile(members);
  if (warp == 0) smem.weights.init(lane, kConsumerWarps / G::kSlicedK);
  if (warp == 1) smem.tokens.init(lane, kConsumerWarps / G::kSlicedK);
  if (warp == kConsumerWarps && cute::elect_one_sync()) prefetch_weight_maps<G>(*tile.params);
  __syncthreads();

  if (warp >= kConsumerWarps) {
    if constexpr (G::kConsumerRegisters > 0) cutlass::arch::warpgroup_reg_dealloc<G::kProducerRegisters>();
    if (warp == kConsumerWarps && cute::elect_one_sync()) produce_weights(tile, smem);
    if (warp == kConsumerWarps + 1 && cute::elect_one_sync()) produce_tokens(tile, smem);
    if constexpr (G::kSplitK > 1) {
      TileSums<G>::wait_for_stores();
      TileSums<G>::wait_for_loads();
    }
  } else {
    if constexpr (G::kConsumerRegisters > 0) cutlass::arch::warpgroup_reg_alloc<G::kConsumerRegisters>();
    if (!tile.params->early_b) wait_for_previous_kernel();
    DecodingLoop<G> loop(tile, smem, warp, lane);
    wait_for_previous_kernel();
    Ending ending(tile);
    loop.run(tile);
    loop.publish();
    TileSums<G>::wait_for_stores();
    ending.finish(TileSums<G>{smem});
    TileSums<G>::wait_for_loads();
  }
}

}  // namespace ct
