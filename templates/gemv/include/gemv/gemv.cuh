// One row of A times a K-major B, on the plain cores. Such a product only streams its weights, and
// many short CTAs that load straight to registers start and end sooner than a ring that TMA fills.
//
// A CTA takes G::kCols columns over the whole of K. Its sums meet in a fixed order. It reads all of
// A's row anyway, so it can also apply an RMSNorm: the gain to each value, and the row's factor last.
#pragma once

#include <cuda_fp16.h>
#include <cutlass/numeric_types.h>

#include "ct/barrier.cuh"

namespace ct {

// 16 bytes along K.
template <class Element>
struct Packet {
  static constexpr int kPairs = 4;
  static constexpr int kValues = 2 * kPairs;
  uint32_t words[kPairs] = {};

  // Neither load takes the read-only path, since the previous kernel may have written the data.
  __device__ void load(const Element* from) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(from));
  }

  __device__ void stream(const Element* from, uint64_t policy) {
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(from), "l"(policy));
  }

  __device__ float2 pair(int i) const {
    if constexpr (std::is_same_v<Element, cutlass::half_t>) {
      return __half22float2(reinterpret_cast<const __half2&>(words[i]));
    } else {
      return {__uint_as_float(words[i] << 16), __uint_as_float(words[i] & 0xffff0000u)};
    }
  }

  __device__ float add_dot(const float2 (&other)[kPairs], float sum) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 x = other[i], y = pair(i);
      sum = fmaf(x.y, y.y, fmaf(x.x, y.x, sum));
    }
    return sum;
  }
};

struct NoNorm {
  static constexpr bool kApplies = false, kHasGain = false;
};

__device__ __forceinline__ uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int lanes = kWarpThreads / 2; lanes; lanes /= 2) value += __shfl_xor_sync(~0u, value, lanes);
  return value;
}

// What a CTA computes. Clusters that share weights are adjacent, and siblings follow one another.
template <class G, class Params, int Cluster = 1>
struct Strip {
  static constexpr int kCols = Cluster * G::kCols;
  const Params* params;
  int batch, row, col;
  uint32_t columns_before = 0;  // of the earlier siblings

  __device__ static uint32_t across(const Params& params) { return (params.cols + kCols - 1) / kCols; }

  __device__ explicit Strip(const Params* members) : params(members) {
    uint32_t index = blockIdx.x / Cluster;
#pragma unroll
    for (int member = 0; member + 1 < G::kMembers; ++member) {
      const uint32_t count = across(members[member]) * members[member].rows * members[member].batches;
      if (index < count) break;
      index -= count;
      columns_before += members[member].cols;
      ++params;
    }
    batch = row = 0;
    if (params->rows > 1 || params->batches > 1) {
      row = index % params->rows;
      index /= params->rows;
      batch = index / across(*params);
      index %= across(*params);
    }
    col = index * kCols + blockIdx.x % Cluster * G::kCols;
  }
};

// The end of a GEMV whose epilogue is pointwise: a thread finishes each column.
template <class G, class Fusion>
struct ByColumn {
  const Strip<G, typename Fusion::Params> at;
  const int col;
  const bool finishes;
  typename Fusion::Inputs inputs = {};

  __device__ __forceinline__ explicit ByColumn(const typename Fusion::Params* members)
      : at(members), col(at.col + threadIdx.x), finishes(threadIdx.x < G::kCols && col < at.params->cols) {}

  __device__ __forceinline__ void load() {
    if (finishes) inputs = Fusion::load(*at.params, at.batch, at.row, col);
  }

  __device__ __forceinline__ void finish(const float* products) {
    if (finishes) Fusion::template store<0>(*at.params, at.batch, at.row, col, Fusion::compute(*at.params, products, inputs));
  }
};

