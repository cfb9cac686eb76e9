// One pass of a stable merge sort of a matrix's rows, which moves only their numbers: it merges
// sorted runs of `run` in pairs. A thread takes one number, and finds by bisection how many of the
// other run come before it. There are no barriers.
//
// Left open: what top_k/keys.cuh leaves open.
#pragma once

#include "backends/cuda/kernels/top_k/keys.cuh"

namespace fuseline::cuda {

extern "C" __global__ void merge_rows(const Bits* matrix, const int64_t* from, int64_t* to,
                                      int64_t rows, int64_t width, int64_t run) {
  const int64_t place = thread_in_grid();
  take_turn();
  if (place >= rows) return;
  const auto row_at = [&](int64_t at) { return run == 1 ? at : from[at]; };
  const int64_t own = row_at(place);
  const auto precedes = [&](int64_t row) {
    for (int64_t column = 0; column < width; ++column) {
      const Key key = key_of(matrix[row * width + column]);
      const Key own_key = key_of(matrix[own * width + column]);
      if (key != own_key) return key < own_key;
    }
    return row < own;
  };

  const int64_t other_run = (place & -run) ^ run;
  int64_t low = other_run;
  for (int64_t high = min(other_run + run, rows); low < high;) {
    const int64_t middle = (low + high) / 2;
    if (precedes(row_at(middle))) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  to[(place & ~run) + low - other_run] = own;
}

}  // namespace fuseline::cuda
