// Conversions for an epilogue's inputs and outputs, and the fp64 forms of its functions. They also
// compile for the host.
#pragma once

#include <type_traits>

#include "ct/math.cuh"

namespace ct {

// CUTLASS's own number types convert only to and from float.
template <class To, class From>
CT_INLINE To convert(From value) {
  if constexpr (std::is_arithmetic_v<To> && std::is_arithmetic_v<From>) {
    return static_cast<To>(value);
  } else {
    return static_cast<To>(static_cast<float>(value));
  }
}

namespace fp64 {

// As in torch, a NaN on either side wins.
CT_INLINE double min(double x, double y) { return x < y || x != x ? x : y; }
CT_INLINE double max(double x, double y) { return x > y || x != x ? x : y; }
CT_INLINE double sign(double x) { return double(x > 0.0) - double(x < 0.0); }

}  // namespace fp64
}  // namespace ct
