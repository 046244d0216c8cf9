// Reductions of an epilogue's values. A warp reduces what it holds, and stores fp32 partials as
// (batch, part, index). A second kernel, in reduction_finish.cuh, combines the parts. Each partial
// has one writer, so nothing is cleared first, no warp waits for another, and the order is fixed.
//
// Rows and columns are the kernel's: with swapped operands they are the result's columns and rows.
#pragma once

#include "ct/chunk.cuh"
#include "ct/math.cuh"
#include "ct/tensor.cuh"

namespace ct {

struct Add {
  static constexpr float kIdentity = 0.0f;
  // A plain `+` might be fused with the product before it, in some configs and not in others.
  __device__ static float apply(float x, float y) { return __fadd_rn(x, y); }
};

struct Max {
  static constexpr float kIdentity = -INFINITY;
  __device__ static float apply(float x, float y) { return ct::max(x, y); }
};

// One partial for each row, in each `Span` columns. A warp must meet a span's chunks in order.
// A thread combines its own columns from left to right, and then the four threads of a row meet.
template <class G, class Op, int Span>
struct RowReduction {
  static_assert(Span % G::kChunkCols == 0 && G::kTileN % Span == 0);
  static_assert(G::kSplitK == 1 || Span == G::kChunkCols);  // split-K deals the chunks out
  float upper = Op::kIdentity;
  float lower = Op::kIdentity;  // eight rows down

  __device__ __forceinline__ void add(const Tensor<float>& partials, const Place<G>& at, int chunk, const Fragment<G>& values) {
    const int cols_left = at.cols() - at.col(chunk) - Fragment<G>::col(at.lane, 0);
#pragma unroll
    for (int i = 0; i < Fragment<G>::kSize; ++i) {
      float& total = i / 2 % 2 ? lower : upper;
      if (Fragment<G>::col(0, i) < cols_left) total = Op::apply(total, values[i]);
    }
    if ((at.col_in_tile(chunk) + G::kChunkCols) % Span) return;

    // Even lanes end up with the upper row, and odd lanes with the lower.
    const bool is_odd = at.lane % 2;
    float total = Op::apply(is_odd ? lower : upper, __shfl_xor_sync(~0u, is_odd ? upper : lower, 1));
    total = Op::apply(total, __shfl_xor_sync(~0u, total, 2));
    upper = lower = Op::kIdentity;
    const int row = at.row(chunk) + Fragment<G>::row(at.lane, 2 * is_odd);
    const int first_col = at.col(chunk) + G::kChunkCols - Span;
    if (at.lane % 4 < 2 && at.inside(row, first_col)) partials.row(at.tile.batch, first_col / Span)[row] = total;
  }
};

// One partial for each column, in each chunk's 16 rows. Eight lanes hold a column. They meet in
// three rounds, and in each a lane hands over half of its columns and keeps the others.
template <class G, class Op, int Span>
struct ColumnReduction {
  static_assert(Span == kChunkRows);
  static constexpr int kCols = Fragment<G>::kSize / 2;  // of one thread

  __device__ __forceinline__ void add(const Tensor<float>& partials, const Place<G>& at, int chunk, const Fragment<G>& values) {
    const int rows_left = at.rows() - at.row(chunk) - Fragment<G>::row(at.lane, 0);
    float totals[kCols];
#pragma unroll
    for (int c = 0; c < kCols; ++c) {
      totals[c] = Op::apply(rows_left > 0 ? values[upper(c)] : Op::kIdentity, rows_left > 8 ? values[upper(c) + 2] : Op::kIdentity);
    }
    meet<kCols, 16>(partials, at, chunk, totals, 0, true);
  }

 private:
  // Where the upper of a thread's two values in its column `c` lies in a fragment.
  __device__ static int upper(int c) { return c / 2 * 4 + c % 2; }

  // `totals` holds `Count` of this thread's columns, from its column `first` on.
  template <int Count, int Distance>
  __device__ __forceinline__ static void meet(
      const Tensor<float>& partials, const Place<G>& at, int chunk, float (&totals)[kCols], int first, bool stores) {
    if constexpr (Distance < 4) {
      float* to = partials.row(at.tile.batch, at.row(chunk) / Span);
#pragma unroll
      for (int c = 0; c < Count; ++c) {
        const int col = at.col(chunk) + Fragment<G>::col(at.lane, upper(first + c));
        if (stores && at.inside(at.row(chunk), col)) to[col] = totals[c];
      }
    } else if constexpr (Count == 1) {
      totals[0] = Op::apply(totals[0], __shfl_xor_sync(~0u, totals[0], Distance));
      meet<1, Distance / 2>(partials, at, chunk, totals, first, stores && !(at.lane & Distance));
    } else {
      constexpr int kHalf = Count / 2;
      const bool keeps_last = at.lane & Distance;
#pragma unroll
      for (int c = 0; c < kHalf; ++c) {
        const float given = keeps_last ? totals[c] : totals[kHalf + c];
        totals[c] = Op::apply(keeps_last ? totals[kHalf + c] : totals[c], __shfl_xor_sync(~0u, given, Distance));
      }
      meet<kHalf, Distance / 2>(partials, at, chunk, totals, first + keeps_last * kHalf, stores);
    }
  }
};

}  // namespace ct
