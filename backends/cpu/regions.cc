// AlignRegions, a few channels of a region at a time.
#include "ops/regions.h"

#include <algorithm>

#include "backends/cpu/lowering.h"
#include "backends/cpu/threads/parallel.h"

namespace fuseline::cpu {
namespace {

constexpr std::int64_t kBinChannels = 8;

// The bins of one region, in the channels from `first` on that share their taps.
template <bool kTakesMaximum>
void pool_region(const AlignRegions& op, const Extents& shape, const Frame& frame,
                 std::int64_t region, std::int64_t first) {
  const std::int64_t image = frame.operand<std::int64_t>(2)[region];
  AlignRegions::require_image(image, shape[0]);
  const float* edges = frame.operand<float>(1) + 4 * region;
  const std::int64_t channels = std::min(shape[1] - first, kBinChannels);
  const std::int64_t width = shape[3];
  const std::int64_t pixels = shape[2] * width;
  const std::int64_t bins = op.bins[0] * op.bins[1];
  const float* planes = frame.operand<float>(0) + (image * shape[1] + first) * pixels;
  float* result = frame.result<float>() + (region * shape[1] + first) * bins;
  for (std::int64_t bin = 0; bin < bins; ++bin) {
    scalar::pool_bin<kBinChannels, float>(
        {op.axis(0, shape), edges[1], edges[3], op.scale, bin / op.bins[1]},
        {op.axis(1, shape), edges[0], edges[2], op.scale, bin % op.bins[1]}, kTakesMaximum,
        [&](std::int64_t channel, std::int64_t row, std::int64_t column) {
          return planes[std::min(channel, channels - 1) * pixels + row * width + column];
        },
        [&](int channel, float value) {
          if (channel < channels) result[channel * bins + bin] = value;
        });
  }
}

}  // namespace

Lowering lower_align_regions(const Node& node) {
  return [&node](const Sizes& sizes, int available) -> Step {
    const AlignRegions& op = *node.as<AlignRegions>();
    const Extents shape = evaluate(node.operand(0)->shape(), sizes);
    const Extents result = evaluate(node.result()->shape(), sizes);
    const std::int64_t groups = ceil_div(shape[1], kBinChannels);
    const int threads = threads_for(64 * kElementWork * element_count(result), available);
    const auto pool = op.takes_maximum ? pool_region<true> : pool_region<false>;
    return {"align regions", absl::StrCat("threads=", threads), 0,
            [=, regions = result[0]](const Frame& frame) {
              // The regions come innermost, so that a group's planes stay in the cache.
              parallel_for(threads, groups * regions,
                           [&](int /*thread*/, std::int64_t first, std::int64_t last) {
                             for (std::int64_t i = first; i < last; ++i) {
                               pool(op, shape, frame, i % regions, i / regions * kBinChannels);
                             }
                           });
            }};
  };
}

}  // namespace fuseline::cpu
