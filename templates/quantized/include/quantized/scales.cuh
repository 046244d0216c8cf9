// How scales and zeros reach a thread, and how they turn a code into a weight of 16 bits.
//
// An object serves one line. For each stage it hears `begin`, then `select` before each group.
#pragma once

#include "ct/tensor.cuh"
#include "quantized/numbers.cuh"

namespace ct {

// The weight is code * scale, (code - zero) * scale, or code * scale + zero.
enum class Zeros { kNone, kPoints, kOffsets };

template <class G>
struct Unscaled {
  __device__ void init(const typename G::Params&, int product, int line, int col, int k) {}
  __device__ void begin(int k, int depth) {}
  __device__ void select(const uint32_t* staged, int group) {}
  __device__ uint32_t weights(uint32_t codes) const { return G::Number::pair(codes); }
};

// A scale and its zero are one word, and TMA stages them with the codes. Zero points are whole.
template <class G, Zeros Kind>
struct PairedScales {
  using P = Pairs<typename G::Element>;
  uint32_t offset, scale, zero;

  __device__ void init(const typename G::Params&, int product, int line, int col, int k) {
    offset = line / G::kScaleLines * G::kGroups * G::kScaleLines + line % G::kScaleLines;
  }
  __device__ void begin(int k, int depth) {}

  __device__ void select(const uint32_t* staged, int group) {
    const uint32_t word = staged[offset + group * G::kScaleLines];
    scale = low_twice(word);
    zero = Kind == Zeros::kPoints ? P::add(high_twice(word), G::Number::kZero) : high_twice(word);
  }

  __device__ uint32_t weights(uint32_t codes) const {
    return Kind == Zeros::kPoints ? P::mul(G::Number::pair(codes, zero), scale) : P::fma(G::Number::pair(codes), scale, zero);
  }
};

// Tensors with any strides, which each thread reads a stage ahead. A scale of `uint8_t` is e8m0.
template <class G, class Scale, Zeros Kind, class Zero = Scale>
struct StridedScales {
  using Element = typename G::Element;
  using P = Pairs<Element>;
  static constexpr bool kIsExponent = std::is_same_v<Scale, uint8_t>;
  // Whether 16 bits cannot hold the scale.
  static constexpr bool kIsWide = kIsExponent ? P::kExponentBias < 127 : !std::is_same_v<Scale, Element>;
  static constexpr int kSpan = G::kGroup ? G::kGroup : G::kTileK;
  // From one of a slice's stages to its next.
  static constexpr int kStep = G::kSlicedK * G::kTileK;

  template <class T>
  struct Stream {
    using Bits = std::conditional_t<sizeof(T) == 1, uint8_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;
    const Bits* next;
    int64_t stride;
    uint32_t now[G::kGroups], ahead[G::kGroups];

    __device__ void init(const Tensor<const T>& tensor, int col, int k) {
      next = reinterpret_cast<const Bits*>(&tensor(0, G::kGroup ? k / kSpan : 0, col));
      stride = tensor.row_stride;
    }

    // For the stage that starts at `k`. Past the end of K, a zero keeps the weights finite.
    __device__ void load(int k, int depth) {
#pragma unroll
      for (int i = 0; i < G::kGroups; ++i) {
        now[i] = ahead[i];
        ahead[i] = k + i * G::kGroup < depth ? *next : 0;
        if (kSpan <= G::kTileK || (k + G::kTileK) % kSpan == 0) next += stride;
      }
      if constexpr (G::kSlicedK > 1) next += ((k + kStep + 0u) / kSpan - (k + G::kTileK + 0u) / kSpan) * stride;
    }
  };

  Stream<Scale> scales;
  Stream<Zero> zeros;
  uint32_t scale, zero;

  __device__ void init(const typename G::Params& params, int product, int line, int col, int k) {
    scales.init((&params.scales0)[product], col, k);
    if constexpr (Kind != Zeros::kNone) zeros.init((&params.zeros0)[product], col, k);
    load(k, params.depth);
    if constexpr (G::kGroup == 0) convert(scales.ahead[0], zeros.ahead[0]);
  }

  __device__ void begin(int k, int depth) {
    if constexpr (G::kGroup > 0) load(k + kStep, depth);
  }

  __device__ void select(const uint32_t*, int group) {
    if constexpr (G::kGroup > 0) convert(scales.now[group], zeros.now[group]);
  }

  __device__ uint32_t weights(uint32_t codes) const {
    if constexpr (kIsWide) {
      static_assert(Kind != Zeros::kOffsets);
      const float2 x = Kind == Zeros::kPoints ? P::widen(P::sub(G::Number::pair(codes), zero)) : G::Number::floats(codes);
      return P::round({x.x * __uint_as_float(scale), x.y * __uint_as_float(scale)});
    } else {
      const uint32_t x = G::Number::pair(codes);
      return Kind == Zeros::kOffsets ? P::fma(x, scale, zero) : P::mul(Kind == Zeros::kPoints ? P::sub(x, zero) : x, scale);
    }
  }

 private:
  __device__ void load(int k, int depth) {
    scales.load(k, depth);
    if constexpr (Kind != Zeros::kNone) zeros.load(k, depth);
  }

  __device__ void convert(uint32_t scale_bits, const uint32_t& zero_bits) {
    if constexpr (kIsExponent) {
      // The least is a subnormal in fp32, and the greatest code is NaN.
      const uint32_t wide = scale_bits << 23 | (static_cast<uint8_t>(scale_bits + 1) < 2) << 22;
      scale = kIsWide ? wide : high_twice(wide);
    } else {
      scale = kIsWide ? scale_bits : low_twice(scale_bits);
    }
    if constexpr (Kind != Zeros::kNone && std::is_integral_v<Zero>) {
      const float whole = static_cast<Zero>(zero_bits);
      zero = P::round({whole, whole});
    } else if constexpr (Kind != Zeros::kNone) {
      zero = low_twice(zero_bits);
    }
  }
};

}  // namespace ct
