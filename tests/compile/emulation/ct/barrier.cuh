// Stands in for the real header.
#pragma once

namespace ct {

constexpr int kWarpThreads = 32, kGroupThreads = 128, kGroupWarps = 4, kVectors = 3;

struct Barrier {
  uint64_t word;
};

inline void named_wait(int id, int threads) { emulation::wait(emulation::named[id], threads); }
inline void wait_for_previous_kernel() {}
inline void let_next_kernel_start() {}

}  // namespace ct
