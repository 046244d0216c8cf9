// Drives a printed epilogue over a warp's chunks.
#pragma once

#include <type_traits>

#include "ct/inputs.cuh"
#include "ct/interleaved.cuh"
#include "ct/mainloop.cuh"
#include "ct/math.cuh"
#include "ct/outputs.cuh"

namespace ct {

template <class Fusion, class = void>
constexpr bool kHasHeads = false;
template <class Fusion>
constexpr bool kHasHeads<Fusion, std::void_t<typename Fusion::Heads>> = true;

// `Fusion` is the printed part: it names the inputs and outputs, and computes a chunk.
template <class G, class Fusion>
struct Epilogue {
  static constexpr int kChunks = Place<G>::kChunks;
  static constexpr int kSlots = G::kInputSlots;
  static constexpr bool kStagesInputs = Fusion::kStagedBytes > 0;
  // WGMMA keeps shared memory busy, so a chunk's writes get the next one's arithmetic to land in.
  static constexpr bool kFlushesLate = G::kOutputSlots > 1 && !kStagesInputs;

  Place<G> at;
  Barrier* loaded;
  uint32_t loaded_phases = 0;  // one bit a slot
  Fusion fusion;

  __device__ Epilogue(const typename G::Params* members, Storage<G>& smem, int warp, int lane, int first_row)
      : at{members, smem.scratch, lane, warp, first_row + warp % kGroupWarps * kChunkRows, {}, 0, 0},
        loaded(smem.loaded[warp]) {}

  // A map's first use would otherwise wait for it to come from memory.
  __device__ __forceinline__ void prefetch_maps() {
    const auto prefetch = [](auto&&, const auto& argument, auto...) {
      if constexpr (cute::is_same_v<decltype(argument), const CUtensorMap&>) cute::prefetch_tma_descriptor(&argument);
    };
#pragma unroll
    for (int member = 0; member < G::kMembers; ++member) {
      fusion.for_each_input(at.members[member], prefetch);
      fusion.for_each_output(at.members[member], prefetch);
    }
  }

  // A head's columns must meet in one warp, so under split-K each split finishes whole warps' rows.
  __device__ bool finishes_heads() const {
    return G::kSplitK == 1 || (at.warp % G::kSplitK == Scheduler<G>::split() && at.row(0) < at.rows());
  }

  // Before the main loop, which then hides the latency of these loads.
  __device__ __forceinline__ void begin(const Tile& tile) {
    at.tile = tile;
#pragma unroll
    for (int chunk = 0; chunk < kSlots && finishes_heads(); ++chunk) stage(chunk);
    fusion.for_each_input(at.params(), [&](auto& input, const auto& source) { input.fetch(source, at); });
  }

  __device__ __forceinline__ void publish() {
    fusion.for_each_input(at.params(), [&](auto& input, const auto&) { input.publish(at); });
  }

  // After `publish`. Unrolled, the selection below costs nothing. A long epilogue stays a loop, to
  // bound the compile time and the code size, and pays one move a value.
  __device__ __forceinline__ void run(Accumulators<G>& acc) {
    if constexpr (kHasHeads<Fusion>) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) fusion.sum_heads(at, chunk, acc);
    }
#pragma unroll(G::kUnrollChunks ? kChunks : 1)
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Fragment<G> results[Fusion::kOutputs];
      if constexpr (kHasHeads<Fusion>) {
        compute(chunk, acc, results);
      } else {
        Fragment<G> sums[G::kProducts];
        select<0, kChunks>(acc, chunk, sums);
        if constexpr (G::kInterleaved) separate_products<G>(sums, at.lane);
        compute(chunk, sums, results);
      }
      if (kFlushesLate && chunk > 0) flush(chunk - 1);
      write(chunk, results);
      if (!kFlushesLate) flush(chunk);
    }
    if (kFlushesLate) flush(kChunks - 1);
  }

  // Computes and stores one chunk.
  __device__ __forceinline__ void finish(int chunk, const Fragment<G> (&sums)[G::kProducts]) {
    Fragment<G> results[Fusion::kOutputs];
    compute(chunk, sums, results);
    write(chunk, results);
    flush(chunk);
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

  template <class Sums>
  __device__ __forceinline__ void compute(int chunk, Sums& sums, Fragment<G>* results) {
    if constexpr (kStagesInputs) {
      at.input_slot = chunk % kSlots;
      loaded[at.input_slot].wait(loaded_phases >> at.input_slot & 1);
      loaded_phases ^= 1 << at.input_slot;
    }
    fusion.compute(at, chunk, sums, results);
  }

  __device__ __forceinline__ void write(int chunk, const Fragment<G>* results) {
    // The store that last used this slot has read it.
    if constexpr (G::kTmaStores) {
      if (at.lane == 0) cute::tma_store_wait<G::kOutputSlots - 1>();
    }
    sync_warp();
    fusion.for_each_output(at.params(), [&](auto output, const auto& target, int index) {
      output.write(target, at, chunk, results[index]);
    });
    // The results are out, so every lane has read the inputs' slot.
    if constexpr (kStagesInputs) sync_warp();
    stage(chunk + kSlots);
  }

  __device__ __forceinline__ void flush(int chunk) {
    if constexpr (G::kTmaStores) cute::tma_store_fence();
    sync_warp();
    fusion.for_each_output(at.params(), [&](auto output, const auto& target, int) { output.flush(target, at, chunk); });
    if constexpr (G::kTmaStores) {
      if (at.lane == 0) cute::tma_store_arrive();
    }
    at.output_slot = (at.output_slot + 1) % G::kOutputSlots;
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
          const int block = Place<G>::row_block(First), col = Place<G>::col_in_tile(First);
          sums[product][i] = acc.to_float(
              G::kInterleaved ? acc.at(0, block, col + product * Fragment<G>::kSize + i) : acc.at(product, block, col / 2 + i));
        }
      }
      if constexpr (!G::kUnrollChunks) asm volatile("");  // keeps the branches from becoming selects
    }
  }
};

}  // namespace ct
