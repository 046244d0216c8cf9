// A gated pair whose columns alternate in one weight. WGMMA multiplies that weight as it lies.
#pragma once

#include "ct/chunk.cuh"

namespace ct {

// From the sums of two neighbouring chunks of that weight, to one chunk of each product.
//
// Of 16 sums of a row, lane q of a quad holds columns q and 4 + q of each product, and is to hold
// 2q and 2q + 1. Odd lanes hand theirs over in the other order, so each shuffle reads four lanes.
template <class G>
__device__ __forceinline__ void separate_products(Fragment<G> (&sums)[2], int lane) {
  constexpr int kSize = Fragment<G>::kSize;
  const Fragment<G> mixed[] = {sums[0], sums[1]};
  const bool is_odd = lane % 2, is_late = lane / 2 % 2;
  const int from = 2 * is_odd + is_late;
#pragma unroll
  for (int product = 0; product < 2; ++product) {
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      const int at = i / 4 * 8 + i % 4 + product;
      const float early = mixed[at / kSize][at % kSize], late = mixed[at / kSize][at % kSize + 4];
      const float first = __shfl_sync(~0u, is_odd ? late : early, from, 4);
      const float second = __shfl_sync(~0u, is_odd ? early : late, from ^ 1, 4);
      sums[product][i] = is_late ? second : first;
      sums[product][i + 1] = is_late ? first : second;
    }
  }
}

}  // namespace ct
