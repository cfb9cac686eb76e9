// See digits.cuh.
#pragma once

#include "backends/cuda/kernels/top_k/digits.cuh"

namespace fuseline::cuda {

extern "C" __global__ void __launch_bounds__(kDigits)
    count_digits(const Bits* from, int64_t* counts, RowSizes sizes, Divisor tiles, int shift) {
  __shared__ unsigned tallies[kDigits];
  const DigitTile tile(sizes, tiles, shift);
  tallies[threadIdx.x] = 0;
  take_turn();
  Bits values[kThreadValues];
  tile.load(values, from + tile.row * sizes.length);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kThreadValues; ++i) {
    if (tile.place(i) < tile.length) atomicAdd(&tallies[tile.digit_of(values[i])], 1);
  }
  __syncthreads();
  counts[tile.counts_before_row() + tile.count_in_row()] = tallies[threadIdx.x];
}

}  // namespace fuseline::cuda
