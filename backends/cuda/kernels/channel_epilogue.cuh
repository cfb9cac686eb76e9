// The epilogue of a library convolution, in place: a thread for each element.
//
// Left open: Element, kBias, kRelu.
#pragma once

namespace fuseline::cuda {

extern "C" __global__ void channel_epilogue(Element* data, const Element* bias, int64_t count,
                                            int64_t channels, int64_t area) {
  const int64_t index = thread_in_grid();
  const int64_t channel = index / area % channels;
  take_turn();
  if (index < count) data[index] = finish_sum<kBias, kRelu>(widen(data[index]), bias, channel);
}

}  // namespace fuseline::cuda
