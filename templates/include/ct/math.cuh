// The scalar functions that printed epilogues call. They also compile for the host, where the
// tests hold them to their error bounds.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define CT_INLINE __device__ __forceinline__
#else
#define CT_INLINE inline
#endif

namespace ct {

#ifdef __CUDACC__

// Hardware approximations, each within 2 ulp. The first two flush denormals.
CT_INLINE float exp2_ftz(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
CT_INLINE float rcp_ftz(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
CT_INLINE float div(float x, float y) { asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
CT_INLINE float sqrt(float x) { return sqrtf(x); }
CT_INLINE float rsqrt(float x) { return rsqrtf(x); }

// For the tanh form of GELU with outputs of 16 bits. On an H100 its error is below 1e-5.
CT_INLINE float fast_tanh(float x) { asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x; }

// As in torch, a NaN on either side wins.
CT_INLINE float min(float x, float y) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
CT_INLINE float max(float x, float y) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }

CT_INLINE float round_to_bf16(float x) {
  uint32_t high_half;
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(high_half) : "f"(x));
  return __uint_as_float(high_half);
}

CT_INLINE float round_to_fp16(float x) {
  asm("{ .reg .f16 h; cvt.rn.f16.f32 h, %0; cvt.f32.f16 %0, h; }" : "+f"(x));
  return x;
}

#else

CT_INLINE float exp2_ftz(float x) { return exp2f(x); }
CT_INLINE float rcp_ftz(float x) { return 1.0f / x; }
CT_INLINE float div(float x, float y) { return x / y; }
CT_INLINE float sqrt(float x) { return sqrtf(x); }
CT_INLINE float rsqrt(float x) { return 1.0f / sqrtf(x); }
CT_INLINE float fast_tanh(float x) { return tanhf(x); }
CT_INLINE float min(float x, float y) { return x < y || x != x ? x : y; }
CT_INLINE float max(float x, float y) { return x > y || x != x ? x : y; }
CT_INLINE float round_to_fp16(float x) { return static_cast<_Float16>(x); }

CT_INLINE float round_to_bf16(float x) {
  if (x != x) return x;
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  bits = (bits + 0x7fffu + ((bits >> 16) & 1u)) & 0xffff0000u;
  std::memcpy(&x, &bits, sizeof bits);
  return x;
}

#endif

constexpr float kLog2E = 1.4426950408889634f;

CT_INLINE float exp(float x) { return expf(x); }
CT_INLINE float sigmoid(float x) { return div(1.0f, 1.0f + expf(-x)); }
CT_INLINE float sign(float x) { return float(x > 0.0f) - float(x < 0.0f); }

// 1 / (1 + 2^x): sigmoid with a scaled argument, for outputs of 16 bits. The scaling costs up to 1e-5
// of the result. The reciprocal is taken four times too large, or it would flush to 0 past x = 126.
CT_INLINE float logistic2(float x) { return 0.25f * rcp_ftz(0.25f + exp2_ftz(x - 2.0f)); }

// (1 + erf(c x)) / 2 for a constant c > 0, at a third of the cost of erff. It is for outputs of
// 16 bits: the error is below 1e-5, and below 3e-5 of the result for c x > -2. The polynomial is
// a minimax fit of log2(erfc(t) / 2) that falls to minus infinity, so it needs no clamp.
CT_INLINE float half_one_plus_erf(float x, float c) {
  const float t = fabsf(x);
  float p = -2.40811822e-3f * c * c * c * c * c;
  p = fmaf(p, t, 2.70422846e-2f * c * c * c * c);
  p = fmaf(p, t, -1.44566074e-1f * c * c * c);
  p = fmaf(p, t, -9.21065569e-1f * c * c);
  p = fmaf(p, t, -1.62740088f * c);
  const float tail = exp2_ftz(fmaf(p, t, -1.0f));
  return x < 0.0f ? tail : 1.0f - tail;
}

}  // namespace ct
