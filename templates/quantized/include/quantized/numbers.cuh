// The number types of quantised weights. Each turns two codes into two 16-bit floats, exactly.
//
// A code stands in the low bits of each half of `codes`, and the other bits may hold anything.
// With `kAdjacent`, the codes are the two low bytes instead.
#pragma once

#include <type_traits>

#include "quantized/pairs.cuh"

namespace ct {

template <class Number, class Element>
struct NumberBase {
  using P = Pairs<Element>;
  static constexpr bool kAdjacent = false;
  __device__ static float2 floats(uint32_t codes) { return P::widen(Number::pair(codes)); }
};

// A nibble goes into the mantissa of `kCounter`, which is then subtracted with the bias. Flipping the
// top bit of a two's complement code gives it a bias of 8.
template <class Element, int Bias, bool Signed>
struct Int4 : NumberBase<Int4<Element, Bias, Signed>, Element> {
  using P = Pairs<Element>;
  static constexpr uint32_t kZero = P::kCounter + Bias * 0x10001u;

  // The value less a small whole number, which `zero` has added to `kZero`.
  __device__ static uint32_t pair(uint32_t codes, uint32_t zero = kZero) {
    return P::sub(mask_and_flip(codes, 0x000f000f, P::kCounter + Signed * 0x00080008), zero);
  }
};

template <class Element>
struct Int8 : NumberBase<Int8<Element>, Element> {
  using P = Pairs<Element>;

  __device__ static uint32_t pair(uint32_t codes) {
    if constexpr (P::kMantissaBits >= 8) {
      return P::sub(mask_and_flip(codes, 0x00ff00ff, P::kCounter + 0x00800080), P::kCounter + 0x00800080);
    } else {
      // Seven bits fit the mantissa of 128. The eighth lands in the exponent, and makes it 256.
      return P::sub(mask_and_flip(codes, 0x007f007f, P::kCounter), mask_and_flip(codes, 0x00800080, P::kCounter));
    }
  }
};

template <class Element>
struct E4M3 {
  static constexpr bool kAdjacent = true;

  __device__ static float2 floats(uint32_t codes) { return Pairs<cutlass::half_t>::widen(halves(codes)); }
  __device__ static uint32_t pair(uint32_t codes) {
    return std::is_same_v<Element, cutlass::half_t> ? halves(codes) : Pairs<Element>::round(floats(codes));
  }

 private:
  __device__ static uint32_t halves(uint32_t codes) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(codes) : "h"(static_cast<uint16_t>(codes)));
    return codes;
  }
};

// Its exponent becomes the lowest bits of the wider one, so that its subnormal is one there too. A
// product then makes up the difference between the two biases.
template <class Element>
struct E2M1 : NumberBase<E2M1<Element>, Element> {
  using P = Pairs<Element>;

  __device__ static uint32_t pair(uint32_t codes) {
    constexpr int kShift = P::kMantissaBits - 1;
    constexpr uint32_t kFactor = ((2 * P::kExponentBias - 1) << P::kMantissaBits) * 0x10001u;
    return P::mul(mask_and_flip(codes << kShift, 0x00070007 << kShift, codes << 12 & 0x80008000), kFactor);
  }
};

}  // namespace ct
