// CumSum. `lanes` neighbouring threads walk a part of a row, and scan by shuffles; there are no
// barriers. If a row has several parts, a first launch only adds up each, and in the second each
// starts from the totals of those before it. So the order of all sums is fixed.
//
// Left open: Element.
#pragma once

#include "backends/cuda/kernels/codegen/pack.cuh"

namespace fuseline::cuda {

using Sum = SumOf<Element>;

extern "C" __global__ void cumulative_sum(const Element* input, Element* result, Sum* totals,
                                          int64_t rows, int64_t length, Divisor parts,
                                          int64_t part_length, int lanes, int only_adds_up) {
  constexpr int kBatch = 8;
  const int64_t index = thread_in_grid() >> (__ffs(lanes) - 1);
  const int lane = threadIdx.x & (lanes - 1);
  int64_t row = index;
  const int64_t part = parts.split_off(row);
  const int64_t start = row * length + part * part_length;
  const int64_t own_length = row < rows ? min(length - part * part_length, part_length) : 0;
  take_turn();

  // Several parts are each a whole warp's, so the shuffles below always have all their lanes.
  CompensatedSum<Sum> carry;
  if (!only_adds_up && part > 0 && row < rows) {
    const auto earlier = [&](int64_t k) { return totals[index - part + k]; };
    carry.add(sum_over_lanes(sum_terms<Sum, kBatch>(lane, lanes, part, earlier), lanes));
  }
#pragma unroll 1
  for (int64_t first = 0; first < part_length; first += kBatch * lanes) {
    const int left =
        min(max(own_length - first, int64_t{0}), int64_t{kBatch * kWarpThreads}) - lane;
    const int64_t at = start + first + lane;
    Sum sums[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      sums[i] = static_cast<Sum>(widen(i * lanes < left ? input[at + i * lanes] : Element{}));
    }
    Sum before = 0;
    if (only_adds_up) {
#pragma unroll
      for (const Sum sum : sums) before += sum;
    } else {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * lanes >= part_length) break;
        const Sum through = scan_over_lanes(sums[i], lanes);
        const auto total = static_cast<Compute<Element>>(carry.value + (before + through));
        if (i * lanes < left) result[at + i * lanes] = narrow<Element>(total);
        before += __shfl_sync(kWholeWarp, through, lanes - 1, lanes);
      }
    }
    carry.add(before);
  }
  if (only_adds_up) {
    const Sum total = sum_over_lanes(carry.value, lanes);
    if (row < rows && lane == 0) totals[index] = total;
  }
}

}  // namespace fuseline::cuda
