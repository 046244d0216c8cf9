// One side of the product: its layout in a stage, how TMA fills it, and how WGMMA reads it.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90_desc.hpp>

#include "ct/barrier.cuh"

namespace ct {

constexpr uint64_t kEvictNormal = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
constexpr uint64_t kEvictFirst = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);

// One WGMMA takes 32 bytes of each row, whatever their type.
constexpr int kStepsPerStage = 4;

// `Parts` tensors (two for a gated pair) each give `Rows` rows of 128 bytes along K. With Panel = 0
// they are K-major. Otherwise they have 16 bits, and are cut into panels of `Panel` contiguous rows.
// `Sharers` CTAs need the same rows: each loads a slice and multicasts it.
template <int Rows, int Parts, int Panel, int Sharers>
struct Operand {
  static constexpr bool kKMajor = Panel == 0;
  static constexpr int kRows = Rows;
  static constexpr int kRowBytes = 128;
  static constexpr int kPanelDepth = 64;
  static constexpr int kPartBytes = Rows * kRowBytes;
  static constexpr int kBytes = Parts * kPartBytes;
  // The contiguous run in shared memory, which is also the span of the swizzle.
  static constexpr int kLineBytes = kKMajor ? kRowBytes : Panel * kRowBytes / kPanelDepth;
  // The lines of one sharer's box.
  static constexpr int kLines = (kKMajor ? Rows : kPanelDepth) / Sharers;

  __device__ static int first_line(int rank) { return rank % Sharers * kLines; }

  // Issues this CTA's share of the boxes that make up one stage. Sharers have adjacent ranks.
  __device__ static void load(const CUtensorMap* maps, Barrier& full, char* stage, int batch, int row, int k, int rank,
                              uint64_t policy = kEvictNormal) {
    const int sharer = rank % Sharers;
    const uint16_t receivers = ((1 << Sharers) - 1) << (rank - sharer);
    const auto box = [&](int part, int offset, int inner, int outer) {
      char* to = stage + part * kPartBytes + offset;
      if constexpr (Sharers > 1) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(maps + part, &full.word, receivers, policy, to, inner, outer, batch);
      } else {
        cute::SM90_TMA_LOAD_3D::copy(maps + part, &full.word, policy, to, inner, outer, batch);
      }
    };
    const int first = first_line(rank);
#pragma unroll
    for (int part = 0; part < Parts; ++part) {
      if constexpr (kKMajor) {
        box(part, first * kLineBytes, k, row + first);
      } else {
#pragma unroll
        for (int r = 0; r < Rows; r += Panel) box(part, r * kRowBytes + first * kLineBytes, row + r, k + first);
      }
    }
  }

  __device__ static void prefetch_maps(const CUtensorMap* maps) {
#pragma unroll
    for (int part = 0; part < Parts; ++part) cute::prefetch_tma_descriptor(maps + part);
  }

  // The WGMMA descriptor of the operand that starts at `first_row`. Addresses count 16 bytes.
  __device__ static uint64_t descriptor(const char* first_row) {
    using Swizzle = cute::SM90::GMMA::LayoutType;
    cute::GmmaDescriptor result;
    result.bitfield.start_address_ = cute::cast_smem_ptr_to_uint(first_row) >> 4;
    result.bitfield.leading_byte_offset_ = kKMajor ? 1 : Panel * kRowBytes >> 4;
    result.bitfield.stride_byte_offset_ = 8 * kLineBytes >> 4;
    result.bitfield.layout_type_ = static_cast<uint8_t>(kLineBytes == 128 ? Swizzle::B128 : Swizzle::B64);
    return result;
  }

  // A descriptor moved on by whole bytes, then along K to a stage's `step`-th WGMMA.
  __device__ static uint64_t advance(uint64_t descriptor, uint32_t bytes, int step = 0) {
    bytes += step * (kKMajor ? kRowBytes : kPanelDepth * kLineBytes) / kStepsPerStage;
    // Only the low word changes, and saying so saves a carry chain for each instruction.
    return (descriptor & 0xffffffff00000000ull) | (static_cast<uint32_t>(descriptor) + (bytes >> 4));
  }
};

}  // namespace ct