template <class G, class Fusion, class Norm, class Ending>
__device__ __forceinline__ void gemv(const typename Fusion::Params* members) {
  using Element = typename G::Element;
  using Packet = ct::Packet<Element>;
  constexpr int kLines = G::kCols * Fusion::kProducts;
  constexpr int kStep = G::kWarps * kWarpThreads * Packet::kValues;

  Ending ending(members);
  const auto& at = ending.at;
  const auto& params = *at.params;
  const Element* a = params.a.row(at.batch, at.row);
  const Element* lines[kLines];
#pragma unroll
  for (int line = 0; line < kLines; ++line) {
    const int col = ::min(at.col + line / Fusion::kProducts, params.cols - 1);
    lines[line] = Fusion::weight(params, line % Fusion::kProducts).row(at.batch, col);
  }
  const uint64_t policy = evict_first();
  const uint32_t depth = params.depth;

  let_next_kernel_start();
  constexpr int kSums = kLines + Norm::kApplies;  // the last is of the row's squares
  float sums[kSums] = {};
  // A's loads are best issued among B's, which only an early step cannot do.
  const auto step = [&](auto is_early, uint32_t first) {
    constexpr bool kIsEarly = decltype(is_early)::value;
    Packet weights[G::kUnroll][kLines], gains[G::kUnroll], row[G::kUnroll];
#pragma unroll
    for (int i = 0; i < G::kUnroll; ++i) {
      if (const uint32_t k = first + i * kStep + threadIdx.x * Packet::kValues; k < depth) {
#pragma unroll
        for (int line = 0; line < kLines; ++line) weights[i][line].stream(lines[line] + k, policy);
        if constexpr (Norm::kHasGain) gains[i].load(params.gain.row(at.batch, 0) + k);
        if constexpr (!kIsEarly) row[i].load(a + k);
      }
    }
    if constexpr (kIsEarly) {
      wait_for_previous_kernel();
#pragma unroll
      for (int i = 0; i < G::kUnroll; ++i) {
        if (const uint32_t k = first + i * kStep + threadIdx.x * Packet::kValues; k < depth) row[i].load(a + k);
      }
    }
    // Behind the weights' loads, so that the two waits overlap.
    if (first == 0) ending.load();
#pragma unroll
    for (int i = 0; i < G::kUnroll; ++i) {
      float2 x[Packet::kPairs];
#pragma unroll
      for (int j = 0; j < Packet::kPairs; ++j) x[j] = row[i].pair(j);
      if constexpr (Norm::kApplies) sums[kLines] = row[i].add_dot(x, sums[kLines]);
      if constexpr (Norm::kHasGain) {
#pragma unroll
        for (int j = 0; j < Packet::kPairs; ++j) {
          const float2 gain = gains[i].pair(j);
          x[j] = {Norm::gain(gain.x) * x[j].x, Norm::gain(gain.y) * x[j].y};
        }
      }
#pragma unroll
      for (int line = 0; line < kLines; ++line) sums[line] = weights[i][line].add_dot(x, sums[line]);
    }
  };
  uint32_t first = 0;
  // With `early_b`, no kernel that may still be running writes B or the gain.
  if (params.early_b) {
    step(std::true_type{}, 0);
    first = G::kUnroll * kStep;
  } else {
    wait_for_previous_kernel();
  }
#pragma unroll 1
  for (; first < depth; first += G::kUnroll * kStep) step(std::false_type{}, first);

  __shared__ float partial[kSums][G::kWarps];
#pragma unroll
  for (int line = 0; line < kSums; ++line) {
    sums[line] = warp_sum(sums[line]);
    if (threadIdx.x % kWarpThreads == 0) partial[line][threadIdx.x / kWarpThreads] = sums[line];
  }
  __syncthreads();

  float products[Fusion::kProducts] = {};
  if (threadIdx.x < G::kCols) {
#pragma unroll
    for (int product = 0; product < Fusion::kProducts; ++product) {
#pragma unroll
      for (int warp = 0; warp < G::kWarps; ++warp) products[product] += partial[threadIdx.x * Fusion::kProducts + product][warp];
    }
    if constexpr (Norm::kApplies) {
      float squares = 0;
#pragma unroll
      for (int warp = 0; warp < G::kWarps; ++warp) squares += partial[kLines][warp];
      const float factor = rsqrtf(__fdividef(squares, depth) + Norm::kEps);
#pragma unroll
      for (float& product : products) product *= factor;
    }
  }
  ending.finish(products);
}

}  // namespace ct
