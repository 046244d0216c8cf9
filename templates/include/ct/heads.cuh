// Epilogues that work across the columns of a head, as QK-norm and RoPE do. A head lies in one tile.
// Four threads hold each of its rows, and each has the same two columns of every eight. So a swap
// over a multiple of eight columns, or between neighbours, stays in one thread's registers.
//
// The chunks are unrolled, which makes every index below a constant.
#pragma once

#include <numeric>

#include "ct/inputs.cuh"
#include "ct/swap.cuh"

namespace ct {

// `Size` is 0 where the epilogue only asks where its columns lie.
template <class G, int Size, int Distance>
struct Heads {
  static_assert(!G::kSwapped && G::kUnrollChunks);
  static_assert(Size == 0 || (G::kTileN % Size == 0 && Size % G::kChunkCols == 0));

  template <bool Swapped, class Sums>
  __device__ __forceinline__ static Fragment<G> product(Sums& acc, int product, int chunk) {
    Fragment<G> result;
#pragma unroll
    for (int i = 0; i < Fragment<G>::kSize; ++i) {
      const int col = Place<G>::col_in_tile(chunk) + Fragment<G>::col(0, i);
      const int from = Swapped ? partner(col) : col;
      result[i] = acc.to_float(acc.at(product, Place<G>::row_block(chunk), from / 8 * 4 + (i & 2) + from % 2));
    }
    return result;
  }

  // Of a `ColumnVector`.
  template <class Vector>
  __device__ __forceinline__ static Fragment<G> swapped(const Vector&, const Place<G>& at, int chunk) {
    Fragment<G> result;
#pragma unroll
    for (int i = 0; i < Fragment<G>::kSize; i += 4) {
      const int from = partner(at.col_in_tile(chunk) + Fragment<G>::col(0, i)) / 8 * 8;
      const float2 pair = reinterpret_cast<float2&>(Vector::shared(at)[from + Fragment<G>::col(at.lane, 0)]);
      result[i] = result[i + 2] = Distance == 1 ? pair.y : pair.x;
      result[i + 1] = result[i + 3] = Distance == 1 ? pair.x : pair.y;
    }
    return result;
  }

  // 1 where `n % Period < Limit`, and else 0. Siblings that are joined along N count on from one another.
  template <bool Swapped, uint32_t Period, uint32_t Limit>
  __device__ __forceinline__ static Fragment<G> columns(const Place<G>& at, int chunk) {
    // Columns agree within each run of this many, so one test serves them all.
    constexpr int kRun = std::gcd(std::gcd(Period, Limit), Size ? Size : 1);
    uint32_t first = 0;
    if constexpr (Size == 0 || Size % Period) {
      first = at.tile.col;
#pragma unroll
      for (int member = 0; member + 1 < G::kMembers && !G::kJoinRows; ++member) {
        if (member < at.tile.member) first += at.members[member].cols;
      }
    }
    Fragment<G> result;
#pragma unroll
    for (int i = 0; i < Fragment<G>::kSize; ++i) {
      const int col = at.col_in_tile(chunk) + Fragment<G>::col(0, i);
      const int from = Swapped ? partner(col) : col;
      const uint32_t own = kRun % 8 ? from + Fragment<G>::col(at.lane, 0) : from / kRun * kRun;
      result[i] = (first + own) % Period < Limit;
    }
    return result;
  }

 private:
  __device__ static constexpr int partner(int col) { return swap_partner<Size, Distance>(col); }
};

// A thread adds its own columns from left to right, and then the four threads of a row meet. So the
// order is the same for every config.
template <class G, int Size>
struct HeadSum {
  float totals[G::kRowBlocks][G::kTileN / Size][2];

  __device__ __forceinline__ void add(int chunk, const Fragment<G>& terms) {
    const int col = Place<G>::col_in_tile(chunk);
    float(&own)[2] = totals[Place<G>::row_block(chunk)][col / Size];
#pragma unroll
    for (int i = 0; i < Fragment<G>::kSize; ++i) {
      const bool is_first = col % Size == 0 && Fragment<G>::col(0, i) == 0;
      own[i / 2 % 2] = is_first ? terms[i] : __fadd_rn(own[i / 2 % 2], terms[i]);
    }
    if ((col + G::kChunkCols) % Size) return;
#pragma unroll
    for (float& total : own) {
      total += __shfl_xor_sync(~0u, total, 1);
      total += __shfl_xor_sync(~0u, total, 2);
    }
  }

  __device__ __forceinline__ Fragment<G> read(int chunk) const {
    Fragment<G> result;
#pragma unroll
    for (int i = 0; i < Fragment<G>::kSize; ++i) {
      result[i] = totals[Place<G>::row_block(chunk)][Place<G>::col_in_tile(chunk) / Size][i / 2 % 2];
    }
    return result;
  }
};

}  // namespace ct
