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

  __device__ static Buffer buffer(const Place<G>& at) { return {at, at.output_slot}; }

  __device__ static void write(const CUtensorMap&, const Place<G>& at, int, const Fragment<G>& values) {
    buffer(at).put(values);
  }

  __device__ static void flush(const CUtensorMap& map, const Place<G>& at, int chunk) {
    if (at.lane != 0) return;
    cute::SM90_TMA_STORE_3D::copy(&map, buffer(at).base, at.col(chunk), at.row(chunk), at.tile.batch);
  }
};

// The same for a grouped GEMM. TMA cannot clip at the end of a group, so plain stores take that chunk.
template <class G, class T, int Offset>
struct GroupOutput {
  using Whole = TmaOutput<G, T, Offset>;
  static constexpr int kSegmentCols = sizeof(uint4) / sizeof(T);
  static constexpr int kSegments = G::kChunkCols / kSegmentCols;

  const Tensor<T>& target;

  __device__ static void write(const CUtensorMap& map, const Place<G>& at, int chunk, const Fragment<G>& values) {
    Whole::write(map, at, chunk, values);
  }

  __device__ void flush(const CUtensorMap& map, const Place<G>& at, int chunk) const {
    const int rows = at.rows() - at.row(chunk);
    if (rows >= kChunkRows) return Whole::flush(map, at, chunk);
    const int col = at.lane % kSegments * kSegmentCols;
    if (at.col(chunk) + col >= at.cols()) return;
#pragma unroll 1
    for (int row = at.lane / kSegments; row < rows; row += kWarpThreads / kSegments) {
      reinterpret_cast<uint4&>(target.row(0, at.row(chunk) + row)[at.col(chunk) + col]) =
          reinterpret_cast<uint4&>(Whole::buffer(at)(row, col));
    }
  }
};

// For rows that TMA cannot address. Each row is cut where its own address is a multiple of 16
// bytes, and stored in such segments. A segment may begin in the chunk before, whose last values
// wait in the buffer's margin. The ends of the warp's span of columns go a value at a time.
template <class G, class T, int Offset>
struct StridedOutput {
  static constexpr int kSegmentBytes = 16;
  static constexpr int kSegmentCols = kSegmentBytes / sizeof(T);
  using Buffer = ChunkBuffer<G, T, Offset, 1, kSegmentBytes>;

  __device__ static void write(const Tensor<T>&, const Place<G>& at, int chunk, const Fragment<G>& values) {
    const Buffer buffer(at, 0);
    if (G::kSplitK == 1 && at.col_in_tile(chunk) > 0) {
      if (at.lane < kChunkRows) {
        reinterpret_cast<uint4&>(buffer(at.lane, -kSegmentCols)) =
            reinterpret_cast<uint4&>(buffer(at.lane, G::kChunkCols - kSegmentCols));
      }
      __syncwarp();
    }
    buffer.put(values);
  }

  // Columns count from the chunk's first, and the span is [begin, end).
  __device__ static void flush(const Tensor<T>& target, const Place<G>& at, int chunk) {
    // Under split-K a warp's chunks are not neighbours, so each is a span of its own.
    const int begin = G::kSplitK > 1 ? 0 : -at.col_in_tile(chunk);
    const int end = ::min(begin + (G::kSplitK > 1 ? G::kChunkCols : G::kTileN), at.cols() - at.col(chunk));
    const bool is_dense = target.col_stride == 1;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      store_segments(target, at, chunk, at.lane / kRowLanes * kTurns + turn, begin, is_dense ? end : -kSegmentCols);
    }
    if (!is_dense) {
#pragma unroll 1
      for (int col = 0; col < G::kChunkCols; col += kSegmentCols) store_values(target, at, chunk, col, end, target.col_stride);
    } else if (end > 0) {
      if (begin == 0) store_values(target, at, chunk, 0, end, 1);
      if (end <= G::kChunkCols) store_values(target, at, chunk, ::max(begin, end - kSegmentCols), end, 1);
    }
  }

 private:
  // Shared memory is what limits this. With an odd stride, rows two apart start in different
  // banks, so four such rows go at once, or eight neighbours if they are short.
  static constexpr int kSegments = G::kChunkCols / kSegmentCols;
  static constexpr int kRowLanes = kSegments > 4 ? kSegments : 4;
  static constexpr int kTurns = kRowLanes / 4;

  // One segment of this row, and one of the row eight below, which is cut alike unless its values are bytes.
  __device__ __forceinline__ static void store_segments(
      const Tensor<T>& target, const Place<G>& at, int chunk, int first_row, int begin, int end) {
#pragma unroll
    for (int down = 0; down < kChunkRows; down += 8) {
      const int like = first_row + down % kSegmentCols;
      const uint64_t start = reinterpret_cast<uint64_t>(target.row(at.tile.batch, at.row(0) + like) + at.tile.col);
      const int byte = at.lane % kSegments * kSegmentBytes - static_cast<int>(start % kSegmentBytes);
      const int col = byte / static_cast<int>(sizeof(T));
      const int row = first_row + down;
      const int64_t offset = (at.row_block(chunk) * 64 + row - like) * target.row_stride + at.col_in_tile(chunk);
      // Five words hold a segment. Those that end with its last byte are all within the buffer's row.
      const uint32_t* words = reinterpret_cast<const uint32_t*>(&Buffer(at, 0)(row, 0)) + ((byte - 1) >> 2);
      const auto word = [&](int i) { return __funnelshift_rc(words[i], words[i + 1], 8 * ((byte - 1) & 3) + 8); };
      const bool is_whole = at.row(chunk) + row < at.rows() && col >= begin && col + kSegmentCols <= end;
      store_if(is_whole, start + byte + offset * sizeof(T), {word(0), word(1), word(2), word(3)});
    }
  }

  // A branch here would keep each segment's loads from overlapping the next one's.
  __device__ __forceinline__ static void store_if(bool condition, uint64_t address, const uint4& bits) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
                 : : "r"(uint32_t{condition}), "l"(address), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w));
  }

  // One segment's width of columns, in every row.
  __device__ __forceinline__ static void store_values(
      const Tensor<T>& target, const Place<G>& at, int chunk, int first_col, int end, int64_t col_stride) {
    constexpr int kRowsAtOnce = kWarpThreads / kSegmentCols;
    const int row = at.lane / kSegmentCols;
    const int col = first_col + at.lane % kSegmentCols;
    const int rows_left = col < end ? at.rows() - at.row(chunk) - row : 0;
    T* to = target.row(at.tile.batch, at.row(chunk) + row) + (at.col(chunk) + col) * col_stride;
#pragma unroll
    for (int r = 0; r < kChunkRows; r += kRowsAtOnce, to += kRowsAtOnce * target.row_stride) {
      if (r < rows_left) *to = Buffer(at, 0)(row + r, col);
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
