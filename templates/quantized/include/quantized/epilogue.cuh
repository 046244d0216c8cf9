// The epilogue. A thread takes a quad, four neighbouring columns, in every so many of the rows. The
// splits of a tile deal the rows out among themselves.
#pragma once

#include "collective/values.cuh"
#include "quantized/sums.cuh"
#include "quantized/tile.cuh"

namespace ct {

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

// A quad whose values need no others.
template <class G, class Fusion>
struct Pointwise {
  struct Loaded {
    typename Fusion::Inputs inputs[kQuad];
  };
  struct Products {
    float own[kQuad][G::kProducts];
  };

  // Past the edge it loads the last column again, which is not used.
  __device__ __forceinline__ static void load(const QuantizedTile<G>& tile, int row, int col, Loaded& loaded) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      loaded.inputs[i] = Fusion::load(*tile.params, 0, tile.row + row, ::min(tile.col + col + i, tile.params->cols - 1));
    }
  }

  __device__ __forceinline__ static void read(const TileSums<G>& sums, int row, int col, Products& products) {
    sums.read(row, col, products.own);
  }

  __device__ __forceinline__ static void finish(
      const QuantizedTile<G>& tile, int row, int col, const Loaded& loaded, const Products& products) {
    typename Fusion::Outputs results[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) results[i] = Fusion::compute(*tile.params, products.own[i], loaded.inputs[i]);
    Fusion::store(*tile.params, tile.row + row, tile.col + col, results);
  }
};

template <class G, class Quad>
struct ByQuad {
  static constexpr int kAcross = G::kTileN / kQuad;
  static constexpr int kStride = G::kConsumers * kGroupThreads / kAcross * G::kSplitK;

  const QuantizedTile<G>& tile;
  // So many rows' loads are in flight together.
  typename Quad::Loaded loaded[G::kEpilogueRows];

  // A short kernel would feel the latency of its inputs, so it holds them through its main loop.
  __device__ __forceinline__ explicit ByQuad(const QuantizedTile<G>& tile) : tile(tile) {
    if constexpr (G::kLoadsFirst) {
      if (is_inside()) load(first_row());
    }
  }

  __device__ __forceinline__ void finish(const TileSums<G>& sums) {
    if (!is_inside()) return;
#pragma unroll 1
    for (int first = first_row(); first < tile.rows(); first += G::kEpilogueRows * kStride) {
      if (!G::kLoadsFirst || first != first_row()) load(first);
      typename Quad::Products products[G::kEpilogueRows] = {};
#pragma unroll
      for (int i = 0; i < G::kEpilogueRows; ++i) {
        if (first + i * kStride < tile.rows()) Quad::read(sums, first + i * kStride, col(), products[i]);
      }
#pragma unroll
      for (int i = 0; i < G::kEpilogueRows; ++i) {
        if (first + i * kStride < tile.rows()) Quad::finish(tile, first + i * kStride, col(), loaded[i], products[i]);
      }
    }
  }

 private:
  __device__ static int col() { return threadIdx.x % kAcross * kQuad; }
  __device__ int first_row() const { return threadIdx.x / kAcross * G::kSplitK + tile.split; }
  __device__ bool is_inside() const { return tile.col + col() < tile.params->cols && first_row() < tile.rows(); }

  __device__ __forceinline__ void load(int first) {
#pragma unroll
    for (int i = 0; i < G::kEpilogueRows; ++i) Quad::load(tile, ::min(first + i * kStride, tile.rows() - 1), col(), loaded[i]);
  }
};

}  // namespace ct
