// Stands in for the main loop and for TMA. The scheduler, the printed `Fusion`, its vector and run
// inputs, its heads and its reductions are the real ones. A tensor map holds a `ct::Tensor`.
#pragma once

#include "ct/inputs.cuh"

// fp32 of (products, batch, m, n), from the test.
extern "C" {
const float* emulated_products;
}

namespace ct {

template <class T>
const Tensor<T>& as_tensor(const Tensor<T>& tensor) { return tensor; }
template <class T>
const Tensor<T>& as_tensor(const CUtensorMap& map) { return reinterpret_cast<const Tensor<T>&>(map); }

template <class G, class T, int Offset, int Head = 0>
struct EmulatedMatrix : Input<G> {
  Fragment<G> read(const CUtensorMap& map, const Place<G>& at, int chunk) const {
    return StridedMatrix<G, T, Head>().read(as_tensor<const T>(map), at, chunk);
  }
};

template <class G, class T, int Offset = 0>
struct EmulatedOutput {
  void write(const auto& target, const Place<G>& at, int chunk, const Fragment<G>& values) const {
    for (int i = 0; i < Fragment<G>::kSize; ++i) {
      const int row = at.row(chunk) + Fragment<G>::row(at.lane, i);
      const int col = at.col(chunk) + Fragment<G>::col(at.lane, i);
      if (at.inside(row, col)) as_tensor<T>(target)(at.tile.batch, row, col) = static_cast<T>(values[i]);
    }
  }
};

#define StagedMatrix EmulatedMatrix
#define TmaOutput EmulatedOutput
#define StridedOutput EmulatedOutput
#define DirectOutput EmulatedOutput

// In WGMMA's layout, as the PTX manual gives it. Past the edges it is NaN, which no mask may let in.
template <class G>
Fragment<G> accumulators(const Place<G>& at, int chunk, int product) {
  const int64_t rows = at.rows(), cols = at.cols();
  const float* matrix = emulated_products + (product * at.params().batches + at.tile.batch) * rows * cols;
  Fragment<G> result;
  for (int i = 0; i < Fragment<G>::kSize; ++i) {
    const int row = at.row(chunk) + (at.lane >> 2) + (i & 2) * 4;
    const int col = at.col(chunk) + (i >> 2) * 8 + (at.lane & 3) * 2 + (i & 1);
    result[i] = row >= rows || col >= cols ? NAN : matrix[G::kSwapped ? col * rows + row : row * cols + col];
  }
  return result;
}

template <class G>
struct EmulatedAccumulators {
  const Place<G>& place;

  float at(int product, int row_block, int index) const {
    const int chunk = row_block * (G::kTileN / G::kChunkCols) + index / Fragment<G>::kSize;
    return accumulators(place, chunk, product)[index % Fragment<G>::kSize];
  }
  static float to_float(float sum) { return sum; }
};

// Each warp takes the tiles and the chunks that it takes in the real gemm.cuh and split_k.cuh.
template <class G, class Fusion>
void gemm(const typename G::Params* members) {
  alignas(16) static char scratch[G::kScratchBytes + 16];
  const int warp = threadIdx.x / kWarpThreads, lane = threadIdx.x % kWarpThreads, group = warp / kGroupWarps;
  if (group >= G::kConsumers) return;
  const int first_row = (G::kPingPong ? 0 : group * G::kRowBlocks * 64) + warp % kGroupWarps * kChunkRows;
  Place<G> at{members, scratch, lane, warp, first_row, {}, 0, 0};
  Scheduler<G> scheduler{members};
  Fusion fusion;
  const uint32_t step = scheduler.unit_step();
  for (uint32_t unit = scheduler.first_unit() + G::kPingPong * group * step; scheduler.seek(unit); unit += (1 + G::kPingPong) * step) {
    at.tile = scheduler.tile(unit);
    fusion.for_each_input(at.params(), [&](auto& input, const auto& source) { input.fetch(source, at); });
    fusion.for_each_input(at.params(), [&](auto& input, const auto&) { input.publish(at); });
    constexpr bool kHasHeads = requires { typename Fusion::Heads; };
    EmulatedAccumulators<G> acc{at};
    if constexpr (kHasHeads) {
      if (warp % G::kSplitK != scheduler.split() || (G::kSplitK > 1 && at.row(0) >= at.rows())) continue;
      for (int chunk = 0; chunk < Place<G>::kChunks; ++chunk) fusion.sum_heads(at, chunk, acc);
    }
    const int stride = kHasHeads ? 1 : G::kSplitK;
    for (int chunk = (scheduler.split() + warp) % stride; chunk < Place<G>::kChunks; chunk += stride) {
      Fragment<G> sums[G::kProducts], results[Fusion::kOutputs];
      for (int product = 0; product < G::kProducts; ++product) sums[product] = accumulators(at, chunk, product);
      if constexpr (kHasHeads) {
        fusion.compute(at, chunk, acc, results);
      } else {
        fusion.compute(at, chunk, sums, results);
      }
      fusion.for_each_output(at.params(), [&](auto output, const auto& target, int index) {
        output.write(target, at, chunk, results[index]);
      });
    }
  }
}

}  // namespace ct
