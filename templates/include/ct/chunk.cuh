// The epilogue's unit of work. Each warp walks its own rows of a tile in chunks of 16 rows by
// G::kChunkCols columns, with its own buffers, so that warps never wait for one another.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cutlass/numeric_types.h>

#include "ct/barrier.cuh"
#include "ct/scheduler.cuh"

namespace ct {

constexpr int kChunkRows = 16;

// One thread's values of a chunk, in the order of WGMMA's accumulators.
template <class G>
struct Fragment {
  static constexpr int kSize = G::kChunkCols / 2;
  float values[kSize];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
  __device__ static int row(int lane, int i) { return lane / 4 + i / 2 % 2 * 8; }
  __device__ static int col(int lane, int i) { return i / 4 * 8 + lane % 4 * 2 + i % 2; }
};

// Where a thread is, and which tile it works on.
template <class G>
struct Place {
  static constexpr int kChunksAcross = G::kTileN / G::kChunkCols;
  static constexpr int kChunks = G::kRowBlocks * kChunksAcross;

  const typename G::Params* members;
  char* scratch;
  int lane;
  int warp;       // among the consumers of the CTA
  int first_row;  // of this warp, within the tile
  Tile tile;
  int input_slot;
  int output_slot;

  __device__ const typename G::Params& params() const { return Scheduler<G>::owner(members, tile); }
  __device__ int group() const { return warp / kGroupWarps; }
  __device__ static int row_block(int chunk) { return chunk / kChunksAcross; }
  __device__ static int col_in_tile(int chunk) { return chunk % kChunksAcross * G::kChunkCols; }
  __device__ int row(int chunk) const { return tile.row + first_row + row_block(chunk) * 64; }
  __device__ int col(int chunk) const { return tile.col + col_in_tile(chunk); }
  // Where the tile's output ends: with the matrix, or with its group.
  __device__ int rows() const { return G::kGrouped && !G::kSwapped ? tile.end : params().rows; }
  __device__ int cols() const { return G::kGrouped && G::kSwapped ? tile.end : params().cols; }
  __device__ bool inside(int row, int col) const { return row < rows() && col < cols(); }
};

template <class T>
__device__ __forceinline__ T from_float(float value) {
  return static_cast<T>(value);
}

// The only integers that are stored are the sums themselves, which pass the epilogue as bits.
template <>
__device__ __forceinline__ int32_t from_float(float value) {
  return __float_as_int(value);
}

// Two 16-bit values in one register.
template <class T>
struct Pair;

template <>
struct Pair<cutlass::bfloat16_t> {
  __device__ static uint32_t pack(float low, float high) {
    uint32_t bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
  }
  __device__ static float2 unpack(uint32_t bits) {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u)};
  }
};

template <>
struct Pair<cutlass::half_t> {
  __device__ static uint32_t pack(float low, float high) {
    uint32_t bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
  }
  __device__ static float2 unpack(uint32_t bits) { return __half22float2(reinterpret_cast<__half2&>(bits)); }
};

// One chunk in shared memory. A tensor has `Slots` of them for each warp, starting `Offset` bytes
// into the scratch area. It has TMA's swizzled layout, or else `Margin` spare bytes before each row.
template <class G, class T, int Offset, int Slots, int Margin = 0>
struct ChunkBuffer {
  using Values = Fragment<G>;
  static constexpr int kRowBytes = G::kChunkCols * sizeof(T);
  static constexpr int kPitch = Margin + kRowBytes;
  static constexpr int kBytes = kChunkRows * kPitch;
  static constexpr bool kPacked = cute::is_same_v<T, cutlass::bfloat16_t> || cute::is_same_v<T, cutlass::half_t>;

  char* base;
  int lane;

  __device__ ChunkBuffer(const Place<G>& at, int slot)
      : base(at.scratch + Offset + (at.warp * Slots + slot) * kBytes), lane(at.lane) {}

  __device__ T& operator()(int row, int col) const {
    const int swizzle = Margin ? 0 : (row * kRowBytes >> 3) & (kRowBytes - 16);
    return *reinterpret_cast<T*>(base + row * kPitch + Margin + (col * static_cast<int>(sizeof(T)) ^ swizzle));
  }

  __device__ void put(const Values& from) const {
    if constexpr (kPacked) {
#pragma unroll
      for (int i = 0; i < Values::kSize; i += 8) {
        cute::SM90_U32x4_STSM_N::copy(
            Pair<T>::pack(from[i], from[i + 1]), Pair<T>::pack(from[i + 2], from[i + 3]),
            Pair<T>::pack(from[i + 4], from[i + 5]), Pair<T>::pack(from[i + 6], from[i + 7]), matrix_row(i));
      }
    } else {
#pragma unroll
      for (int i = 0; i < Values::kSize; i += 2) two(i) = {from_float<T>(from[i]), from_float<T>(from[i + 1])};
    }
  }

  __device__ Values get() const {
    Values to;
    if constexpr (kPacked) {
#pragma unroll
      for (int i = 0; i < Values::kSize; i += 8) {
        uint32_t bits[4];
        cute::SM75_U32x4_LDSM_N::copy(matrix_row(i), bits[0], bits[1], bits[2], bits[3]);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float2 pair = Pair<T>::unpack(bits[j]);
          to[i + 2 * j] = pair.x;
          to[i + 2 * j + 1] = pair.y;
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < Values::kSize; i += 2) {
        const Two pair = two(i);
        to[i] = static_cast<float>(pair.first);
        to[i + 1] = static_cast<float>(pair.second);
      }
    }
    return to;
  }

 private:
  struct alignas(2 * sizeof(T)) Two {
    T first, second;
  };

  __device__ Two& two(int i) const {
    return reinterpret_cast<Two&>((*this)(Values::row(lane, i), Values::col(lane, i)));
  }

  // The 16 bytes that this lane names to ldmatrix or stmatrix, for values i to i + 7.
  __device__ cute::uint128_t& matrix_row(int i) const {
    return reinterpret_cast<cute::uint128_t&>((*this)(lane % 16, 2 * i + lane / 16 * 8));
  }
};

}  // namespace ct
