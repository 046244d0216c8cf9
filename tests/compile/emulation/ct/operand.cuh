// Stands in for the real header.
#pragma once

namespace ct {

constexpr uint64_t kEvictNormal = 0;

template <int...>
struct Operand;

}  // namespace ct
