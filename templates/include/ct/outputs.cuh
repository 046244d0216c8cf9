// The epilogue's outputs. Every lane calls `write` with its values of a chunk and, once the warp
// has synchronised, `flush`.
#pragma once

#include "ct/chunk.cuh"
#include "ct/tensor.cuh"

namespace ct {

// Through shared memory and a TMA store, which clips at the edges.
template <class G, class T, int Offset>
struct TmaOutput {
  using Buffer = ChunkBuffer<G, T, Offset, G::kOutputSlots>;

  __device__ static void write(const CUtensorMap&, const Place<G>& at, int, const Fragment<G>& values) {
    Buffer(at, at.output_slot).put(values);
  }

  __device__ static void flush(const CUtensorMap& map, const Place<G>& at, int chunk) {
    if (at.lane != 0) return;
    cute::SM90_TMA_STORE_3D::copy(&map, Buffer(at, at.output_slot).base, at.col(chunk), at.row(chunk), at.tile.batch);
  }
};

// For rows that TMA cannot address. Shared memory turns the fragments into runs along a row.
template <class G, class T, int Offset>
struct StridedOutput {
  using Buffer = ChunkBuffer<G, T, Offset, G::kOutputSlots>;
  static constexpr int kRowsAtOnce = kWarpThreads / G::kChunkCols;

  __device__ static void write(const Tensor<T>&, const Place<G>& at, int, const Fragment<G>& values) {
    Buffer(at, at.output_slot).put(values);
  }

  __device__ static void flush(const Tensor<T>& target, const Place<G>& at, int chunk) {
    const Buffer buffer(at, at.output_slot);
    const int row = at.lane / G::kChunkCols;
    const int col = at.lane % G::kChunkCols;
    T* to = &target(at.tile.batch, at.row(chunk) + row, at.col(chunk) + col);
    const int rows_left = at.col(chunk) + col < at.params().cols ? at.params().rows - at.row(chunk) - row : 0;
    T values[kChunkRows];
#pragma unroll
    for (int r = 0; r < kChunkRows; r += kRowsAtOnce) values[r] = buffer(row + r, col);
#pragma unroll
    for (int r = 0; r < kChunkRows; r += kRowsAtOnce, to += kRowsAtOnce * target.row_stride) {
      if (r < rows_left) *to = values[r];
    }
  }
};

// Straight from registers. With swapped operands the output is small and its rows are contiguous.
template <class G, class T>
struct DirectOutput {
  __device__ static void write(const Tensor<T>& target, const Place<G>& at, int chunk, const Fragment<G>& values) {
#pragma unroll
    for (int i = 0; i < Fragment<G>::kSize; ++i) {
      const int row = at.row(chunk) + Fragment<G>::row(at.lane, i);
      const int col = at.col(chunk) + Fragment<G>::col(at.lane, i);
      if (at.inside(row, col)) target(at.tile.batch, row, col) = from_float<T>(values[i]);
    }
  }

  __device__ static void flush(const Tensor<T>&, const Place<G>&, int) {}
};

}  // namespace ct
