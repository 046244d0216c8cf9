// Epilogue inputs with one row for each run of `Run` rows of the result, such as an image's gate.
#pragma once

#include "ct/inputs.cuh"

namespace ct {

// For a tile that meets at most `Runs` runs. As for a `ColumnVector`, the warpgroup loads their
// rows together before the main loop, and shares them, as fp32, at `Offset`.
template <class G, class T, int Run, int Runs, int Offset>
struct StagedRuns : Input<G> {
  static_assert(!G::kSwapped);
  static constexpr int kEach = (G::kTileN + kGroupThreads - 1) / kGroupThreads;
  T values[Runs][kEach];

  __device__ void fetch(const Tensor<const T>& source, const Place<G>& at) {
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
      const int row = ::min(at.tile.row / Run + run, (at.params().rows - 1) / Run);
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        values[run][i] = source(at.tile.batch, row, ::min(at.tile.col + column(i), at.params().cols - 1));
      }
    }
  }

  __device__ void publish(const Place<G>& at) {
    named_wait(kVectors + at.group(), kGroupThreads);  // the last tile's values have been read
#pragma unroll
    for (int run = 0; run < Runs; ++run) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if (column(i) < G::kTileN) shared(at, run)[column(i)] = static_cast<float>(values[run][i]);
      }
    }
    named_wait(kVectors + at.group(), kGroupThreads);  // this tile's have been written
  }

  __device__ Fragment<G> read(const Tensor<const T>&, const Place<G>& at, int chunk) const {
    Fragment<G> result;
#pragma unroll
    for (int i = 0; i < Fragment<G>::kSize; i += 2) {
      const int run = Runs == 1 ? 0 : (at.row(chunk) + Fragment<G>::row(at.lane, i)) / Run - at.tile.row / Run;
      const float2 pair = reinterpret_cast<float2&>(shared(at, run)[at.col_in_tile(chunk) + Fragment<G>::col(at.lane, i)]);
      result[i] = pair.x;
      result[i + 1] = pair.y;
    }
    return result;
  }

 private:
  __device__ static int column(int i) { return i * kGroupThreads + threadIdx.x % kGroupThreads; }
  __device__ static float* shared(const Place<G>& at, int run) {
    return reinterpret_cast<float*>(at.scratch + Offset) + (at.group() * Runs + run) * G::kTileN;
  }
};

// For short runs, and for swapped operands, where the runs lie along the kernel's columns. It is
// read a value at a time.
template <class G, class T, int Run>
struct StridedRuns : Input<G> {
  __device__ Fragment<G> read(const Tensor<const T>& source, const Place<G>& at, int chunk) const {
    Fragment<G> result;
#pragma unroll
    for (int i = 0; i < Fragment<G>::kSize; ++i) {
      const int row = ::min(at.row(chunk) + Fragment<G>::row(at.lane, i), at.params().rows - 1);
      const int col = ::min(at.col(chunk) + Fragment<G>::col(at.lane, i), at.params().cols - 1);
      result[i] = static_cast<float>(G::kSwapped ? source(at.tile.batch, row, col / Run) : source(at.tile.batch, row / Run, col));
    }
    return result;
  }
};

}  // namespace ct
