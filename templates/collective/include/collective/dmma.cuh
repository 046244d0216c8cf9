// fp64 on Hopper, for which CUTLASS has no builder: a persistent kernel on TMA and DMMA.
//
// A product of low rank moves memory for as long as it multiplies. So two warpgroups each work
// through their own tiles, out of step, and one multiplies while the other reads and stores.
#pragma once

#include <cutlass/arch/reg_reconfig.h>
#include <cutlass/layout/matrix.h>

#include "collective/dmma_operand.cuh"
#include "collective/order.cuh"

namespace ct {

template <class Gemm, class Fusion>
struct Dmma {
  using Params = typename Fusion::Params;
  static constexpr int kTileM = Gemm::kTileM, kTileN = 64, kTileK = 16, kStages = Gemm::kStages;
  using A = WideOperand<kTileM, std::is_same_v<typename Gemm::LayoutA, cutlass::layout::RowMajor>>;
  using B = WideOperand<kTileN, std::is_same_v<typename Gemm::LayoutB, cutlass::layout::ColumnMajor>>;

  static constexpr int kThreads = 3 * kGroupThreads;
  static constexpr int kProducerWarp = 2 * kGroupWarps;
  // A group's warps stand two by two. An instruction makes 16 x 8 sums.
  static constexpr int kWarpM = kTileM / 2, kWarpN = kTileN / 2;
  static constexpr int kDown = kWarpM / 16, kAcross = kWarpN / 8, kSteps = kTileK / 4;
  static constexpr int kInputBytes = sizeof(typename Fusion::Inputs);
  static constexpr int kRowsInFlight = kInputBytes <= 8 ? 16 : kInputBytes <= 16 ? 8 : 4;

  using Sums = double[kDown][kAcross][4];
  using Inputs = typename Fusion::Inputs[kRowsInFlight];
  struct Fragments {
    double a[2 * kDown], b[kAcross];
  };

  using Stage = char[A::kBytes + B::kBytes];
  using Buffer = double[16][kWarpN];
  struct Ring {
    Barrier full[kStages], empty[kStages];
  };
  struct Storage {
    Stage stages[2][kStages];
    Buffer buffers[kProducerWarp];
    Ring rings[2];
  };
  static constexpr int kSmemBytes = sizeof(Storage);

  struct Arguments {
    CUtensorMap a, b;
    Params params;
    Order<kTileM, kTileN> tiles;
    int k_blocks;
  };

  static CT_INLINE void run(const Arguments& args, char* smem) {
    auto& storage = *reinterpret_cast<Storage*>(smem);
    const int warp = __shfl_sync(~0u, threadIdx.x / kWarpThreads, 0), lane = threadIdx.x % kWarpThreads;
    if (warp < kProducerWarp && warp / 2 < kStages && lane == 0) {
      storage.rings[warp % 2].full[warp / 2].init(1);
      storage.rings[warp % 2].empty[warp / 2].init(kGroupWarps);
      cutlass::arch::fence_barrier_init();
    } else if (warp == kProducerWarp && lane == 0) {
      cute::prefetch_tma_descriptor(&args.a);
      cute::prefetch_tma_descriptor(&args.b);
    }
    __syncthreads();
    if (warp < kProducerWarp) {
      cutlass::arch::warpgroup_reg_alloc<240>();
      consume(args, storage, warp, lane);
    } else {
      cutlass::arch::warpgroup_reg_dealloc<24>();
      if (warp < kProducerWarp + 2 && cute::elect_one_sync()) produce(args, storage, warp % 2);
    }
  }

  static CT_INLINE void produce(const Arguments& args, Storage& storage, int group) {
    Ring& ring = storage.rings[group];
    RingCursor<kStages> cursor;
#pragma unroll 1
    for (uint32_t tile = blockIdx.x + group * gridDim.x; tile < args.tiles.count; tile += 2 * gridDim.x) {
      const Origin origin = args.tiles[tile];
      if (tile < 2 * gridDim.x) {
        wait_for_previous_kernel();
        let_next_kernel_start();
      }
#pragma unroll 1
      for (int block = 0; block < args.k_blocks; ++block, cursor.step()) {
        Barrier& full = ring.full[cursor.stage];
        char* stage = storage.stages[group][cursor.stage];
        ring.empty[cursor.stage].wait(cursor.phase ^ 1);
        full.expect_bytes(sizeof(Stage));
        A::load(args.a, full, stage, origin.batch, origin.row, block * kTileK);
        B::load(args.b, full, stage + A::kBytes, origin.batch, origin.col, block * kTileK);
      }
    }
  }

