// Block scales. A second producer warp copies them into each stage, one for each of the tile's rows
// and columns. TMA would need them aligned and contiguous.
#pragma once

#include "ct/scheduler.cuh"
#include "ct/storage.cuh"
#include "ct/tensor.cuh"

namespace ct {

// `scales` has a row for each `Block` of the operand's `size` rows, and a column for each stage of K.
template <int Count, int Block>
__device__ __forceinline__ void copy_scales(
    float* to, const Tensor<const float>& scales, int batch, int first, int size, int k_block, int lane) {
#pragma unroll 1
  for (int i = lane; i < Count; i += kWarpThreads) {
    const float* from = &scales(batch, ::min(first + i, size - 1) / Block, k_block);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" : : "r"(cute::cast_smem_ptr_to_uint(to + i)), "l"(from) : "memory");
  }
}

template <class G>
__device__ __forceinline__ void produce_scales(const typename G::Params* params, Storage<G>& smem, int lane) {
  Scheduler<G> scheduler{params};
  RingCursor<G::kStages> cursor;
  wait_for_previous_kernel();
#pragma unroll 1
  for (uint32_t unit = scheduler.first_unit(); scheduler.seek(unit); unit += scheduler.unit_step()) {
    const Tile tile = scheduler.tile(unit);
#pragma unroll 1
    for (uint32_t block = 0; block < scheduler.k_blocks(); ++block, cursor.step()) {
      // A split's blocks past the end of K hold zeros, and take the last scale.
      const int k_block = ::min(scheduler.first_k() + block * G::kTileK, params->depth - 1u) / G::kTileK;
      float* to = smem.scales[cursor.stage];
      smem.empty[cursor.stage].wait(cursor.phase ^ 1);
      copy_scales<G::kTileM, G::kLhsBlock>(to, params->lhs_scales, tile.batch, tile.row, params->rows, k_block, lane);
      copy_scales<G::kSameColumnScales ? 1 : G::kTileN, G::kRhsBlock>(
          to + G::kTileM, params->rhs_scales, tile.batch, tile.col, params->cols, k_block, lane);
      smem.full[cursor.stage].arrive_after_copies();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace ct
