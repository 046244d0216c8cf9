// The epilogue's extra inputs. Each kind starts its loads before the main loop (`fetch`), makes
// them visible after it (`publish`), and then hands out one chunk at a time (`read`).
#pragma once

#include "ct/chunk.cuh"
#include "ct/operand.cuh"
#include "ct/tensor.cuh"

namespace ct {

template <class G>
struct Input {
  static constexpr int kStagedBytes = 0;
  template <class Source>
  __device__ void fetch(const Source&, const Place<G>&) {}
  __device__ void publish(const Place<G>&) {}
  template <class Source>
  __device__ void stage(const Source&, const Place<G>&, int, int, Barrier&) {}
};

template <class G>
__device__ __forceinline__ Fragment<G> filled(float value) {
  Fragment<G> result;
#pragma unroll
  for (int i = 0; i < Fragment<G>::kSize; ++i) result[i] = value;
  return result;
}

// The column of an input that a column of the tile reads. Those past the edge repeat the last one.
template <int Head, class G>
__device__ __forceinline__ int source_column(const Place<G>& at, int col_in_tile) {
  if constexpr (Head > 0) {
    return col_in_tile % Head;
  } else {
    return ::min(at.tile.col + col_in_tile, at.params().cols - 1);
  }
}

// A number passed with the launch.
template <class G>
struct Number : Input<G> {
  __device__ Fragment<G> read(float value, const Place<G>&, int) const { return filled<G>(value); }
};

// One value in device memory.
template <class G, class T>
struct Scalar : Input<G> {
  T value;

  __device__ void fetch(const Tensor<const T>& source, const Place<G>& at) { value = source(at.tile.batch, 0, 0); }
  __device__ Fragment<G> read(const Tensor<const T>&, const Place<G>&, int) const {
    return filled<G>(static_cast<float>(value));
  }
};

// One value a row, held in registers. Rows past the edge repeat the last one, and are never stored.
template <class G, class T>
struct RowVector : Input<G> {
  T values[G::kRowBlocks][2];

  __device__ void fetch(const Tensor<const T>& source, const Place<G>& at) {
#pragma unroll
    for (int block = 0; block < G::kRowBlocks; ++block) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = at.row(0) + block * 64 + Fragment<G>::row(at.lane, 2 * half);
        values[block][half] = source(at.tile.batch, ::min(row, at.params().rows - 1), 0);
      }
    }
  }

  __device__ Fragment<G> read(const Tensor<const T>&, const Place<G>& at, int chunk) const {
    Fragment<G> result;
#pragma unroll
    for (int block = 0; block < G::kRowBlocks; ++block) {
      if (block == 0 || block == at.row_block(chunk)) {
#pragma unroll
        for (int i = 0; i < Fragment<G>::kSize; ++i) result[i] = static_cast<float>(values[block][i / 2 % 2]);
      }
    }
    return result;
  }
};

// One value a column. The warpgroup loads it together and shares it, as fp32, at `Offset`.
// Here and below, an input with a `Head` has that many columns, which every head of a tile reads.
template <class G, class T, int Offset, int Head = 0>
struct ColumnVector : Input<G> {
  static constexpr int kEach = (G::kTileN + kGroupThreads - 1) / kGroupThreads;
  T values[kEach];

  __device__ void fetch(const Tensor<const T>& source, const Place<G>& at) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      values[i] = source(at.tile.batch, 0, source_column<Head>(at, column(i)));
    }
  }

  __device__ void publish(const Place<G>& at) {
    named_wait(kVectors + at.group(), kGroupThreads);  // the last tile's values have been read
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (column(i) < G::kTileN) shared(at)[column(i)] = static_cast<float>(values[i]);
    }
    named_wait(kVectors + at.group(), kGroupThreads);  // this tile's have been written
  }

  __device__ Fragment<G> read(const Tensor<const T>&, const Place<G>& at, int chunk) const {
    Fragment<G> result;
#pragma unroll
    for (int i = 0; i < Fragment<G>::kSize; i += 4) {
      const float2 pair = reinterpret_cast<float2&>(shared(at)[at.col_in_tile(chunk) + Fragment<G>::col(at.lane, i)]);
      result[i] = result[i + 2] = pair.x;
      result[i + 1] = result[i + 3] = pair.y;
    }
    return result;
  }

  __device__ static float* shared(const Place<G>& at) {
    return reinterpret_cast<float*>(at.scratch + Offset) + at.group() * G::kTileN;
  }

 private:
  __device__ static int column(int i) { return i * kGroupThreads + threadIdx.x % kGroupThreads; }
};

// A whole matrix that TMA loads a few chunks ahead of their use.
template <class G, class T, int Offset, int Head = 0>
struct StagedMatrix : Input<G> {
  using Buffer = ChunkBuffer<G, T, Offset, G::kInputSlots>;
  static constexpr int kStagedBytes = Buffer::kBytes;

  __device__ void stage(const CUtensorMap& map, const Place<G>& at, int chunk, int slot, Barrier& loaded) {
    const int col = Head ? source_column<Head>(at, at.col_in_tile(chunk)) : at.col(chunk);
    cute::SM90_TMA_LOAD_3D::copy(&map, &loaded.word, kEvictNormal, Buffer(at, slot).base, col, at.row(chunk), at.tile.batch);
  }

  __device__ Fragment<G> read(const CUtensorMap&, const Place<G>& at, int) const {
    return Buffer(at, at.input_slot).get();
  }
};

// A whole matrix with any strides, read a value at a time.
template <class G, class T, int Head = 0>
struct StridedMatrix : Input<G> {
  __device__ Fragment<G> read(const Tensor<const T>& source, const Place<G>& at, int chunk) const {
    Fragment<G> result;
#pragma unroll
    for (int i = 0; i < Fragment<G>::kSize; ++i) {
      const int row = ::min(at.row(chunk) + Fragment<G>::row(at.lane, i), at.params().rows - 1);
      const int col = source_column<Head>(at, at.col_in_tile(chunk) + Fragment<G>::col(at.lane, i));
      result[i] = static_cast<float>(source(at.tile.batch, row, col));
    }
    return result;
  }
};

}  // namespace ct
