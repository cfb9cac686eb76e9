// AlignRegions. A thread has one bin in kChannels channels, and neighbouring threads have
// neighbouring bins. There are no barriers.
//
// Left open: Element, kChannels, and the op's kSamples, kIsHalfPixel and kTakesMaximum.
#pragma once

#include "backends/cuda/kernels/alarm.cuh"
#include "backends/cuda/kernels/codegen/pack.cuh"
#include "ops/region_bins.h"

namespace fuseline::cuda {

struct ImageSizes {
  int64_t images;
  int64_t channels;
  int64_t height;
  int64_t width;
};

struct BinSpace {
  Divisor across;
  Divisor down;
  Divisor channel_groups;
};

extern "C" __global__ void align_regions(const Element* images, const Compute<Element>* regions,
                                         const int64_t* image_of_region, Element* result,
                                         ImageSizes sizes, BinSpace space, int64_t region_count,
                                         float scale, Alarm alarm) {
  using Real = Compute<Element>;
  int64_t region = thread_in_grid();
  const int64_t column = space.across.split_off(region);
  const int64_t row = space.down.split_off(region);
  const int64_t first_channel = space.channel_groups.split_off(region) * kChannels;
  take_turn();
  if (region >= region_count) return;
  const int64_t image = image_of_region[region];
  if (image < 0 || image >= sizes.images) {
    alarm.raise();
    return;
  }

  const Real* edges = regions + 4 * region;
  const int channels = min(sizes.channels - first_channel, int64_t{kChannels});
  const int64_t pixels = sizes.height * sizes.width;
  const int64_t bins = space.down.value * space.across.value;
  const Element* planes = images + (image * sizes.channels + first_channel) * pixels;
  Element* own =
      result + (region * sizes.channels + first_channel) * bins + row * space.across.value + column;
  scalar::pool_bin<kChannels, Real>(
      {{sizes.height, space.down.value, kSamples, kIsHalfPixel}, edges[1], edges[3], scale, row},
      {{sizes.width, space.across.value, kSamples, kIsHalfPixel},
       edges[0],
       edges[2],
       scale,
       column},
      kTakesMaximum,
      [&](int channel, int64_t y, int64_t x) {
        return widen(planes[min(channel, channels - 1) * pixels + y * sizes.width + x]);
      },
      [&](int channel, Real value) {
        if (channel < channels) own[channel * bins] = narrow<Element>(value);
      });
}

}  // namespace fuseline::cuda
