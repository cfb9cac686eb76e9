// Strikes out the candidates after a round that overlap a box which it took. A thread has one
// candidate, and a row has `blocks` blocks. There are no barriers.
#pragma once

#include "backends/cuda/kernels/suppression/boxes.cuh"

namespace fuseline::cuda {

extern "C" __global__ void strike_boxes(SuppressionMemory memory, SuppressionSizes sizes,
                                        Divisor blocks) {
  int64_t index = blockIdx.x;
  const int64_t place = sizes.end + blocks.split_off(index) * blockDim.x + threadIdx.x;
  const SuppressionRow row(memory, sizes, index);
  take_turn();
  const int64_t count = memory.counts[index];
  if (place >= sizes.length || count == sizes.most || !(row.scores[place] > *memory.least_score)) {
    return;
  }
  if (row.box_at(place).overlaps_any(row.taken + memory.earlier_counts[index], row.taken + count,
                                     *memory.most_overlap)) {
    row.scores[place] = bit_cast<float>(~0U);
  }
}

}  // namespace fuseline::cuda
