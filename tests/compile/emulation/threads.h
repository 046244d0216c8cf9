// CUDA's threads on one CPU thread: each is a fiber, which gives way at a shuffle or a barrier.
// A warp runs as far as it can before the next one starts, so a missing barrier shows.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include <cuda.h>
#include <cuda_fp16.h>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cutlass/numeric_types.h>

inline uint3 threadIdx, blockIdx, gridDim;

namespace emulation {

constexpr int kMaxThreads = 1024;
constexpr int kStackBytes = 1 << 16;

struct Barrier {
  int arrived, laps;
};
struct Fiber {
  jmp_buf place;
  bool has_started, has_ended;
  int shuffles;
};

inline Fiber fibers[kMaxThreads];
inline Barrier named[16], warps[kMaxThreads / 32];
inline float exchanged[2][kMaxThreads];
inline jmp_buf scheduler;
inline long progress;
inline int block_threads;
inline void (*kernel)();

inline void wait(Barrier& barrier, int threads) {
  const int lap = barrier.laps;
  ++progress;
  if (++barrier.arrived == threads) barrier = {0, lap + 1};
  while (barrier.laps == lap) {
    if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
  }
}

inline void resume(unsigned thread) {
  alignas(128) static char stacks[kMaxThreads][kStackBytes];
  static ucontext_t start;
  Fiber& fiber = fibers[threadIdx.x = thread];
  if (fiber.has_ended || _setjmp(scheduler)) return;
  if (fiber.has_started) _longjmp(fiber.place, 1);
  fiber.has_started = true;
  getcontext(&start);
  start.uc_stack = {stacks[thread], 0, kStackBytes};
  makecontext(&start, [] {
    kernel();
    fibers[threadIdx.x].has_ended = true;
    ++progress;
    _longjmp(scheduler, 1);
  }, 0);
  setcontext(&start);
}

// Returns whether every thread has ended.
inline bool launch(void (*function)(), unsigned blocks, int threads) {
  kernel = function, gridDim.x = blocks, block_threads = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    std::fill_n(fibers, threads, Fiber{});
    for (long before = -1; before != progress;) {
      before = progress;
      for (int first = 0; first < threads; first += 32) {
        for (long seen = -1; seen != progress;) {
          seen = progress;
          for (int lane = 0; lane < 32; ++lane) resume(first + lane);
        }
      }
    }
    if (!std::all_of(fibers, fibers + threads, [](const Fiber& x) { return x.has_ended; })) return false;
  }
  return true;
}

}  // namespace emulation

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  const unsigned thread = threadIdx.x;
  float* values = emulation::exchanged[emulation::fibers[thread].shuffles++ % 2];
  values[thread] = value;
  emulation::wait(emulation::warps[thread / 32], 32);
  return values[thread ^ distance];
}

inline void __syncthreads() { emulation::wait(emulation::named[0], emulation::block_threads); }
inline float __fadd_rn(float x, float y) { return x + y; }
float __uint_as_float(unsigned);
int __float_as_int(float);
using std::max, std::min;

#undef __shared__
#define __shared__ static
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__

// From here on, PTX is dropped. Nothing that the tests run depends on any.
constexpr int DROPPED = 0;
#define DROPPED(...)
#define asm DROPPED
#define volatile(...)
