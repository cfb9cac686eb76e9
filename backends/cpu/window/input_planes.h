// The input of a direct convolution, copied a box at a time so that each tap is one offset.
//
// A channel becomes a plane for each phase of the strides, with its padding written out. The result
// is then computed along the planes' rows, end to end, and the places between its own rows dropped.
#pragma once

#include <array>
#include <optional>

#include "backends/cpu/kernels/prefetch.h"
#include "ops/window.h"

namespace fuseline::cpu {

// Rows, then columns. A convolution along one axis has one row.
using Pair = std::array<std::int64_t, 2>;

// A part of the result's plane.
struct Box {
  Pair start;
  Pair size;
};

class InputPlanes {
 public:
  // Says which zeros a buffer holds. It starts unset.
  using Margins = std::optional<Pair>;

  // For boxes of up to `box`.
  InputPlanes(const std::array<Window, 2>& windows, const Pair& input, const Pair& box);

  // From one row of a box to the next, in the planes and in the sums.
  [[nodiscard]] std::int64_t pitch() const { return pitch_; }
  [[nodiscard]] std::int64_t places(const Pair& size) const {
    return (size[0] - 1) * pitch_ + size[1];
  }
  [[nodiscard]] std::int64_t channel_floats() const {
    return std::ssize(axes_[0].phases) * std::ssize(axes_[1].phases) * plane_floats_;
  }
  [[nodiscard]] std::int64_t buffer_floats(std::int64_t channels) const;
  // For each channel, and each tap in it.
  [[nodiscard]] std::vector<std::int32_t> offsets(std::int64_t channels) const;

  // Readies a buffer of `channels` for `fill`.
  void clear_margins(const Box& box, std::int64_t channels, float* buffer, Margins& margins) const;
  void fill(const Box& box, const float* input, std::int64_t channels, float* buffer) const;

  // What that `fill` will read, if it is one stretch of each channel.
  [[nodiscard]] Prefetch source(const Box& box, const float* input, std::int64_t channels) const;

 private:
  // Entry j of a phase is the input at (start + j) * stride + phase - pad_before.
  struct Axis {
    Axis(const Window& along, std::int64_t input);

    // The entries for these windows that lie inside the input, as a first and a last.
    [[nodiscard]] Pair inside(std::int64_t phase, std::int64_t start, std::int64_t count) const;
    [[nodiscard]] std::int64_t place(std::int64_t phase, std::int64_t entry) const {
      return entry * window.stride + phase - window.pad_before;
    }
    // The index of a tap's phase, and its entry for the first window.
    [[nodiscard]] Pair locate(std::int64_t tap) const;

    Window window;
    std::int64_t extent;
    std::int64_t reach;  // How many more entries than windows there are.
    Extents phases;      // Those that some tap has, in order.
  };

  std::array<Axis, 2> axes_;
  std::int64_t pitch_;
  std::int64_t plane_floats_;
};

}  // namespace fuseline::cpu
