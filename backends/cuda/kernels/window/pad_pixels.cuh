// Pads each pixel's kChannels with zeros to kPadded. A thread takes kThreadPixels, a block's width
// apart. With kIsPlanar, the input is [batch, channels, area], and else its channels are last too.
//
// Left open: Element, and those constants.
#pragma once

namespace fuseline::cuda {

extern "C" __global__ void pad_pixels(const Element* input, Element* result, int64_t pixels,
                                      Divisor area) {
  const auto pixel = [](int i) {
    return (int64_t{blockIdx.x} * kThreadPixels + i) * blockDim.x + threadIdx.x;
  };
  take_turn();
  float values[kThreadPixels][kPadded] = {};
#pragma unroll
  for (int i = 0; i < kThreadPixels; ++i) {
    int64_t outer = min(pixel(i), pixels - 1);
    const int64_t place = kIsPlanar ? area.split_off(outer) : 0;
#pragma unroll
    for (int channel = 0; channel < kChannels; ++channel) {
      values[i][channel] =
          widen(input[(outer * kChannels + channel) * (kIsPlanar ? area.value : 1) + place]);
    }
  }
#pragma unroll
  for (int i = 0; i < kThreadPixels; ++i) {
    if (pixel(i) < pixels) Run<Element, kPadded>::store(result + pixel(i) * kPadded, values[i]);
  }
}

}  // namespace fuseline::cuda
