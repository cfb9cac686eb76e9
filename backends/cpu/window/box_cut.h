// Cuts a direct convolution into tasks: each a box of the result's plane, for some of its channels.
#pragma once

#include "backends/cpu/window/convolution_fusion.h"
#include "backends/cpu/window/input_planes.h"
#include "backends/cpu/window/packed_filters.h"

namespace fuseline::cpu {

// The last two extents of [batch, channels, spatial...].
inline Pair plane_of(const Extents& shape) {
  return {shape.size() == 4 ? shape[2] : 1, shape.back()};
}

// Filters count those of one group. With several groups, it has all their filters.
struct BoxTask {
  std::int64_t image;
  Box box;
  std::int64_t first_group;
  std::int64_t groups;
  std::int64_t first_filter;
  std::int64_t filters;
  std::int64_t first_channel;  // Of the result.

  [[nodiscard]] std::int64_t channels() const { return groups * filters; }
};

struct BoxCut {
  BoxCut(const FusedConvolution& fused, const Sizes& sizes, int available);

  [[nodiscard]] InputPlanes planes() const { return {windows, input, box}; }
  [[nodiscard]] std::int64_t tasks() const;
  [[nodiscard]] BoxTask task(std::int64_t index) const;
  // Whether little of the work goes into places that are dropped, or into input that no tap reads.
  [[nodiscard]] bool is_efficient() const;

  std::array<Window, 2> windows;
  Pair input;
  Pair result;  // Less the rows that no pooling window covers.
  Pair pooled;  // The size of those windows. Boxes start at multiples of it.
  std::int64_t images;
  FilterLayout layout;
  // Each place reads only its own. Unless it is pooled, the plane then counts as one row.
  bool is_pointwise;
  bool is_depthwise;  // It suits `convolve_depthwise`, and its boxes have whole rows.
  int threads;
  // The most that a task takes. With several groups, their channels are one run.
  std::int64_t filters;
  std::int64_t groups = 1;
  Pair box;

 private:
  [[nodiscard]] double work() const;
  void fit_box(std::int64_t places);
  void share_out();
};

}  // namespace fuseline::cpu
