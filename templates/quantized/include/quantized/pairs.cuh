// Arithmetic on two 16-bit floats in one register. Each operation rounds once, and keeps subnormals.
#pragma once

#include <cutlass/numeric_types.h>

#include <cstdint>

namespace ct {

template <class Element>
struct Pairs;

// `kCounter` is the power of two whose mantissa counts in ones.
#define CT_PAIRS(Element, type, mantissa_bits, exponent_bias)                                      \
  template <>                                                                                      \
  struct Pairs<Element> {                                                                          \
    static constexpr int kMantissaBits = mantissa_bits, kExponentBias = exponent_bias;             \
    static constexpr uint32_t kCounter = ((exponent_bias + mantissa_bits) << mantissa_bits) * 0x10001u; \
    __device__ static uint32_t add(uint32_t x, uint32_t y) {                                       \
      asm("add.rn." type "x2 %0, %0, %1;" : "+r"(x) : "r"(y));                                     \
      return x;                                                                                    \
    }                                                                                              \
    __device__ static uint32_t sub(uint32_t x, uint32_t y) {                                       \
      asm("sub.rn." type "x2 %0, %0, %1;" : "+r"(x) : "r"(y));                                     \
      return x;                                                                                    \
    }                                                                                              \
    __device__ static uint32_t mul(uint32_t x, uint32_t y) {                                       \
      asm("mul.rn." type "x2 %0, %0, %1;" : "+r"(x) : "r"(y));                                     \
      return x;                                                                                    \
    }                                                                                              \
    __device__ static uint32_t fma(uint32_t x, uint32_t y, uint32_t z) {                           \
      asm("fma.rn." type "x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));                         \
      return x;                                                                                    \
    }                                                                                              \
    __device__ static uint32_t round(float2 x) {                                                   \
      uint32_t pair;                                                                               \
      asm("cvt.rn." type "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(x.x), "f"(x.y));                  \
      return pair;                                                                                 \
    }                                                                                              \
    __device__ static float2 widen(uint32_t pair) {                                                \
      float2 x;                                                                                    \
      asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32." type " %0, l; cvt.f32." type " %1, h; }" \
          : "=f"(x.x), "=f"(x.y)                                                                   \
          : "r"(pair));                                                                            \
      return x;                                                                                    \
    }                                                                                              \
  };

CT_PAIRS(cutlass::bfloat16_t, "bf16", 7, 127)
CT_PAIRS(cutlass::half_t, "f16", 10, 15)
#undef CT_PAIRS

__device__ __forceinline__ uint32_t low_twice(uint32_t pair) { return __byte_perm(pair, 0, 0x1010); }
__device__ __forceinline__ uint32_t high_twice(uint32_t pair) { return __byte_perm(pair, 0, 0x3232); }

// (x & mask) ^ bits. Written in C++, two constants would make it two instructions.
__device__ __forceinline__ uint32_t mask_and_flip(uint32_t x, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(bits));
  return x;
}

}  // namespace ct
