#include "backends/cpu/window/input_planes.h"

#include <algorithm>

#include "backends/cpu/kernels/copy.h"
#include "backends/cpu/kernels/panel.h"

namespace fuseline::cpu {

InputPlanes::Axis::Axis(const Window& along, std::int64_t input)
    : window(along), extent(input), reach((along.span() - 1) / along.stride) {
  for (std::int64_t tap = 0; tap < window.size; ++tap) {
    phases.push_back(tap * window.dilation % window.stride);
  }
  std::ranges::sort(phases);
  phases.erase(std::unique(phases.begin(), phases.end()), phases.end());
}

Pair InputPlanes::Axis::inside(std::int64_t phase, std::int64_t start, std::int64_t count) const {
  const auto entries_before = [&](std::int64_t end) {
    const std::int64_t distance = std::max<std::int64_t>(end - place(phase, start), 0);
    return std::min(ceil_div(distance, window.stride), count + reach);
  };
  return {entries_before(0), entries_before(extent)};
}

Pair InputPlanes::Axis::locate(std::int64_t tap) const {
  const std::int64_t distance = tap * window.dilation;
  return {std::ranges::lower_bound(phases, distance % window.stride) - phases.begin(),
          distance / window.stride};
}

InputPlanes::InputPlanes(const std::array<Window, 2>& windows, const Pair& input, const Pair& box)
    : axes_{Axis(windows[0], input[0]), Axis(windows[1], input[1])} {
  const auto& [down, across] = axes_;
  // The zeros that end a whole row can also start the next.
  const bool has_whole_rows = across.window.count(across.extent).constant() == box[1];
  std::int64_t shared = has_whole_rows ? across.reach : 0;
  for (const std::int64_t phase : across.phases) {
    const auto [first, last] = across.inside(phase, 0, box[1]);
    shared = std::min({shared, first, box[1] + across.reach - last});
  }
  pitch_ = box[1] + across.reach - shared;
  // An odd number of cache lines spreads the planes over the sets of the cache.
  plane_floats_ = round_up(Dim(box[0] + down.reach) * pitch_ + shared, kVectorFloats).constant() |
                  kVectorFloats;
}

std::int64_t InputPlanes::buffer_floats(std::int64_t channels) const {
  return channels * channel_floats() + kVectorFloats;
}

std::vector<std::int32_t> InputPlanes::offsets(std::int64_t channels) const {
  const auto& [down, across] = axes_;
  std::vector<std::int32_t> offsets;
  for (std::int64_t channel = 0; channel < channels; ++channel) {
    for (std::int64_t tap = 0; tap < down.window.size * across.window.size; ++tap) {
      const auto [row_phase, row] = down.locate(tap / across.window.size);
      const auto [column_phase, column] = across.locate(tap % across.window.size);
      const std::int64_t plane = row_phase * std::ssize(across.phases) + column_phase;
      offsets.push_back(static_cast<std::int32_t>(channel * channel_floats() +
                                                  plane * plane_floats_ + row * pitch_ + column));
    }
  }
  return offsets;
}

// Boxes have the same margins if, along each axis, they start alike or neither meets the padding.
void InputPlanes::clear_margins(const Box& box, std::int64_t channels, float* buffer,
                                Margins& margins) const {
  Pair wanted = box.start;
  for (const int i : {0, 1}) {
    const Axis& axis = axes_[i];
    const std::int64_t last = box.start[i] + box.size[i] - 1;
    if (axis.place(0, box.start[i]) >= 0 &&
        axis.place(0, last) + axis.window.span() <= axis.extent) {
      wanted[i] = -1;
    }
  }
  if (margins != wanted) std::fill_n(buffer, buffer_floats(channels), 0);
  margins = wanted;
}

Prefetch InputPlanes::source(const Box& box, const float* input, std::int64_t channels) const {
  const auto covered = [&](int i) {
    const Axis& axis = axes_[i];
    const std::int64_t end = axis.place(0, box.start[i] + box.size[i] - 1) + axis.window.span();
    return Pair{std::max<std::int64_t>(axis.place(0, box.start[i]), 0), std::min(end, axis.extent)};
  };
  const auto [top, bottom] = covered(0);
  const auto [left, right] = covered(1);
  const std::int64_t width = axes_[1].extent;
  const std::int64_t floats = (bottom - top - 1) * width + right - left;
  if (floats <= 0 || floats > 2 * (bottom - top) * (right - left)) return {};
  return {input + top * width + left, channels, floats * 4, axes_[0].extent * width * 4};
}

void InputPlanes::fill(const Box& box, const float* input, std::int64_t channels,
                       float* buffer) const {
  const auto& [down, across] = axes_;
  const std::int64_t channel_stride = channel_floats();
  for (const std::int64_t row_phase : down.phases) {
    const auto [top, bottom] = down.inside(row_phase, box.start[0], box.size[0]);
    for (const std::int64_t column_phase : across.phases) {
      const auto [left, right] = across.inside(column_phase, box.start[1], box.size[1]);
      float* to = std::exchange(buffer, buffer + plane_floats_);
      if (top == bottom || left == right) continue;
      to += top * pitch_ + left;
      const float* from = input + down.place(row_phase, box.start[0] + top) * across.extent +
                          across.place(column_phase, box.start[1] + left);
      for (std::int64_t channel = 0; channel < channels; ++channel) {
        copy_view(sizeof(float),
                  {const_cast<float*>(from) + channel * down.extent * across.extent,
                   down.window.stride * across.extent, across.window.stride},
                  {to + channel * channel_stride, pitch_}, bottom - top, right - left);
      }
    }
  }
}

}  // namespace fuseline::cpu
