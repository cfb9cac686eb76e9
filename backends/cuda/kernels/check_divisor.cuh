// CheckedDivisor: a thread for each element.
//
// Left open: Element.
#pragma once

#include "backends/cuda/kernels/alarm.cuh"

namespace fuseline::cuda {

extern "C" __global__ void check_divisor(const Element* divisor, Element* result, int64_t count,
                                         Alarm alarm) {
  const int64_t element = thread_in_grid();
  take_turn();
  if (element >= count) return;
  const Element value = divisor[element];
  if (value == 0) alarm.raise();
  result[element] = value;
}

}  // namespace fuseline::cuda
