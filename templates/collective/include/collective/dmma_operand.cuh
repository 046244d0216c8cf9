// An fp64 operand in a stage: how TMA fills it, and where a thread finds its values.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "collective/tensor_map.cuh"
#include "ct/barrier.cuh"

namespace ct {

// A stage is 16 deep. Its lines hold 16 values each: along K, or else along the rows.
template <int kRows, bool kKMajor>
struct WideOperand {
  static constexpr int kLine = 16;
  static constexpr int kLineBytes = kLine * sizeof(double);
  static constexpr int kBytes = kRows * kLineBytes;

  static const char* describe(CUtensorMap& map, const Tensor<const double>& tensor, int64_t batch,
                              int64_t rows, int64_t depth) {
    return kKMajor ? ct::describe(map, tensor, batch, rows, depth, kRows)
                   : ct::describe(map, tensor, batch, depth, rows, kLine);
  }

  __device__ static void load(const CUtensorMap& map, Barrier& full, char* stage, int batch, int row, int k) {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
#pragma unroll
    for (int r = 0; r < kRows; r += kKMajor ? kRows : kLine) {
      cute::SM90_TMA_LOAD_3D::copy(&map, &full.word, kHint, stage + r * kLineBytes, kKMajor ? k : row + r,
                                   kKMajor ? row : k, batch);
    }
  }

  // Where a lane's values are, for each of a stage's four instructions and each 8 rows of 16.
  uint32_t offsets[4][kKMajor ? 1 : 2];

  // A sum may take its terms in any order. This one avoids bank conflicts in both kinds of line.
  __device__ WideOperand(int first_row, int lane) {
    const int row = lane / 4, place = lane % 4;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int k = place / 2 * 8 + (place ^ step) * 2 + place % 2;
#pragma unroll
      for (int half = 0; half < (kKMajor ? 1 : 2); ++half) {
        const int line = kKMajor ? row : k, along = kKMajor ? k : half * 8 + row;
        // The shuffle keeps ptxas from working this out again in the main loop.
        const uint32_t offset = (first_row + line) * kLineBytes + (along ^ line % 8 * 2) * sizeof(double);
        offsets[step][half] = __shfl_sync(~0u, offset, lane);
      }
    }
  }

  // From the 8 rows that start `8 * octet` after the first.
  __device__ double read(const char* stage, int octet, int step) const {
    const int lines = kKMajor ? octet * 8 : octet / 2 * kLine;
    return *reinterpret_cast<const double*>(stage + lines * kLineBytes + offsets[step][kKMajor ? 0 : octet % 2]);
  }
};

}  // namespace ct
