// From one real type to another, for the elements that a Scatter updates. Several threads may
// convert the same one.
//
// Left open: From, To, and what indexed_elements.cuh leaves open.
#pragma once

#include "backends/cuda/kernels/indexed_elements.cuh"

namespace fuseline::cuda {

// With `takes_all`, it converts the first `elements.count` instead, and reads no index.
extern "C" __global__ void convert(const From* from, const Index* indices, To* to,
                                   const __grid_constant__ IndexedElements elements, Alarm alarm,
                                   int takes_all) {
  int64_t offsets[kThreadElements];
  if (takes_all) {
#pragma unroll
    for (int i = 0; i < kThreadElements; ++i) {
      offsets[i] = element_of_thread(i) < elements.count ? element_of_thread(i) : -1;
    }
    take_turn();
  } else {
    elements.find(offsets, indices, alarm);
  }
  From values[kThreadElements];
#pragma unroll
  for (int i = 0; i < kThreadElements; ++i) values[i] = offsets[i] >= 0 ? from[offsets[i]] : From{};
#pragma unroll
  for (int i = 0; i < kThreadElements; ++i) {
    if (offsets[i] >= 0) to[offsets[i]] = narrow<To>(static_cast<Compute<To>>(widen(values[i])));
  }
}

}  // namespace fuseline::cuda
