// Ends the queries whose keys were split among blocks: a thread for each element of the result.
#pragma once

#include "backends/cuda/kernels/attention/problem.cuh"

namespace fuseline::cuda {

extern "C" __global__ void merge_attention(const __grid_constant__ Problem problem,
                                           const __grid_constant__ Buffers buffers, int count) {
  const auto element = static_cast<int>(thread_in_grid());
  const int row = element / kValueWidth;
  const int column = element % kValueWidth;
  const auto splits = static_cast<int>(problem.splits);
  const float* partials = buffers.partials + int64_t{row} * splits * kPartialWidth;
  take_turn();
  if (element >= count) return;

  float reference = kLowestScore;
#pragma unroll 16
  for (int split = 0; split < splits; ++split) {
    reference = fmaxf(reference, partials[split * kPartialWidth + kReferenceColumn]);
  }
  float sum = 0;
  float weight_sum = 0;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) {
    const float* partial = partials + split * kPartialWidth;
    const float share = weight_of(partial[kReferenceColumn], reference);
    sum += share * partial[column];
    weight_sum += share * partial[kWeightSumColumn];
  }

  const auto queries = static_cast<int>(problem.queries);
  const BatchIndex batch = problem.batch_index(row / queries);
  const int query = row % queries;
  sum *= normalizer(weight_sum, problem);
  if constexpr (kHasGate) sum *= widen(row_of(kGate, problem, buffers, batch, query)[column]);
  row_of(kResult, problem, buffers, batch, query)[column] = narrow<Element>(sum);
}

}  // namespace fuseline::cuda
