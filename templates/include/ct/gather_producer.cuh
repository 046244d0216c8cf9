// The producer of a grouped GEMM that gathers the rows of A. Hopper's TMA cannot, so a whole
// warpgroup copies them, into the layout that TMA would give. Its first thread also loads B.
#pragma once

#include "ct/producer.cuh"

namespace ct {

template <class G>
struct GatheredRows {
  static constexpr int kRowBytes = G::Lhs::kRowBytes, kCopyBytes = 16;
  // Eight neighbouring threads copy a row. A thread's rows are a multiple of the swizzle's 8 apart.
  static constexpr int kAcross = kRowBytes / kCopyBytes, kStep = kGroupThreads / kAcross;
  static constexpr int kCount = G::kTileM / kStep;

  const typename G::Params& params;
  const int thread;
  // Those of the table. -1 gives zeros, for an index that is out of range or a row of the next group.
  int sources[kCount];

  __device__ __forceinline__ GatheredRows(const typename G::Params& params, const Tile& tile, int thread)
      : params(params), thread(thread) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = tile.row + i * kStep + thread / kAcross;
      sources[i] = row < tile.end ? params.indices(0, row, 0) : params.tokens;
    }
#pragma unroll
    for (int& source : sources) {
      source += source < 0 ? params.tokens : 0;  // as in torch
      if (static_cast<uint32_t>(source) >= static_cast<uint32_t>(params.tokens)) source = -1;
    }
  }

  // Bytes outside K are zeros.
  __device__ __forceinline__ void copy(char* stage, int k) const {
    constexpr int kValueBytes = sizeof(*params.table.data), kValues = kCopyBytes / kValueBytes;
    const int first = k + thread % kAcross * kValues;
    const int bytes = k < 0 ? 0 : ::max(0, ::min(params.depth - first, kValues)) * kValueBytes;
    const auto* column = params.table.data + (bytes ? first : 0);
    const uint32_t to = cute::cast_smem_ptr_to_uint(stage) + thread / kAcross * kRowBytes + (thread ^ thread / kAcross) % kAcross * kCopyBytes;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      int source = sources[i];
      asm volatile("" : "+r"(source));  // or each row's address would be held, in twice the registers
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   : : "r"(to + i * kStep * kRowBytes), "l"(column + ::max(source, 0) * params.table.row_stride), "r"(source < 0 ? 0 : bytes)
                   : "memory");
    }
  }
};

template <class G>
__device__ __forceinline__ void produce_gathered(const typename G::Params* params, Storage<G>& smem, int thread) {
  static_assert(G::kGrouped && !G::kSwapped && G::kClusterN == 1);
  Scheduler<G> scheduler{params};
  RingCursor<G::kStages> cursor;
  wait_for_previous_kernel();
  let_next_kernel_start();
#pragma unroll 1
  for (uint32_t unit = scheduler.first_unit(); scheduler.seek(unit); unit += scheduler.unit_step()) {
    const Tile tile = scheduler.tile(unit);
    const GatheredRows<G> rows(*params, tile, thread);
#pragma unroll 1
    for (int k = scheduler.first_k(), left = scheduler.k_blocks(); left; --left, k += G::kTileK, cursor.step()) {
      smem.empty[cursor.stage].wait(cursor.phase ^ 1);
      Barrier& full = smem.full[cursor.stage];
      if (thread == 0) {
        full.expect_bytes(G::Rhs::kBytes);
        G::Rhs::load(&params->rhs0, full, smem.rhs(cursor.stage), tile.batch, first_column<G>(tile), k, scheduler.rank());
      }
      rows.copy(smem.lhs(cursor.stage), k);
      full.arrive_after_copies();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
  wait_for_sharers(smem, cursor);
}

}  // namespace ct
