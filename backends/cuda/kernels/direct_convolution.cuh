// A convolution straight from its definition: for those that are tiny or depthwise, or that cuDNN
// does not take. `lanes` neighbouring threads share the channels and taps of each result.
//
// Left open: Element, kTransposed, finish_sum, and what window.cuh leaves open.
#pragma once

#include "backends/cuda/kernels/window.cuh"

namespace fuseline::cuda {

extern "C" __global__ void direct_convolution(const Element* input, const Element* weights,
                                              const Element* bias, Element* result, int64_t count,
                                              int64_t groups, int64_t group_inputs,
                                              int64_t group_outputs, int lanes, Spatial input_size,
                                              Spatial result_size) {
  const int64_t index = thread_in_grid() >> (__ffs(lanes) - 1);
  const int lane = threadIdx.x & (lanes - 1);
  int64_t plane = index;
  const Spatial place = split_off_index(plane, result_size);
  const int64_t channel = plane % (groups * group_outputs);
  const int64_t area = input_size.area();
  input += plane / group_outputs * group_inputs * area;
  if (kTransposed) {
    const int64_t group = channel / group_outputs;
    weights += (group * group_inputs * group_outputs + channel % group_outputs) * kTaps;
  } else {
    weights += channel * group_inputs * kTaps;
  }
  const int64_t weight_stride = kTransposed ? group_outputs * kTaps : kTaps;
  const unsigned terms = index < count ? group_inputs * kTaps : 0;
  take_turn();

  auto sum = sum_terms<Compute<Element>, 8>(lane, lanes, terms, [&](unsigned term) {
    const unsigned source = term / unsigned{kTaps};
    const unsigned tap = term % unsigned{kTaps};
    const int64_t offset = tap_offset<kTransposed>(place, tap, input_size);
    // Selecting, rather than branching, keeps the loads of all unrolled terms in flight together.
    const auto value = offset >= 0 ? widen(input[source * area + offset]) : 0;
    const auto weight = offset >= 0 ? widen(weights[source * weight_stride + tap]) : 0;
    return value * weight;
  });
  sum = sum_over_lanes(sum, lanes);
  if (index < count && lane == 0) result[index] = narrow<Element>(finish_sum(sum, bias, channel));
}

}  // namespace fuseline::cuda
