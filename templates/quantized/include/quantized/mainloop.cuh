// The main loop. The weights are WGMMA's A, which a thread decodes into its own registers, and the
// tokens are its B. One batch of WGMMAs runs while the next is decoded.
#pragma once

#include "ct/operand.cuh"
#include "ct/wgmma.cuh"
#include "quantized/scales.cuh"
#include "quantized/storage.cuh"
#include "quantized/tile.cuh"

namespace ct {

template <class G>
struct DecodingLoop {
  using Storage = QuantizedStorage<G>;
  using Tokens = Operand</*Rows*/ G::kTileM, /*Parts*/ 1, /*Panel*/ 0, /*Sharers*/ 1>;
  static constexpr int kStepDepth = 16;
  static constexpr int kSteps = G::kBatchDepth / kStepDepth;
  // A thread has two lines in each block of 64.
  static constexpr int kOwnLines = 2 * G::kLineBlocks;
  static constexpr int kSliceWarps = G::kConsumers / G::kSlicedK * kGroupWarps;
  using Fragments = uint32_t[G::kLineBlocks][4 * kSteps];

  Storage& smem;
  // The warp is counted within its slice.
  const uint32_t slice;
  const int warp, lane;
  const uint32_t smem_address;
  typename G::Layout layouts[kOwnLines];
  typename G::Scales scales[kOwnLines];
  float sums[G::kLineBlocks][G::kTileM / 2] = {};

  __device__ __forceinline__ DecodingLoop(const QuantizedTile<G>& tile, Storage& smem, int warp, int lane)
      : smem(smem),
        slice(G::kSlicedK > 1 ? static_cast<uint32_t>(warp) / kSliceWarps : 0),
        warp(warp - slice * kSliceWarps),
        lane(lane),
        smem_address(held(cute::cast_smem_ptr_to_uint(&smem))) {
#pragma unroll
    for (int own = 0; own < kOwnLines; ++own) {
      const int col = ::min(tile.col + line(own) % G::kTileN, tile.params->cols - 1);
      layouts[own].init(line(own), lane);
      scales[own].init(*tile.params, line(own) / G::kTileN, line(own), col, tile.first_k + slice * G::kTileK);
    }
  }

  __device__ __forceinline__ void run(const QuantizedTile<G>& tile) {
    const uint64_t first_box = Tokens::descriptor(smem.stages.tokens[0][0]);
    const int depth = tile.params->depth;
    RingCursor<G::kWeightStages / G::kSlicedK> weights;
    RingCursor<G::kTokenStages / G::kSlicedK> tokens;
    uint32_t read_before = 0;  // the stage of tokens before the one in hand
    const int first_k = held(tile.first_k + slice * G::kTileK), end_k = held(tile.end_k);
#pragma unroll 1
    for (int k = first_k; k < end_k; k += G::kSlicedK * G::kTileK, weights.step()) {
#pragma unroll
      for (auto& each : scales) each.begin(k, depth);
      smem.weights.full[stage(weights)].wait(weights.phase);
#pragma unroll
      for (int first = 0; first < G::kTileK; first += G::kBatchDepth) {
        const bool opens_tokens = first % G::kTokenDepth == 0;
        Fragments fragments;
        decode(stage(weights), first, fragments);
        if (opens_tokens) smem.tokens.full[stage(tokens)].wait(tokens.phase);
        multiply(fragments, Tokens::advance(first_box, stage(tokens) * sizeof(smem.stages.tokens[0])), first % G::kTokenDepth);
        if (first + G::kBatchDepth == G::kTileK) release(smem.weights.empty[stage(weights)]);
        wait_for_wgmmas<1>();
        if (opens_tokens && (first > 0 || k > first_k)) release(smem.tokens.empty[read_before]);
        if ((first + G::kBatchDepth) % G::kTokenDepth == 0) {
          read_before = stage(tokens);
          tokens.step();
        }
      }
    }
    wait_for_wgmmas<0>();
#pragma unroll
    for (auto& block : sums) pin(block);
  }

  // Writes the sums over the stages, a token to a row.
  __device__ __forceinline__ void publish() const {
    named_wait(kConsumers, G::kConsumers * kGroupThreads);
#pragma unroll
    for (int own = 0; own < kOwnLines; ++own) {
      float* first = &smem.sums[slice][lane % 4 * 2][line(own)];
#pragma unroll
      for (int i = 0; i < G::kTileM / 4; ++i) {
        first[(i / 2 * 8 + i % 2) * Storage::kPitch] = sums[own / 2][i / 2 * 4 + own % 2 * 2 + i % 2];
      }
    }
  }

 private:
  // ptxas would rather work a value out again in each round than keep it. It cannot repeat a shuffle.
  __device__ static uint32_t held(uint32_t value) { return __shfl_sync(~0u, value, 0); }

  // A slice reads one stage in every `kSlicedK` of a ring, and its cursor counts only those.
  template <int Stages>
  __device__ uint32_t stage(const RingCursor<Stages>& cursor) const {
    return cursor.stage * G::kSlicedK + slice;
  }

  __device__ int line(int own) const {
    return (warp / kGroupWarps * G::kLineBlocks + own / 2) * 64 + warp % kGroupWarps * 16 + own % 2 * 8 + lane / 4;
  }

  __device__ void release(Barrier& empty) const {
    const uint32_t address = smem_address + (reinterpret_cast<char*>(&empty) - reinterpret_cast<char*>(&smem));
    if (lane == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address) : "memory");
  }

  // The batch that starts `first` values into the stage.
  __device__ __forceinline__ void decode(uint32_t stage, int first, Fragments& fragments) {
    constexpr int kGroupDepth = G::kTileK / G::kGroups;
#pragma unroll
    for (int chunk = 0; chunk < G::kBatchDepth / kChunkDepth; ++chunk) {
      const int k = first + chunk * kChunkDepth;
#pragma unroll
      for (int own = 0; own < kOwnLines; ++own) {
        uint32_t codes[kChunkPairs];
        layouts[own].read(smem.stages.codes[stage][k / kBlockDepth], k % kBlockDepth / kChunkDepth, codes);
        if (k % kGroupDepth == 0) scales[own].select(smem.stages.scales[stage], k / kGroupDepth);
#pragma unroll
        for (int i = 0; i < kChunkPairs; ++i) fragments[own / 2][2 * (chunk * kChunkPairs + i) + own % 2] = scales[own].weights(codes[i]);
      }
    }
#pragma unroll
    for (auto& block : fragments) pin(block);
  }

  __device__ __forceinline__ void multiply(const Fragments& fragments, uint64_t stage, int first) {
    begin_wgmmas();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int k = first + step * kStepDepth;
      const uint64_t b = Tokens::advance(stage, k / Storage::kBoxDepth * Tokens::kBytes, k % Storage::kBoxDepth / kStepDepth);
#pragma unroll
      for (int block = 0; block < G::kLineBlocks; ++block) G::mma(sums[block], &fragments[block][4 * step], b);
    }
    commit_wgmmas();
  }
};

}  // namespace ct
