// Split-K. Each CTA sums a slice of K for the same tile. The CTAs then deal each warp's chunks out
// among themselves, and add the partial sums in a fixed order, so timing cannot change the result.
#pragma once

#include <type_traits>

#include "ct/epilogue.cuh"

namespace ct {

template <class G>
struct alignas(16) Quad {
  typename G::Sum sums[4];
};

// Where one thread's partial sums lie within a CTA's, in quads.
template <class G>
struct Partials {
  static constexpr int kThreads = G::kConsumers * kGroupThreads;
  static constexpr int kQuads = Fragment<G>::kSize / 4;
  static constexpr int kBytes = sizeof(Accumulators<G>) * kThreads;
  static_assert(kBytes <= sizeof(Storage<G>::stages));  // a CTA has one tile, so the stages are free

  __device__ static int index(int chunk, int product, int quad) {
    return ((chunk * G::kProducts + product) * kQuads + quad) * kThreads + threadIdx.x;
  }
};

// The sums meet in distributed shared memory. That is quick, but the team must be one cluster.
template <class G>
struct ClusterExchange {
  Quad<G>* local;

  __device__ ClusterExchange(Storage<G>& smem, const Place<G>&) : local(reinterpret_cast<Quad<G>*>(smem.stages)) {}
  __device__ void store(bool, int index, const Quad<G>& sums) const { local[index] = sums; }
  __device__ static void wait_for_stores() { barrier(); }
  __device__ static void wait_for_loads() { barrier(); }

  __device__ Quad<G> load(uint32_t split, int index) const {
    const uint32_t rank = split * G::kSharers + Scheduler<G>::sharer();
    alignas(16) uint32_t bits[4];
    asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits[0]), "=r"(bits[1]), "=r"(bits[2]), "=r"(bits[3])
                 : "r"(cute::set_block_rank(cute::cast_smem_ptr_to_uint(local + index), rank)));
    Quad<G> quad;
    memcpy(&quad, bits, sizeof quad);
    return quad;
  }

  // The barriers count every thread of the cluster.
  __device__ static void stand_by() {
    __syncwarp();
    wait_for_stores();
    wait_for_loads();
  }

 private:
  __device__ static void barrier() {
    asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
  }
};

// The sums meet in a workspace, which stays in L2. Large clusters leave SMs unused, and this does
// not. A team's CTAs are neighbours in the grid, so those that one waits for start next.
//
// Nobody clears the workspace, which would take a second launch. A flag is raised when it holds
// one 64-bit pattern, which its reader then erases. Chance leaves that there once in 2^64 times.
template <class G>
struct WorkspaceExchange {
  struct Share {
    Quad<G> sums[Partials<G>::kBytes / sizeof(Quad<G>)];
    uint64_t flags[Storage<G>::kConsumerWarps][kWarpThreads];  // by warp, then by the split that reads it
  };
  static_assert(sizeof(Share) == G::kWorkspaceBytes && G::kSplitK <= kWarpThreads);

  Quad<G>* local;
  Share* own;
  const Place<G>& at;

  __device__ WorkspaceExchange(Storage<G>& smem, const Place<G>& at)
      : local(reinterpret_cast<Quad<G>*>(smem.stages)),
        own(reinterpret_cast<Share*>(at.members->workspace) + blockIdx.x),
        at(at) {}

  __device__ void store(bool is_kept, int index, const Quad<G>& sums) const { (is_kept ? local : own->sums)[index] = sums; }
  __device__ Quad<G> load(uint32_t split, int index) const {
    return (split == Scheduler<G>::split() ? local : share_of(split).sums)[index];
  }

