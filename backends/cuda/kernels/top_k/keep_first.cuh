// Keeps the first candidate of each of a row's `kept` parts, of `part_length` each. `lanes`
// neighbouring threads share a part.
#pragma once

#include "backends/cuda/kernels/top_k/candidates.cuh"

namespace fuseline::cuda {

extern "C" __global__ void keep_first(Candidates from, Candidates to, RowSizes sizes, Divisor parts,
                                      int part_length, int lanes) {
  constexpr int kBatch = 8;
  int64_t row = thread_in_grid() >> (__ffs(lanes) - 1);
  const int64_t part = parts.split_off(row);
  const int lane = threadIdx.x & (lanes - 1);
  const int64_t start = part * part_length;
  const int length = row < sizes.rows ? min(sizes.length - start, int64_t{part_length}) : 0;
  const Bits* values = from.values + row * sizes.length + start;
  take_turn();

  // If every key is the last one, place 0 is right.
  Key best = kLastKey;
  int place = 0;
#pragma unroll 1
  for (int first = lane; first < length; first += kBatch * lanes) {
    Bits batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = values[min(first + i * lanes, length - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Key key = key_of(batch[i]);
      if (key < best) place = first + i * lanes;
      best = min(best, key);
    }
  }
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    const Key other = __shfl_xor_sync(kWholeWarp, best, distance);
    const int other_place = __shfl_xor_sync(kWholeWarp, place, distance);
    if (other < best || (other == best && other_place < place)) place = other_place;
    best = min(best, other);
  }
  // A place past the end repeats the last one, and so loses to it.
  if (length > 0 && lane == 0) keep(from, to, sizes, row, start + place, part);
}

}  // namespace fuseline::cuda
