// The layout of dynamic shared memory. `space/quantized.py` sizes it, and the kernel checks the sum.
//
// Weights and tokens have a ring each. So the weights, which come from DRAM, can run further ahead,
// and never wait for the kernel that writes the tokens.
#pragma once

#include "ct/barrier.cuh"
#include "quantized/layouts.cuh"

namespace ct {

template <int Stages>
struct Ring {
  Barrier full[Stages];   // TMA has filled the stage
  Barrier empty[Stages];  // every warp that reads it is done

  // Called by a whole warp.
  __device__ void init(int lane, int readers) {
    static_assert(Stages <= kWarpThreads);
    if (lane < Stages) {
      full[lane].init(1);
      empty[lane].init(readers);
    }
    cutlass::arch::fence_barrier_init();
  }
};

template <class G>
struct QuantizedStorage {
  // A tile's lines are its columns of each product in turn.
  static constexpr int kLines = G::kProducts * G::kTileN;
  static constexpr int kBlocks = G::kTileK / kBlockDepth;
  static constexpr int kBoxDepth = 64, kBoxRowBytes = 128;
  static constexpr int kScaleWords = G::kScaleLines ? G::kGroups * kLines : 0;
  // The padding spreads a warp's stores over all the banks.
  static constexpr int kPitch = kLines + 4;

  // A stage always goes to the same slice, which therefore sees each of its phases.
  static_assert(G::kWeightStages % G::kSlicedK == 0 && G::kTokenStages % G::kSlicedK == 0);
  static_assert(G::kSlicedK == 1 || G::kTokenDepth == G::kTileK);

  struct Stages {
    char tokens[G::kTokenStages][G::kTokenDepth / kBoxDepth][G::kTileM * kBoxRowBytes];
    char codes[G::kWeightStages][kBlocks][kLines * G::Layout::kLineBytes];
    uint32_t scales[G::kWeightStages][kScaleWords ? kScaleWords : 4];
  };

  union {
    Stages stages;
    float sums[G::kSlicedK][G::kTileM][kPitch];  // once the main loop is over
  };
  Ring<G::kWeightStages> weights;
  Ring<G::kTokenStages> tokens;
};

}  // namespace ct
