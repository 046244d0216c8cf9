// A pointwise epilogue. A thread takes four neighbouring columns, in every so many of the rows. The
// splits of a tile deal the rows out among themselves.
#pragma once

#include "collective/values.cuh"
#include "quantized/sums.cuh"
#include "quantized/tile.cuh"

namespace ct {

constexpr int kQuad = 4;

// Stores the first `count` values, with one instruction where the tensor allows it.
template <class T>
__device__ __forceinline__ void store_quad(const Tensor<T>& tensor, int row, int col, int count, const float (&values)[kQuad]) {
  struct alignas(kQuad * sizeof(T) < 16 ? kQuad * sizeof(T) : 16) Stored {
    T each[kQuad];
  } stored;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) stored.each[i] = convert<T>(values[i]);
  T* to = &tensor(0, row, col);
  if (count >= kQuad && tensor.col_stride == 1 && reinterpret_cast<uintptr_t>(to) % alignof(Stored) == 0) {
    *reinterpret_cast<Stored*>(to) = stored;
  } else {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (i < count) to[i * tensor.col_stride] = stored.each[i];
    }
  }
}

template <class G, class Fusion>
struct ByQuad {
  static constexpr int kAcross = G::kTileN / kQuad;
  static constexpr int kStride = G::kConsumers * kGroupThreads / kAcross * G::kSplitK;
  static constexpr int kOwnRows = (G::kTileM + kStride - 1) / kStride;
  // The rows whose inputs are loaded together.
  static constexpr int kBatch = kOwnRows < G::kEpilogueRows ? kOwnRows : G::kEpilogueRows;
  // A short kernel would feel their latency, and has registers to hold them through its main loop.
  static constexpr bool kLoadsFirst = G::kTileM <= 16 && kOwnRows <= 2;

  const QuantizedTile<G>& tile;
  typename Fusion::Inputs inputs[kBatch][kQuad];

  __device__ __forceinline__ explicit ByQuad(const QuantizedTile<G>& tile) : tile(tile) {
    if constexpr (kLoadsFirst) load(first_row());
  }

  __device__ __forceinline__ void finish(const TileSums<G>& sums) {
    const auto& params = *tile.params;
    const int count = params.cols - tile.col - col();
    if (count <= 0) return;
#pragma unroll 1
    for (int first = first_row(); first < tile.rows(); first += kBatch * kStride) {
      if (!kLoadsFirst || first != first_row()) load(first);
      float totals[kBatch][G::kProducts][kQuad] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * kStride;
#pragma unroll
        for (int product = 0; product < G::kProducts; ++product) {
          if (row < tile.rows()) sums.read(row, product, col(), totals[i][product]);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        typename Fusion::Outputs results[kQuad];
#pragma unroll
        for (int j = 0; j < kQuad; ++j) {
          const float products[] = {totals[i][0][j], totals[i][G::kProducts - 1][j]};
          results[j] = Fusion::compute(params, products, inputs[i][j]);
        }
        const int row = first + i * kStride;
        if (row < tile.rows()) Fusion::store(params, tile.row + row, tile.col + col(), count, results);
      }
    }
  }

 private:
  __device__ static int col() { return threadIdx.x % kAcross * kQuad; }
  __device__ int first_row() const { return threadIdx.x / kAcross * G::kSplitK + tile.split; }
  __device__ int inside(int row) const { return ::min(row, tile.rows() - 1); }

  // Past an edge it loads the last value again, which is not used.
  __device__ __forceinline__ void load(int first) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        const int column = ::min(tile.col + col() + j, tile.params->cols - 1);
        inputs[i][j] = Fusion::load(*tile.params, 0, tile.row + inside(first + i * kStride), column);
      }
    }
  }
};

}  // namespace ct