  // Each lane speaks to the same warp of one other split.
  __device__ void wait_for_stores() const {
    __syncwarp();
    if (at.lane < G::kSplitK && at.lane != Scheduler<G>::split()) {
      uint64_t* ours = &own->flags[at.warp][at.lane];
      uint64_t* theirs = &share_of(at.lane).flags[at.warp][Scheduler<G>::split()];
      asm volatile("st.release.gpu.global.u64 [%0], %1;" : : "l"(ours), "l"(raised(ours)) : "memory");
      spin_until([&] {
        uint64_t flag;
        asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(flag) : "l"(theirs) : "memory");
        return flag == raised(theirs);
      });
      *theirs = 0;
    }
    __syncwarp();
  }

  __device__ static void wait_for_loads() {}
  __device__ static void stand_by() {}

 private:
  __device__ static uint64_t raised(const uint64_t* flag) { return 0x9e3779b97f4a7c15ull ^ reinterpret_cast<uint64_t>(flag); }
  __device__ Share& share_of(int split) const {
    return own[(split - static_cast<int>(Scheduler<G>::split())) * G::kSharers];
  }
};

template <class G>
using Exchange = std::conditional_t<(G::kWorkspaceBytes > 0), WorkspaceExchange<G>, ClusterExchange<G>>;

// One thread's values of a chunk, summed over the splits.
template <class G>
__device__ __forceinline__ void add_splits(
    const Exchange<G>& exchange, int chunk, typename G::Sum (&totals)[G::kProducts][Fragment<G>::kSize]) {
#pragma unroll
  for (int split = 0; split < G::kSplitK; ++split) {
#pragma unroll
    for (int product = 0; product < G::kProducts; ++product) {
#pragma unroll
      for (int q = 0; q < Partials<G>::kQuads; ++q) {
        const Quad<G> part = exchange.load(split, Partials<G>::index(chunk, product, q));
#pragma unroll
        for (int i = 0; i < 4; ++i) totals[product][4 * q + i] += part.sums[i];
      }
    }
  }
}

template <class G, class Fusion>
__device__ __forceinline__ void reduce_and_finish(Accumulators<G>& acc, Epilogue<G, Fusion>& epilogue, Storage<G>& smem) {
  using Sums = Partials<G>;
  constexpr int kChunks = Place<G>::kChunks;
  const Exchange<G> exchange(smem, epilogue.at);
  const int first_chunk = (Scheduler<G>::split() + epilogue.at.warp) % G::kSplitK;
  const auto own = [&](int chunk, int product) { return &acc.at(product, Place<G>::row_block(chunk), Place<G>::col_in_tile(chunk) / 2); };

  named_wait(kConsumers, Sums::kThreads);
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const bool is_kept = kHasHeads<Fusion> ? epilogue.finishes_heads() : chunk % G::kSplitK == first_chunk;
#pragma unroll
    for (int product = 0; product < G::kProducts; ++product) {
#pragma unroll
      for (int q = 0; q < Sums::kQuads; ++q) {
        const auto* sums = own(chunk, product) + 4 * q;
        exchange.store(is_kept, Sums::index(chunk, product, q), {sums[0], sums[1], sums[2], sums[3]});
      }
    }
  }
  epilogue.publish();
  exchange.wait_for_stores();

  if constexpr (kHasHeads<Fusion>) {
    if (epilogue.finishes_heads()) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        typename G::Sum totals[G::kProducts][Fragment<G>::kSize] = {};
        add_splits<G>(exchange, chunk, totals);
#pragma unroll
        for (int product = 0; product < G::kProducts; ++product) {
#pragma unroll
          for (int i = 0; i < Fragment<G>::kSize; ++i) own(chunk, product)[i] = totals[product][i];
        }
      }
      epilogue.run(acc);
    }
  } else {
#pragma unroll 1
    for (int chunk = first_chunk; chunk < kChunks; chunk += G::kSplitK) {
      typename G::Sum totals[G::kProducts][Fragment<G>::kSize] = {};
      add_splits<G>(exchange, chunk, totals);
      Fragment<G> sums[G::kProducts];
#pragma unroll
      for (int product = 0; product < G::kProducts; ++product) {
#pragma unroll
        for (int i = 0; i < Fragment<G>::kSize; ++i) sums[product][i] = acc.to_float(totals[product][i]);
      }
      epilogue.finish(chunk, sums);
    }
  }
  exchange.wait_for_loads();
}

}  // namespace ct
