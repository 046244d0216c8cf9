// One tile to a CTA, on CUTLASS's threadblock main loop for Ampere: cp.async into a ring of stages,
// then mma.sync or plain FMAs. Every later GPU runs it too.
//
// The products then pass through shared memory, so that a warp holds neighbouring columns, and the
// epilogue's inputs and outputs may have any strides.
#pragma once

#include <cutlass/arch/mma.h>
#include <cutlass/gemm/threadblock/default_mma.h>

#include "collective/interface.cuh"
#include "collective/order.cuh"

namespace ct {

template <class Gemm, class Fusion>
struct Multistage {
  using Params = typename Fusion::Params;
  using Compute = typename Fusion::Compute;
  using Tile = typename Gemm::Tile;
  using Mma = typename cutlass::gemm::threadblock::DefaultMma<
      typename Gemm::Element, typename Gemm::LayoutA, Gemm::kAlignment,
      typename Gemm::Element, typename Gemm::LayoutB, Gemm::kAlignment,
      Compute, cutlass::layout::RowMajor, typename Gemm::OperatorClass, cutlass::arch::Sm80,
      Tile, typename Gemm::WarpTile, typename Gemm::Instruction, Gemm::kStages,
      cutlass::arch::OpMultiplyAdd>::ThreadblockMma;

  static constexpr int kThreads = 32 * Mma::WarpCount::kCount;
  static constexpr int kProducts = Fusion::kProducts;
  static constexpr int kPitch = Tile::kN + 8;  // moves each row of a fragment to other banks
  static constexpr int kRowStep = kThreads / Tile::kN;
  static constexpr int kRowsInFlight = 8;
  static_assert(Mma::WarpCount::kK == 1 && kThreads % Tile::kN == 0);
  static_assert(Tile::kM % (kRowStep * kRowsInFlight) == 0);

  union Storage {
    typename Mma::SharedStorage stages;
    Compute products[kProducts][Tile::kM][kPitch];
  };
  static constexpr int kSmemBytes = sizeof(Storage);

  struct Arguments {
    Params params;
    typename Mma::IteratorA::Params a;
    typename Mma::IteratorB::Params b[kProducts];
    Order<Tile::kM, Tile::kN> tiles;
  };

  static CT_INLINE void run(const Arguments& args, char* smem) {
    auto& storage = *reinterpret_cast<Storage*>(smem);
    const Origin origin = args.tiles[blockIdx.x];
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
    multiply(args, origin, storage);
    finish(args.params, origin, storage);
  }

  static CT_INLINE void multiply(const Arguments& args, Origin origin, Storage& storage) {
    const Params& params = args.params;
    const int m = params.m, n = params.n, k = params.k;
    const int thread = threadIdx.x, lane = thread % 32;
    const int warp = __shfl_sync(~0u, thread / 32, 0);  // tells the compiler that it is uniform
    const auto start = [&](const auto& operand) {
      return const_cast<typename Gemm::Element*>(&operand(origin.batch, 0, 0));
    };

    typename Mma::FragmentC sums[kProducts];
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      typename Mma::IteratorA a(args.a, start(params.a), {m, k}, thread, {origin.row, 0});
      typename Mma::IteratorB b(args.b[i], start(Fusion::weight(params, i)), {k, n}, thread,
                                {0, origin.col});
      sums[i].clear();
      Mma(storage.stages, thread, warp, lane)((k + Tile::kK - 1) / Tile::kK, sums[i], a, b, sums[i]);
      __syncthreads();  // the stages are about to be overwritten
    }
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      typename Mma::Operator::IteratorC place({storage.products[i][0], kPitch}, lane);
      place.add_tile_offset({warp % Mma::WarpCount::kM, warp / Mma::WarpCount::kM});
      place.store(sums[i]);
    }
    __syncthreads();  // each warp reads what the others have written
  }

  static CT_INLINE void finish(const Params& params, Origin origin, const Storage& storage) {
    const int x = threadIdx.x % Tile::kN, col = origin.col + x;
    const int rows = ::min(Tile::kM, int(params.m) - origin.row);
    if (col >= params.n) return;
#pragma unroll 1
    for (int top = threadIdx.x / Tile::kN; top < rows; top += kRowStep * kRowsInFlight) {
      // All the loads come first, since the compiler may not move one past a store.
      typename Fusion::Inputs inputs[kRowsInFlight];
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        const int y = ::min(top + i * kRowStep, rows - 1);
        inputs[i] = Fusion::load(params, origin.batch, origin.row + y, col);
      }
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        const int y = top + i * kRowStep;
        Compute products[kProducts];
        for (int p = 0; p < kProducts; ++p) products[p] = storage.products[p][y][x];
        const auto outputs = Fusion::compute(params, products, inputs[i]);
        if (y < rows) Fusion::template store<0>(params, origin.batch, origin.row + y, col, outputs);
      }
    }
  }

  static const char* launch(void (*kernel)(Arguments), const Params& params, int, void* stream) {
    if (const char* error = check_sizes(params)) return error;
    constexpr int kBytes = Gemm::kAlignment * sizeof(typename Gemm::Element);
    constexpr bool kWalksK = std::is_same_v<typename Gemm::LayoutA, cutlass::layout::RowMajor> ||
                             std::is_same_v<typename Gemm::LayoutB, cutlass::layout::ColumnMajor>;
    if (kWalksK && params.k % Gemm::kAlignment) return "K is no multiple of the kernel's alignment";
    if (!is_aligned(params.a, kBytes)) return "A is not aligned as the kernel needs";

    Arguments args = {params, typename Gemm::LayoutA(params.a.row_stride), {}, {}};
    if (const char* error = args.tiles.plan(params)) return error;
    for (int i = 0; i < kProducts; ++i) {
      if (!is_aligned(Fusion::weight(params, i), kBytes)) return "B is not aligned as the kernel needs";
      args.b[i] = typename Gemm::LayoutB(Fusion::weight(params, i).row_stride);
    }
    const dim3 grid(args.tiles.count);
    return enqueue(kernel, args, {grid, dim3(kThreads), dim3(1), kSmemBytes, Gemm::kDependent}, stream);
  }
};

}  // namespace ct
