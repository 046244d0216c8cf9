// Drives a printed epilogue over a warp's chunks.
#pragma once

#include "ct/inputs.cuh"
#include "ct/mainloop.cuh"
#include "ct/math.cuh"
#include "ct/outputs.cuh"

namespace ct {

// `Fusion` is the printed part: it names the inputs and outputs, and computes a chunk.
template <class G, class Fusion>
struct Epilogue {
  static constexpr int kChunks = Place<G>::kChunks;
  static constexpr int kSlots = G::kInputSlots;
  static constexpr bool kStagesInputs = Fusion::kStagedBytes > 0;

  Place<G> at;
  Barrier* loaded;
  uint32_t loaded_phases = 0;  // one bit a slot
  Fusion fusion;

  __device__ Epilogue(const typename G::Params* members, Storage<G>& smem, int warp, int lane, int first_row)
      : at{members, smem.scratch, lane, warp, first_row + warp % kGroupWarps * kChunkRows, {}, 0, 0},
        loaded(smem.loaded[warp]) {}

  // Before the main loop, which then hides the latency of these loads.
  __device__ __forceinline__ void begin(const Tile& tile) {
    at.tile = tile;
#pragma unroll
    for (int chunk = 0; chunk < kSlots; ++chunk) stage(chunk);
    fusion.for_each_input(at.params(), [&](auto& input, const auto& source) { input.fetch(source, at); });
  }

  __device__ __forceinline__ void publish() {
    fusion.for_each_input(at.params(), [&](auto& input, const auto&) { input.publish(at); });
  }

  // Unrolled, the selection below costs nothing. A long epilogue stays a loop, to bound the
  // compile time and the code size, and pays one move a value.
  __device__ __forceinline__ void run(Accumulators<G>& acc) {
    publish();
#pragma unroll(G::kUnrollChunks ? kChunks : 1)
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Fragment<G> sums[G::kProducts];
      select<0, kChunks>(acc, chunk, sums);
      finish(chunk, sums);
    }
  }

  // Computes and stores one chunk.
  __device__ __forceinline__ void finish(int chunk, const Fragment<G> (&sums)[G::kProducts]) {
    if constexpr (kStagesInputs) {
      at.input_slot = chunk % kSlots;
      loaded[at.input_slot].wait(loaded_phases >> at.input_slot & 1);
      loaded_phases ^= 1 << at.input_slot;
    }
    Fragment<G> results[Fusion::kOutputs];
    fusion.compute(at, chunk, sums, results);

    // The store that last used this slot has read it.
    if constexpr (G::kTmaStores) {
      if (at.lane == 0) cute::tma_store_wait<G::kOutputSlots - 1>();
    }
    sync_warp();
    fusion.for_each_output(at.params(), [&](auto output, const auto& target, int index) {
      output.write(target, at, chunk, results[index]);
    });
    if constexpr (G::kTmaStores) cute::tma_store_fence();
    sync_warp();
    fusion.for_each_output(at.params(), [&](auto output, const auto& target, int) { output.flush(target, at, chunk); });
    if constexpr (G::kTmaStores) {
      if (at.lane == 0) cute::tma_store_arrive();
    }
    at.output_slot = (at.output_slot + 1) % G::kOutputSlots;
    stage(chunk + kSlots);
  }

  // Shared memory must outlive the stores that read it.
  __device__ void drain() {
    if constexpr (G::kTmaStores) {
      if (at.lane == 0) cute::tma_store_wait<0>();
    }
  }

 private:
  __device__ static void sync_warp() {
    asm volatile("" ::: "memory");
    __syncwarp();
  }

  __device__ __forceinline__ void stage(int chunk) {
    if constexpr (kStagesInputs) {
      if (chunk >= kChunks || at.lane != 0) return;
      const int slot = chunk % kSlots;
      loaded[slot].expect_bytes(Fusion::kStagedBytes);
      fusion.for_each_input(
          at.params(), [&](auto& input, const auto& source) { input.stage(source, at, chunk, slot, loaded[slot]); });
    }
  }

  // Registers cannot be indexed, so a binary search of branches finds the chunk's sums.
  template <int First, int Last>
  __device__ __forceinline__ static void select(Accumulators<G>& acc, int chunk, Fragment<G> (&sums)[G::kProducts]) {
    if constexpr (Last - First > 1) {
      constexpr int kMiddle = (First + Last) / 2;
      if (chunk < kMiddle) {
        select<First, kMiddle>(acc, chunk, sums);
      } else {
        select<kMiddle, Last>(acc, chunk, sums);
      }
    } else {
#pragma unroll
      for (int product = 0; product < G::kProducts; ++product) {
#pragma unroll
        for (int i = 0; i < Fragment<G>::kSize; ++i) {
          sums[product][i] = acc.to_float(acc.at(product, Place<G>::row_block(First), Place<G>::col_in_tile(First) / 2 + i));
        }
      }
      if constexpr (!G::kUnrollChunks) asm volatile("");  // keeps the branches from becoming selects
    }
  }
};

}  // namespace ct
