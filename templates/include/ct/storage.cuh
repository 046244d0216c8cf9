// The layout of dynamic shared memory. `space/sm90.py` sizes it, and the kernel checks the sum.
#pragma once

#include "ct/barrier.cuh"

namespace ct {

template <class G>
struct Storage {
  static constexpr int kStageBytes = G::Lhs::kBytes + G::Rhs::kBytes;
  static constexpr int kConsumerWarps = G::kConsumers * kGroupWarps;

  char stages[G::kStages][kStageBytes];
  // Padded, since a kernel may need neither. The scales are those of each row, then of each column.
  char scratch[G::kScratchBytes + 16];
  float scales[G::kScaled ? G::kStages : 1][G::kScaled ? G::kTileM + G::kTileN : 2];

  Barrier full[G::kStages];                       // TMA has filled the stage
  Barrier empty[G::kStages];                      // every warp that reads it, in the cluster, is done
  Barrier loaded[kConsumerWarps][G::kInputSlots]; // a warp's chunk of the matrix inputs has arrived

  __device__ char* lhs(uint32_t stage) { return stages[stage]; }
  __device__ char* rhs(uint32_t stage) { return stages[stage] + G::Lhs::kBytes; }

  // Called by one thread of each consumer warp. The hardware sets barriers up one at a time for
  // each warp, and the first load waits for them all.
  __device__ void init_barriers(int warp, bool stages_inputs) {
    constexpr int kReaders = (G::kPingPong ? 1 : G::kConsumers) * kGroupWarps * G::kSharers;
#pragma unroll
    for (int first = 0; first < G::kStages; first += kConsumerWarps) {
      if (first + warp < G::kStages) {
        full[first + warp].init(1 + G::kScaled * kWarpThreads + G::kGathers * kGroupThreads);
        empty[first + warp].init(kReaders);
      }
    }
#pragma unroll
    for (int slot = 0; slot < G::kInputSlots * stages_inputs; ++slot) loaded[warp][slot].init(1);
    cutlass::arch::fence_barrier_init();
  }
};

}  // namespace ct
