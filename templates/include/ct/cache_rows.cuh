// Stores a result in a KV cache too, straight from registers. It finds its rows before the main
// loop, as an input does.
#pragma once

#include "ct/append.cuh"
#include "ct/inputs.cuh"

namespace ct {

template <class G, class T, int Head>
struct CacheRows : Input<G> {
  // An assertion is a call, with which ptxas ignores what setmaxnreg grants.
  static_assert(G::kRowBlocks == 1 && G::kConsumerRegisters == 0);
  T* rows[2];

  __device__ __forceinline__ void fetch(const Append& append, const Place<G>& at) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = at.row(0) + Fragment<G>::row(at.lane, 2 * half);
      rows[half] = append.cache && row < at.rows() ? append.row<T>(row, append.position(row)) : nullptr;
    }
  }

  __device__ __forceinline__ void write(const Append& append, const Place<G>& at, int chunk, const Fragment<G>& values) const {
    if (!rows[0] || at.col(chunk) >= at.cols()) return;
    const int64_t first = append.column<Head>(at.col(chunk)) + Fragment<G>::col(at.lane, 0);
#pragma unroll
    for (int i = 0; i < Fragment<G>::kSize; i += 2) {
      if (T* row = rows[i / 2 % 2]) {
        reinterpret_cast<uint32_t&>(row[first + Fragment<G>::col(0, i)]) = Pair<T>::pack(values[i], values[i + 1]);
      }
    }
  }
};

}  // namespace ct
