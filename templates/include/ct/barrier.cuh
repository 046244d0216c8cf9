// Barriers, and the ring of shared-memory stages that they guard.
#pragma once

#include <cutlass/arch/barrier.h>

namespace ct {

constexpr int kWarpThreads = 32;
constexpr int kGroupThreads = 128;
constexpr int kGroupWarps = kGroupThreads / kWarpThreads;

// A wait of about ten seconds is a bug. A fault turns a hung GPU into an error.
constexpr uint32_t kWaitLimitClockWraps = 5;

// Counts the changes in the lowest bit of the clock's high word, from a first reading of 0 or 1. A
// preempted thread may resume on another SM, whose clock is ahead or behind, and that counts once.
__host__ __device__ constexpr uint32_t count_wrap(uint32_t seen, uint32_t wraps) { return seen + ((seen ^ wraps) & 1); }

__device__ __forceinline__ uint32_t clock_wraps() {
  uint32_t wraps;
  asm volatile("mov.u32 %0, %%clock_hi;" : "=r"(wraps));
  return wraps;
}

// Ends the kernel with an illegal-address error. With the `trap` instruction in it, ptxas holds
// the kernel to its registers at launch, whatever setmaxnreg grants, and spills the accumulators.
__device__ __forceinline__ void fault() { asm volatile("st.global.u32 [%0], 0;" : : "l"(0ull)); }

template <class Condition>
__device__ __forceinline__ void spin_until(Condition is_met) {
  if (!is_met()) {
    uint32_t seen = clock_wraps() & 1;
    while (!is_met()) {
      seen = count_wrap(seen, clock_wraps());
      if (seen > kWaitLimitClockWraps) fault();
    }
  }
  asm volatile("" ::: "memory");
}

// One mbarrier in shared memory.
struct Barrier {
  using Atom = cutlass::arch::ClusterTransactionBarrier;
  uint64_t word;

  __device__ void init(uint32_t arrivals) { Atom::init(&word, arrivals); }
  __device__ void expect_bytes(uint32_t bytes) { Atom::arrive_and_expect_tx(&word, bytes); }
  __device__ void arrive() { Atom::arrive(&word); }
  __device__ void arrive_after_copies() { cutlass::arch::cpasync_barrier_arrive_noinc(&word); }
  __device__ void arrive_at(uint32_t cta_rank) { Atom::arrive(&word, cta_rank, true); }

  __device__ __forceinline__ void wait(uint32_t phase) {
    spin_until([&] { return Atom::try_wait(&word, phase); });
  }
};

// Ids of the hardware's named barriers. Id 0 is __syncthreads().
enum NamedBarrier : int {
  kTurn = 1,      // + group: this ping-pong group may use the tensor cores
  kVectors = 3,   // + group: this group's copy of a column vector
  kConsumers = 7  // every consumer has finished reading the stages
};

__device__ __forceinline__ void named_wait(int id, int threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(id), "r"(threads) : "memory");
}

// A position in a ring of stages. The phase flips on each lap.
template <int Stages>
struct RingCursor {
  uint32_t stage = 0;
  uint32_t phase = 0;

  __device__ void step() {
    if (++stage == Stages) {
      stage = 0;
      phase ^= 1;
    }
  }

  __device__ void skip(uint32_t count) {
    stage += count;
    phase ^= (stage / Stages) & 1;
    stage %= Stages;
  }
};

// Dependent launch: a kernel may start early, but until its predecessor has finished it must not
// write global memory, nor read any that a running kernel may write.
__device__ __forceinline__ void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ __forceinline__ void let_next_kernel_start() {
  asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace ct