  static CT_INLINE void consume(const Arguments& args, Storage& storage, int warp, int lane) {
    const int group = warp / kGroupWarps;
    const int top = warp % 2 * kWarpM, left = warp / 2 % 2 * kWarpN;
    const A a(top, lane);
    const B b(left, lane);
    Ring& ring = storage.rings[group];
    RingCursor<kStages> cursor;
    const auto read = [&](Fragments& to, int step) {
      const char* stage = storage.stages[group][cursor.stage];
#pragma unroll
      for (int i = 0; i < 2 * kDown; ++i) to.a[i] = a.read(stage, i, step);
#pragma unroll
      for (int j = 0; j < kAcross; ++j) to.b[j] = b.read(stage + A::kBytes, j, step);
    };
    // The second group starts once the first has begun this block of its first tile.
    int signal = group == 0 && blockIdx.x + gridDim.x < args.tiles.count ? args.k_blocks / 2 : -1;
    wait_for_previous_kernel();
#pragma unroll 1
    for (uint32_t tile = blockIdx.x + group * gridDim.x; tile < args.tiles.count; tile += 2 * gridDim.x) {
      const Origin origin = args.tiles[tile];
      const Origin own = {origin.batch, origin.row + top, origin.col + left + lane};
      if (tile == blockIdx.x + gridDim.x) named_wait(kTurn, 2 * kGroupThreads);
      Inputs inputs;
      load(inputs, args.params, own, 0);  // they arrive during the main loop
      Sums sums = {};
#pragma unroll 1
      for (int block = 0; block < args.k_blocks; ++block, cursor.step()) {
        ring.full[cursor.stage].wait(cursor.phase);
        if (block == signal) named_arrive(kTurn, 2 * kGroupThreads);
        Fragments fragments[2];
        read(fragments[0], 0);
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          if (step + 1 < kSteps) read(fragments[step % 2 ^ 1], step + 1);
          add_products(sums, fragments[step % 2]);
        }
        // Or TMA could refill the stage while our reads still queue behind the other group's stores.
        cutlass::arch::fence_view_async_shared();
        __syncwarp();
        if (lane == 0) ring.empty[cursor.stage].arrive();
      }
      signal = -1;
      finish(sums, inputs, args.params, own, storage.buffers[warp], lane);
    }
  }

  static CT_INLINE void add_products(Sums& sums, const Fragments& from) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        double* d = sums[i][j];
        asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
                     : "d"(from.a[2 * i]), "d"(from.a[2 * i + 1]), "d"(from.b[j]));
      }
    }
  }

  static CT_INLINE void load(Inputs& inputs, const Params& params, Origin own, int first) {
    const int last_row = params.m - 1, col = ::min(own.col, int(params.n) - 1);
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      inputs[i] = Fusion::load(params, own.batch, ::min(own.row + first + i, last_row), col);
    }
  }

  // The sums pass through shared memory, 16 rows at a time, so that each lane gets one column.
  // Odd rows have their runs of 8 exchanged, which moves them to other banks.
  static CT_INLINE void finish(const Sums& sums, Inputs& next, const Params& params, Origin own,
                               Buffer& buffer, int lane) {
#pragma unroll 1
    for (int first = 0; first < kWarpM; first += kRowsInFlight) {
      Inputs inputs;
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) inputs[i] = next[i];
      // These loads come first, since the compiler may not move one past a store.
      if (first + kRowsInFlight < kWarpM) load(next, params, own, first + kRowsInFlight);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        if (first != 16 * i) continue;
#pragma unroll
        for (int j = 0; j < 2 * kAcross; ++j) {
          const double* pair = &sums[i][j / 2][j % 2 * 2];
          reinterpret_cast<double2*>(buffer[j % 2 * 8 + lane / 4])[(j / 2 ^ lane / 4 % 2) * 4 + lane % 4] = {pair[0], pair[1]};
        }
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        const int row = own.row + first + i;
        const auto outputs = Fusion::compute(params, &buffer[first % 16 + i][lane ^ i % 2 * 8], inputs[i]);
        if (row < int(params.m) && own.col < int(params.n)) {
          Fusion::template store<0>(params, own.batch, row, own.col, outputs);
        }
      }
    }
  }

  static const char* launch(void (*kernel)(Arguments), const Params& params, int sms, void* stream) {
    if (const char* error = check_sizes(params)) return error;
    if (!is_aligned(params.a, 16)) return "TMA cannot address A";
    if (!is_aligned(params.b, 16)) return "TMA cannot address B";
    Arguments args = {{}, {}, params, {}, int((params.k + kTileK - 1) / kTileK)};
    if (const char* error = args.tiles.plan(params)) return error;
    if (const char* error = A::describe(args.a, params.a, params.batch, params.m, params.k)) return error;
    if (const char* error = B::describe(args.b, params.b, params.batch, params.n, params.k)) return error;
    const dim3 grid(args.tiles.count < sms ? args.tiles.count : sms);
    return enqueue(kernel, args, {grid, dim3(kThreads), dim3(1), kSmemBytes, true}, stream);
  }
};

}  // namespace ct
