// The order in which a kernel walks its tiles.
#pragma once

#include <cstdint>

namespace ct {

struct Origin {
  int batch, row, col;
};

// Tiles are walked in bands `band_rows` high, so that those in flight share their operands.
template <int kTileM, int kTileN>
struct Order {
  int down, across, band_rows, count;

  template <class Params>
  const char* plan(const Params& params) {
    const int64_t rows = (params.m + kTileM - 1) / kTileM, cols = (params.n + kTileN - 1) / kTileN;
    if (rows * cols > INT32_MAX / params.batch) return "there are more than 2^31 tiles";
    down = rows, across = cols, count = params.batch * rows * cols;
    band_rows = params.swizzle < down ? params.swizzle : down;
    return nullptr;
  }

  __device__ __forceinline__ Origin operator[](int tile) const {
    const int per_batch = down * across, per_band = band_rows * across;
    const int first_row = tile % per_batch / per_band * band_rows;
    const int within = tile % per_batch % per_band;
    const int height = ::min(band_rows, down - first_row);
    return {tile / per_batch, (first_row + within % height) * kTileM, within / height * kTileN};
  }
};

}  // namespace ct
