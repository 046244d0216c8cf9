// The two threads that keep the rings full. Past the end of N or K, TMA writes zeros.
#pragma once

#include "ct/operand.cuh"
#include "quantized/storage.cuh"
#include "quantized/tile.cuh"

namespace ct {

__device__ __forceinline__ void load_box(const CUtensorMap* map, Barrier& full, void* to, int2 at, uint64_t policy) {
  cute::SM90_TMA_LOAD_3D::copy(map, &full.word, policy, to, at.x, at.y, 0);
}

template <class G>
__device__ __forceinline__ void produce_weights(const QuantizedTile<G>& tile, QuantizedStorage<G>& smem) {
  using Storage = QuantizedStorage<G>;
  const auto& params = *tile.params;
  // Weights that are read only once should not drive a model's activations out of L2.
  const uint64_t policy = params.rows <= G::kTileM ? kEvictFirst : kEvictNormal;
  // With `early_b`, no kernel that may still be running writes the codes or their scales.
  if (!params.early_b) wait_for_previous_kernel();

  RingCursor<G::kWeightStages> at;
#pragma unroll 1
  for (int k = tile.first_k; k < tile.end_k; k += G::kTileK, at.step()) {
    smem.weights.empty[at.stage].wait(at.phase ^ 1);
    Barrier& full = smem.weights.full[at.stage];
    full.expect_bytes(sizeof(smem.stages.codes[0]) + Storage::kScaleWords * sizeof(uint32_t));
#pragma unroll
    for (int product = 0; product < G::kProducts; ++product) {
#pragma unroll
      for (int block = 0; block < Storage::kBlocks; ++block) {
        char* to = smem.stages.codes[at.stage][block] + product * G::kTileN * G::Layout::kLineBytes;
        load_box(&params.codes0 + product, full, to, G::Layout::coordinates(tile.col, k + block * kBlockDepth), policy);
      }
      if constexpr (G::kScaleLines > 0) {
#pragma unroll
        for (int line = 0; line < G::kTileN; line += G::kScaleLines) {
          uint32_t* to = smem.stages.scales[at.stage] + (product * G::kTileN + line) * G::kGroups;
          load_box(&params.scales0 + product, full, to, {2 * (tile.col + line), k / G::kGroup}, policy);
        }
      }
    }
  }
}

// The last rows have a map of their own, with a shorter box. What then stays in the stage reaches
// only sums that are never stored.
template <class G>
__device__ __forceinline__ void produce_tokens(const QuantizedTile<G>& tile, QuantizedStorage<G>& smem) {
  using Storage = QuantizedStorage<G>;
  constexpr int kBoxes = G::kTokenDepth / Storage::kBoxDepth;
  const CUtensorMap* map = tile.rows() < G::kTileM ? &tile.params->a_edge : &tile.params->a;
  const uint32_t bytes = kBoxes * tile.rows() * Storage::kBoxRowBytes;
  cute::prefetch_tma_descriptor(map);
  wait_for_previous_kernel();
  let_next_kernel_start();

  RingCursor<G::kTokenStages> at;
#pragma unroll 1
  for (int k = tile.first_k; k < tile.end_k; k += G::kTokenDepth, at.step()) {
    smem.tokens.empty[at.stage].wait(at.phase ^ 1);
    Barrier& full = smem.tokens.full[at.stage];
    full.expect_bytes(bytes);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      load_box(map, full, smem.stages.tokens[at.stage][box], {k + box * Storage::kBoxDepth, tile.row}, kEvictNormal);
    }
  }
}

template <class G>
__device__ __forceinline__ void prefetch_weight_maps(const typename G::Params& params) {
#pragma unroll
  for (int product = 0; product < G::kProducts; ++product) {
    cute::prefetch_tma_descriptor(&params.codes0 + product);
    if constexpr (G::kScaleLines > 0) cute::prefetch_tma_descriptor(&params.scales0 + product);
  }
}

}  // namespace ct
