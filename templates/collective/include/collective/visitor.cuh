// The printed epilogue as the only node of a CUTLASS epilogue visitor tree. It reads its inputs from
// global memory, hands the first output to CUTLASS's TMA store, and stores any others itself.
#pragma once

#include <cutlass/epilogue/collective/collective_builder.hpp>

namespace ct {

// With kSwapped, CUTLASS computes the transposed product.
template <class Fusion, class ElementD, bool kSwapped>
struct Visitor {
  using Arguments = typename Fusion::Params;
  using Params = Arguments;
  struct SharedStorage {};

  template <class Shape>
  static Params to_underlying_arguments(const Shape&, const Arguments& args, void*) { return args; }

  template <class Shape>
  static bool can_implement(const Shape&, const Arguments&) { return true; }

  template <class Shape>
  static size_t get_workspace_size(const Shape&, const Arguments&) { return 0; }

  template <class... Ignored>
  static cutlass::Status initialize_workspace(Ignored&&...) { return cutlass::Status::kSuccess; }

  const Params* params;

  CUTLASS_HOST_DEVICE Visitor() {}
  CUTLASS_HOST_DEVICE Visitor(const Params& params, const SharedStorage&) : params(&params) {}

  CUTLASS_DEVICE bool is_producer_load_needed() const { return false; }
  CUTLASS_DEVICE bool is_C_load_needed() const { return false; }

  template <class Args>
  CUTLASS_DEVICE auto get_producer_load_callbacks(const Args&) {
    return cutlass::epilogue::fusion::EmptyProducerLoadCallbacks{};
  }

  template <class Offsets>
  struct Callbacks : cutlass::epilogue::fusion::EmptyConsumerStoreCallbacks {
    const Params& params;
    // From the thread's first value to each of its others, in CUTLASS's rows and columns.
    Offsets offsets;
    int batch, first_row, first_col;

    CUTLASS_DEVICE Callbacks(const Params& params, Offsets offsets, int batch, int row, int col)
        : params(params), offsets(offsets), batch(batch), first_row(row), first_col(col) {}

    template <int kSize>
    CUTLASS_DEVICE cutlass::Array<ElementD, kSize> visit(const cutlass::Array<float, kSize>& sums,
                                                         int fragment, int part_m, int part_n) {
      using cute::_;
      const auto part = offsets(_, _, _, part_m, part_n);
      const int m = params.m, n = params.n;
      int rows[kSize], cols[kSize];
      typename Fusion::Inputs inputs[kSize];
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const auto offset = part(fragment * kSize + i);
        const int row = first_row + cute::get<0>(offset), col = first_col + cute::get<1>(offset);
        rows[i] = kSwapped ? col : row;
        cols[i] = kSwapped ? row : col;
        inputs[i] = Fusion::load(params, batch, ::min(rows[i], m - 1), ::min(cols[i], n - 1));
      }
      cutlass::Array<float, kSize> results;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const float products[] = {sums[i]};
        const auto outputs = Fusion::compute(params, products, inputs[i]);
        results[i] = outputs.out0;
        if (rows[i] < m && cols[i] < n) Fusion::template store<1>(params, batch, rows[i], cols[i], outputs);
      }
      return cutlass::NumericArrayConverter<ElementD, float, kSize>()(results);
    }
  };

  template <bool, class Args>
  CUTLASS_DEVICE auto get_consumer_store_callbacks(const Args& args) {
    using cute::get;
    // The residue is the distance from the thread's first value to the far corner of the result.
    return Callbacks<decltype(args.tCcD)>(
        *params, args.tCcD, get<3>(args.tile_coord_mnkl),
        get<0>(args.problem_shape_mnkl) - get<0>(args.residue_tCcD),
        get<1>(args.problem_shape_mnkl) - get<1>(args.residue_tCcD));
  }
};

}  // namespace ct
