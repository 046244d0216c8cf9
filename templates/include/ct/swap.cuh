// Which two columns of a head change places.
#pragma once

namespace ct {

// A column whose partner would lie past the end of its head keeps its place.
template <int Size, int Distance>
__device__ constexpr int swap_partner(int col) {
  if constexpr (Distance == 0) {
    return col;
  } else {
    const int step = col % Size / Distance % 2 ? -Distance : Distance;
    return col % Size + step < Size ? col + step : col;
  }
}

}  // namespace ct
