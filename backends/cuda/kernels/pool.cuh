// Pooling: a thread for each result.
//
// Left open: Element, kMaximum, kCountsPadding, and what window.cuh leaves open.
#pragma once

#include "backends/cuda/kernels/window.cuh"

namespace fuseline::cuda {

extern "C" __global__ void pool(const Element* input, Element* result, int64_t count,
                                Spatial input_size, Spatial result_size) {
  using Real = Compute<Element>;
  const int64_t index = thread_in_grid();
  int64_t plane = index;
  const Spatial place = split_off_index(plane, result_size);
  input += plane * input_size.area();
  take_turn();
  if (index >= count) return;

  const Real neutral = kMaximum ? -__int_as_float(0x7f800000) : 0;  // Minus infinity, or zero.
  Real total = neutral;
  CompensatedSum<Real> long_sum;
  int64_t inside = 0;
#pragma unroll 9
  for (unsigned tap = 0; tap < kTaps; ++tap) {
    const int64_t offset = tap_offset<false>(place, tap, input_size);
    const Real value = offset >= 0 ? widen(input[offset]) : neutral;
    if constexpr (kMaximum) {
      total = scalar::maximum(total, value);
    } else if constexpr (kTaps <= kPlainTerms) {
      total += value;
    } else {
      long_sum.add(value);
      total = long_sum.value;
    }
    inside += offset >= 0;
  }
  result[index] = narrow<Element>(kMaximum ? total : total / (kCountsPadding ? kTaps : inside));
}

}  // namespace fuseline::cuda
