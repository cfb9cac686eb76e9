// The end of a window fusion's kernel. A thread finishes kWidth neighbouring channels of a pixel.
//
// Left open, and written by window/window_text.cc:
//   Result, kWidth
//   Tensors           the result, and the fusion's operands
//   ChannelOperands   what the epilogue reads of a channel; `load(tensors, channel)`
//   ElementOperands   what it reads of an element; `load` and `prefetch(tensors, offset)`
//   finish            one element, from its sum and from place i of both
#pragma once

#include "backends/cuda/kernels/window.cuh"

namespace fuseline::cuda {

// The result's sizes along the spatial axes, or counts of tiles.
struct SpatialDivisors {
  Divisor along[kRank];
};

__device__ __forceinline__ void finish_run(const Tensors& tensors, int64_t offset,
                                           const float (&sums)[kWidth],
                                           const ChannelOperands& channels,
                                           const ElementOperands& elements) {
  Compute<Result> results[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) results[i] = finish(sums[i], channels, elements, i);
  Run<Result, kWidth>::store(tensors.result + offset, results);
}

}  // namespace fuseline::cuda
