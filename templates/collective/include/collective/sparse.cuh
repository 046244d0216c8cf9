// The builder's sparse main loop, made to read metadata in the order that cuSPARSELt stores it.
//
// That is blocks of 64 x 64 values in 512 bytes, with those along K adjacent. From the lowest, the
// bits of a nibble's address in a block are r3 g2 g0 g1 r0 r1 r2 r4 r5 g3, where r is the row and g
// the group of four. TMA moves whole blocks, and each thread sorts its own nibbles.
#pragma once

#include <cutlass/gemm/collective/collective_builder.hpp>

namespace ct {

constexpr int kSparseBlock = 64;

// CUTLASS's own layout has a fixed stride between blocks of rows.
template <class Layout>
auto with_adjacent_k_blocks(const Layout& theirs) {
  const int64_t along = kSparseBlock * kSparseBlock, down = along * cute::size<1, 1>(theirs);
  return cute::make_layout(theirs.shape(), cute::make_stride(cute::make_stride(cute::stride<0, 0>(theirs), down),
                                                             cute::make_stride(cute::stride<1, 0>(theirs), along),
                                                             int64_t(0)));
}

// WGMMA wants g0 g1 r3 in each word, and takes g2 from the thread.
__device__ __forceinline__ uint32_t sorted_nibbles(uint2 stored, int thread) {
  const uint32_t own = __byte_perm(stored.x, stored.y, thread % 2 ? 0x7351 : 0x6240);
  return (own & 0xf0f00f0f) | (own >> 12 & 0x0000f0f0) | (own << 12 & 0x0f0f0000);
}

template <class Base>
struct SortingMainloop : Base {
  using Pipeline = typename Base::MainloopPipeline;
  using State = typename Base::PipelineState;
  static constexpr int kGroups = cute::size(typename Base::TiledMma{}) / 128;
  static constexpr int kBlocks = cute::size<0>(typename Base::TileShape{}) / kSparseBlock;
  static constexpr int kOwnBlocks = kBlocks / kGroups, kSteps = 2;
  static_assert(cute::size<2>(typename Base::TileShape{}) == kSparseBlock);

  template <class Sums>
  CUTLASS_DEVICE void mma(Pipeline pipeline, State state, Sums& sums, int k_blocks, int thread,
                          typename Base::TensorStorage& storage, const typename Base::Params&) {
    using cute::_;
    const int group = __shfl_sync(~0u, thread / 128 % kGroups, 0);
    typename Base::TiledMma instruction;
    const auto share = instruction.get_thread_slice(128 * group);
    const auto weights = share.partition_fragment_A(
        cute::make_tensor(cute::make_smem_ptr(storage.smem_A.begin()), typename Base::SmemLayoutA{}));
    const auto dense = share.partition_fragment_B(
        cute::make_tensor(cute::make_smem_ptr(storage.smem_B.begin()), typename Base::SmemLayoutB{}));
    const auto* stored = reinterpret_cast<const uint2(*)[kBlocks][kSteps][32]>(&storage.smem_E);

    auto metadata = cute::make_tensor<typename Base::ElementEMma>(
        cute::Shape<cute::_32, cute::Int<kOwnBlocks>, cute::Int<kSteps>>{});
    auto words = cute::recast<uint32_t>(metadata);
    uint2 unsorted[kSteps * kOwnBlocks];
    const auto fetch = [&] {
      pipeline.consumer_wait(state);
#pragma unroll
      for (int i = 0; i < kSteps * kOwnBlocks; ++i) {
        unsorted[i] = stored[state.index()][i % kOwnBlocks * kGroups + group][i / kOwnBlocks][thread % 128 / 4];
      }
    };

    instruction.accumulate_ = cute::GMMA::ScaleOut::Zero;
    fetch();
#pragma unroll 1
    for (int remaining = k_blocks - 1; remaining >= 0; --remaining) {
      const State current = state;
      const int stage = current.index();
#pragma unroll
      for (int i = 0; i < kSteps * kOwnBlocks; ++i) {
        words(i) = sorted_nibbles(unsorted[i], thread);
        cute::warpgroup_fence_operand(words(i));
      }
      // The next stage's metadata is read behind these WGMMAs. The last stage just reads its own again.
      if (remaining) ++state;
      fetch();
      cute::warpgroup_fence_operand(sums);
      cute::warpgroup_arrive();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        cute::gemm(instruction, cute::make_zip_tensor(weights(_, _, step, stage), metadata(_, _, step)),
                   dense(_, _, step, stage), sums);
        instruction.accumulate_ = cute::GMMA::ScaleOut::One;
      }
      cute::warpgroup_commit_batch();
      // A WGMMA in flight still reads its metadata, but ptxas takes those registers to be free.
      // So no work may stand before this wait, and the next words cannot be sorted meanwhile.
      cute::warpgroup_wait<0>();
      cute::warpgroup_fence_operand(sums);
      pipeline.consumer_release(current);
    }
  }

  CUTLASS_DEVICE void mma_tail(Pipeline, State, int) {}
};

template <class Built, bool kSparse>
struct MainloopFrom {
  using Type = Built;
};

template <class Policy, class Tile, class Element, class Values, class Metadata, class... Rest>
struct MainloopFrom<
    cutlass::gemm::collective::CollectiveMma<Policy, Tile, Element, cute::tuple<Values, Metadata>, Rest...>, true> {
  using Layouts = cute::tuple<Values, decltype(with_adjacent_k_blocks(Metadata{}))>;
  using Type = SortingMainloop<cutlass::gemm::collective::CollectiveMma<Policy, Tile, Element, Layouts, Rest...>>;
};

}  // namespace ct
