// Gather: a thread for each result.
//
// Left open: Element, and what indexed_elements.cuh leaves open.
#pragma once

#include "backends/cuda/kernels/indexed_elements.cuh"

namespace fuseline::cuda {

extern "C" __global__ void gather(const Element* data, const Index* indices, Element* result,
                                  const __grid_constant__ IndexedElements elements, Alarm alarm) {
  const int64_t element = thread_in_grid();
  take_turn();
  if (element >= elements.count) return;
  const int64_t offset = elements.data_offset(element, indices);
  if (offset < 0) alarm.raise();
  result[element] = offset >= 0 ? data[offset] : Element{};
}

}  // namespace fuseline::cuda
