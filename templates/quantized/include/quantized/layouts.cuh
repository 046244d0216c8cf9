// The orders in which codes are stored. TMA copies them as they lie, in blocks of 128 along K.
//
// A layout object reads one line (a weight row) of a block for one thread. For each chunk of 32, that
// is four pairs: those at k = 8 i + 2 (lane % 4), which WGMMA wants of this thread.
#pragma once

#include <cstdint>

namespace ct {

constexpr int kBlockDepth = 128;
constexpr int kChunkDepth = 32;
constexpr int kChunkPairs = 4;

// tinygemm's: for each 8 lines, 16 bytes for each lane of a warp, a word for each chunk.
struct Tiled {
  static constexpr int kLineBytes = 64;
  __device__ static int2 coordinates(int line, int k) { return {k, line / 8}; }

  uint32_t offset;
  uint4 words;

  __device__ void init(int line, int lane) { offset = line * kLineBytes + lane % 4 * 16; }

  __device__ void read(const char* block, int chunk, uint32_t (&codes)[kChunkPairs]) {
    if (chunk == 0) words = *reinterpret_cast<const uint4*>(block + offset);
    const uint32_t word = chunk == 0 ? words.x : chunk == 1 ? words.y : chunk == 2 ? words.z : words.w;
#pragma unroll
    for (int i = 0; i < kChunkPairs; ++i) codes[i] = word >> 4 * i;
  }
};

// Lines of bytes. The four threads of a line read the same ones, and each picks its own.
template <bool Adjacent>
struct Bytes {
  static constexpr int kLineBytes = 128;
  __device__ static int2 coordinates(int line, int k) { return {k, line}; }

  uint32_t offset, selector;

  __device__ void init(int line, int lane) {
    offset = line * kLineBytes + line % 8 * 16;  // TMA's 128-byte swizzle
    selector = lane % 4 * 2 | (lane % 4 * 2 + 1) << (Adjacent ? 4 : 8);
  }

  __device__ void read(const char* block, int chunk, uint32_t (&codes)[kChunkPairs]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4 words = *reinterpret_cast<const uint4*>(block + (offset ^ (2 * chunk + i) * 16));
      codes[2 * i] = __byte_perm(words.x, words.y, selector);
      codes[2 * i + 1] = __byte_perm(words.z, words.w, selector);
    }
  }
};

// Lines of bytes that hold two codes each.
template <bool HighFirst>
struct Nibbles {
  static constexpr int kLineBytes = 64;
  __device__ static int2 coordinates(int line, int k) { return {k / 2, line}; }

  uint32_t offset, selector;

  __device__ void init(int line, int lane) {
    offset = line * kLineBytes + line / 2 % 4 * 16;  // TMA's 64-byte swizzle
    selector = lane % 4 * 0x101 + (HighFirst ? 0x004 : 0x400);
  }

  __device__ void read(const char* block, int chunk, uint32_t (&codes)[kChunkPairs]) const {
    const uint4 words = *reinterpret_cast<const uint4*>(block + (offset ^ chunk * 16));
    const uint32_t each[] = {words.x, words.y, words.z, words.w};
#pragma unroll
    for (int i = 0; i < kChunkPairs; ++i) codes[i] = __byte_perm(each[i], each[i] >> 4, selector);
  }
};

}  // namespace ct
