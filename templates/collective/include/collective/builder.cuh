// A persistent TMA kernel from CUTLASS's collective builders, for Hopper or Blackwell.
//
// Only the left operand of a matrix instruction can be sparse. Our sparse operand is B, so such a
// kernel computes the transposed product, and stores it transposed.
#pragma once

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "collective/interface.cuh"
#include "collective/sparse.cuh"
#include "collective/visitor.cuh"

namespace ct {

template <class Gemm, class Fusion>
struct Builder {
  using Params = typename Fusion::Params;
  using Element = typename Gemm::Element;
  using ElementD = std::remove_pointer_t<decltype(Params::out0.data)>;
  using RowMajor = cutlass::layout::RowMajor;
  template <class Layout>
  using Transposed = typename cutlass::layout::LayoutTranspose<Layout>::type;

  static constexpr bool kSparse =
      std::is_same_v<typename Gemm::OperatorClass, cutlass::arch::OpClassSparseTensorOp>;
  using LayoutLeft = std::conditional_t<kSparse, RowMajor, typename Gemm::LayoutA>;
  using LayoutRight =
      std::conditional_t<kSparse, Transposed<typename Gemm::LayoutA>, typename Gemm::LayoutB>;
  using LayoutD =
      std::conditional_t<kSparse, Transposed<typename Gemm::LayoutD>, typename Gemm::LayoutD>;

  static constexpr int kTmaBytes = 16;
  static constexpr int kAlignment = kTmaBytes / sizeof(Element);
  static constexpr int kAlignmentD = kTmaBytes / sizeof(ElementD);

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      typename Gemm::Arch, cutlass::arch::OpClassTensorOp, typename Gemm::Tile,
      typename Gemm::Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float,
      void, LayoutD, kAlignmentD, ElementD, LayoutD, kAlignmentD, typename Gemm::EpilogueSchedule,
      Visitor<Fusion, ElementD, kSparse>>::CollectiveOp;

  using Built = typename cutlass::gemm::collective::CollectiveBuilder<
      typename Gemm::Arch, typename Gemm::OperatorClass,
      Element, LayoutLeft, kAlignment * (kSparse ? 2 : 1), Element, LayoutRight, kAlignment,
      float, typename Gemm::Tile, typename Gemm::Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename Gemm::Schedule>::CollectiveOp;
  using Mainloop = typename MainloopFrom<Built, kSparse>::Type;

  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;
  using Arguments = typename Kernel::Params;

  static constexpr int kThreads = Kernel::MaxThreadsPerBlock;
  static constexpr int kSmemBytes = Kernel::SharedStorageSize;

  static CT_INLINE void run(const Arguments& args, char* smem) { Kernel()(args, smem); }

  // CuTe's stride of a tensor, whose one static mode is the contiguous one.
  template <class Stride, class T>
  static Stride stride_of(const Tensor<T>& tensor) {
    Stride stride;
    cute::get<cute::is_static_v<cute::tuple_element_t<0, Stride>> ? 1 : 0>(stride) = tensor.row_stride;
    cute::get<2>(stride) = tensor.batch_stride;
    return stride;
  }

  static void set_operands(typename Kernel::Arguments& args, const Params& params) {
    auto& mainloop = args.mainloop;
    const int batch = params.batch, m = params.m, n = params.n, k = params.k;
    if constexpr (kSparse) {
      // B holds its n x k / 2 values, and then their metadata.
      args.problem_shape = {n, m, k, batch};
      mainloop.ptr_A = params.b.data;
      mainloop.layout_a = Mainloop::SparseConfig::fill_layoutA(args.problem_shape);
      mainloop.ptr_E = reinterpret_cast<decltype(mainloop.ptr_E)>(params.b.data + params.n * k / 2);
      mainloop.layout_e = with_adjacent_k_blocks(Mainloop::SparseConfig::fill_layoutE(args.problem_shape));
      mainloop.ptr_B = params.a.data;
      mainloop.dB = stride_of<typename Kernel::StrideB>(params.a);
    } else {
      args.problem_shape = {m, n, k, batch};
      mainloop.ptr_A = params.a.data;
      mainloop.dA = stride_of<typename Kernel::StrideA>(params.a);
      mainloop.ptr_B = params.b.data;
      mainloop.dB = stride_of<typename Kernel::StrideB>(params.b);
    }
  }

  // `can_implement` would refuse rows that start on 16 bytes but do not end there, which TMA can read.
  static const char* check(const Params& params) {
    if (const char* error = check_sizes(params)) return error;
    if (!is_aligned(params.a, kTmaBytes)) return "TMA cannot address A";
    if (!is_aligned(params.b, kTmaBytes)) return "TMA cannot address B";
    if (!is_aligned(params.out0, kTmaBytes)) return "TMA cannot address the output";
    if (kSparse && (params.batch > 1 || params.k % 16)) {
      return "a sparse product takes no batch, and its K must be a multiple of 16";
    }
    return nullptr;
  }

  static const char* launch(void (*kernel)(Arguments), const Params& params, int sms, void* stream) {
    if (const char* error = check(params)) return error;
    typename Kernel::Arguments args{};
    args.mode = cutlass::gemm::GemmUniversalMode::kGemm;
    set_operands(args, params);
    args.epilogue.thread = params;
    args.epilogue.ptr_D = params.out0.data;
    args.epilogue.dD = stride_of<typename Kernel::StrideD>(params.out0);
    args.hw_info.sm_count = sms;
    args.scheduler.max_swizzle_size = params.swizzle;
    if (Kernel::get_workspace_size(args)) return "the kernel needs a workspace";

    const Arguments lowered = Kernel::to_underlying_arguments(args, nullptr);
    const dim3 cluster(cute::size<0>(typename Gemm::Cluster{}), cute::size<1>(typename Gemm::Cluster{}));
    const Geometry geometry = {Kernel::get_grid_shape(lowered), Kernel::get_block_shape(), cluster,
                               kSmemBytes, Gemm::kDependent};
    return enqueue(kernel, lowered, geometry, stream);
  }
};

}  // namespace ct
