// CumSum along the middle axis of [outer, length, inner]: a thread for each short column.
//
// Left open: Element.
#pragma once

#include "backends/cuda/kernels/codegen/pack.cuh"

namespace fuseline::cuda {

extern "C" __global__ void column_scan(const Element* input, Element* result, int64_t columns,
                                       int64_t length, Divisor inner) {
  constexpr int kBatch = 8;
  int64_t outer = thread_in_grid();
  const int64_t place = inner.split_off(outer);
  const int64_t start = outer * length * inner.value + place;
  take_turn();
  if (thread_in_grid() >= columns) return;
  SumOf<Element> sum = 0;
#pragma unroll 1
  for (int first = 0; first < length; first += kBatch) {
    Element batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < length) batch[i] = input[start + (first + i) * inner.value];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= length) break;
      sum += static_cast<SumOf<Element>>(widen(batch[i]));
      result[start + (first + i) * inner.value] =
          narrow<Element>(static_cast<Compute<Element>>(sum));
    }
  }
}

}  // namespace fuseline::cuda
