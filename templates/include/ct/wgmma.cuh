// The order of a warpgroup's asynchronous WGMMAs. CuTe keeps these beside its hundreds of matrix
// instructions, in a header that would add a tenth to each build.
#pragma once

#include <cstdint>

namespace ct {

// Earlier writes to the registers are visible to the WGMMAs that follow.
__device__ __forceinline__ void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most `Pending` of the committed batches are still in flight.
template <int Pending>
__device__ __forceinline__ void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(Pending) : "memory");
}

// Stops the compiler from moving reads of the sums across a WGMMA.
__device__ __forceinline__ void pin(float& sum) { asm volatile("" : "+f"(sum) : : "memory"); }
__device__ __forceinline__ void pin(uint32_t& sum) { asm volatile("" : "+r"(sum) : : "memory"); }

template <class Sum, int Count>
__device__ __forceinline__ void pin(Sum (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) pin(sums[i]);
}

}  // namespace ct
