// Closes the gaps between the rows' lists of offsets. `ends` is the CumSum of their lengths. A
// thread has one of the `most` slots of a row, and clears that of the result if no list reaches it.
#pragma once

#include "backends/cuda/kernels/codegen/pack.cuh"

namespace fuseline::cuda {

extern "C" __global__ void list_boxes(const int64_t* lists, const int64_t* ends, int64_t* offsets,
                                      int64_t* count, int64_t rows, Divisor most) {
  const int64_t slot = thread_in_grid();
  int64_t row = slot;
  const int64_t rank = most.split_off(row);
  take_turn();
  if (row >= rows) return;
  const int64_t total = ends[rows - 1];
  const int64_t place = (row > 0 ? ends[row - 1] : 0) + rank;
  if (place < ends[row]) offsets[place] = lists[slot];
  if (slot >= total) offsets[slot] = 0;
  if (slot == 0) *count = total;
}

}  // namespace fuseline::cuda
