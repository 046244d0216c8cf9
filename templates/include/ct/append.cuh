// Where a result's rows go in a KV cache: the device side of `AppendArg`. The rows are the tokens of
// each sequence in turn, and the columns are heads, whose values are contiguous in the cache.
#pragma once

#include <cstddef>
#include <cstdint>

// What a failed `assert` calls. NDEBUG hides its declaration.
extern "C" __device__ void __assertfail(const void* message, const void* file, unsigned line, const void* function, size_t char_bytes);

namespace ct {

struct Append {
  void* cache;  // null if the call appends nothing
  const int64_t* positions;
  int64_t sequence_stride, head_stride, position_stride;
  int32_t tokens, capacity;
  // Token t goes to `positions[t * index_stride] + t * step`.
  int32_t index_stride, step;

  __device__ __forceinline__ int64_t position(uint32_t index) const {
    const uint32_t token = index % tokens;
    return positions[int64_t{token} * index_stride] + token * step;
  }

  // As in torch, a negative position counts from the end, and one outside the cache is an error.
  template <class T>
  __device__ __forceinline__ T* row(uint32_t index, int64_t position) const {
    if (position < -capacity || position >= capacity) {
      __assertfail("index out of bounds: the KV cache has no such position", "ct/append.cuh", __LINE__, "append", 1);
    }
    return static_cast<T*>(cache) + index / tokens * sequence_stride + (position + (position < 0) * capacity) * position_stride;
  }

  template <int Head>
  __device__ __forceinline__ int64_t column(int index) const {
    return index / Head * head_stride + index % Head;
  }
};

}  // namespace ct
