#include "ops/window.h"

#include <algorithm>
#include <array>
#include <limits>

#include "absl/strings/str_join.h"
#include "graph/host_tensor.h"
#include "graph/interrupt.h"
#include "ops/pointwise.h"

namespace fuseline {
namespace {

// A tap that lies inside the tensor. Each member is a row-major offset over the spatial axes.
struct WindowTap {
  std::int64_t window;
  std::int64_t tap;
  std::int64_t place;
};

// All taps inside a tensor of shape `covered`, for as many windows as `counted` has places.
std::vector<WindowTap> taps_inside(const std::vector<Window>& windows, const Extents& counted,
                                   const Extents& covered) {
  std::vector<WindowTap> taps = {{0, 0, 0}};
  for (std::size_t axis = 0; axis < windows.size(); ++axis) {
    const Window& window = windows[axis];
    const std::int64_t count = counted[axis + 2];
    const std::int64_t extent = covered[axis + 2];
    for (const WindowTap& outer : std::exchange(taps, {})) {
      for (std::int64_t w = 0; w < count; ++w) {
        for (std::int64_t t = 0; t < window.size; ++t) {
          const std::int64_t place = w * window.stride + t * window.dilation - window.pad_before;
          if (place < 0 || place >= extent) continue;
          taps.push_back({outer.window * count + w, outer.tap * window.size + t,
                          outer.place * extent + place});
        }
      }
    }
  }
  return taps;
}

std::int64_t spatial_size(const Tensor& tensor) {
  return element_count(std::span(tensor.shape()).subspan(2));
}

std::string windows_to_string(const std::vector<Window>& windows) {
  return absl::StrJoin(windows, " x ", [](std::string* text, const Window& window) {
    absl::StrAppend(text, window.size);
    if (window.stride != 1) absl::StrAppend(text, " stride=", window.stride);
    if (window.dilation != 1) absl::StrAppend(text, " dilation=", window.dilation);
    if (window.pad_before != 0 || window.pad_after != 0) {
      absl::StrAppend(text, " pad=", window.pad_before, ",", window.pad_after);
    }
  });
}

// The input's type with the spatial sizes that the windows give.
Type windowed_type(Type type, const std::vector<Window>& windows, bool transposed) {
  constexpr std::int64_t kLargest = std::numeric_limits<std::int32_t>::max();
  require_real(type);
  if (windows.empty() || windows.size() > 3) unsupported(windows.size(), " spatial axes");
  require_equal(type.rank() - 2, std::ssize(windows), "the counts of spatial axes and of windows");
  for (std::size_t axis = 0; axis < windows.size(); ++axis) {
    const auto& [size, stride, dilation, before, after] = windows[axis];
    if (std::max({size, stride, dilation, before, after}) > kLargest ||
        std::min({size, stride, dilation}) < 1 || before < 0 ||
        after < (transposed ? 1 - stride : 0)) {
      invalid("'", windows_to_string(windows), "' is not a possible window");
    }
    Dim& extent = type.shape[axis + 2];
    extent = transposed ? (extent - 1) * stride + windows[axis].span() - before - after
                        : windows[axis].count(extent);
    if (extent.is_constant() && extent.constant() < 0) {
      invalid("the window '", windows_to_string(windows), "' does not fit the input");
    }
  }
  return type;
}

void store_reals(const std::vector<double>& values, const Tensor& tensor) {
  for (std::int64_t i = 0; i < std::ssize(values); ++i) set_real(tensor, i, values[i]);
}

}  // namespace

std::string Convolution::attributes() const {
  return windows_to_string(windows) + (groups == 1 ? "" : absl::StrCat(" groups=", groups));
}

Types Convolution::infer(const Types& operands) const {
  require_operand_count(operands, 2);
  require_same_element(operands[0], operands[1]);
  Type result = windowed_type(operands[0], windows, transposed);
  const Shape& weights = operands[1].shape;
  require_equal(result.rank(), std::ssize(weights), "the ranks of the input and the weights");
  for (std::size_t axis = 0; axis < windows.size(); ++axis) {
    require_equal(windows[axis].size, weights[axis + 2], "the sizes of the window and the weights");
  }
  if (groups < 1 || weights[0].constant() % groups != 0) {
    invalid("weights ", to_string(weights), " do not split into ", groups, " groups");
  }
  const Dim grouped = weights[1] * groups;
  require_equal(result.shape[1], transposed ? weights[0] : grouped,
                "the channels of the input and the weights");
  result.shape[1] = transposed ? grouped : weights[0];
  return {result};
}

// One side has an element for each window and the other is what the windows cover. A plain
// convolution sums from the second into the first, and a transposed one the other way.
void Convolution::evaluate(const Evaluation& evaluation) const {
  const Tensor& input = evaluation.operands[0];
  const Tensor& weights = evaluation.operands[1];
  const Tensor& result = evaluation.results[0];
  const Tensor& counted = transposed ? input : result;
  const Tensor& covered = transposed ? result : input;
  const std::vector<WindowTap> taps = taps_inside(windows, counted.shape(), covered.shape());
  const std::int64_t filters = weights.shape()[0];
  const std::int64_t depth = weights.shape()[1];

  const std::vector<double> x = reals_of(input);
  const std::vector<double> w = reals_of(weights);
  std::vector<double> y(result.size());
  for (std::int64_t plane = 0; plane < input.shape()[0] * filters; ++plane) {
    for (std::int64_t channel = 0; channel < depth; ++channel) {
      poll_interrupt();
      const std::int64_t group = plane / (filters / groups);  // Counted over the whole batch.
      const std::int64_t at_window = plane * spatial_size(counted);
      const std::int64_t at_place = (group * depth + channel) * spatial_size(covered);
      const std::int64_t at_tap = (plane % filters * depth + channel) * spatial_size(weights);
      for (const auto& [window, tap, place] : taps) {
        if (transposed) {
          y[at_place + place] += w[at_tap + tap] * x[at_window + window];
        } else {
          y[at_window + window] += w[at_tap + tap] * x[at_place + place];
        }
      }
    }
  }
  store_reals(y, result);
}

std::string Pool::name() const {
  constexpr std::array kNames = {"MaxPool", "MeanPool", "PaddedMeanPool"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string Pool::attributes() const { return windows_to_string(windows); }

Types Pool::infer(const Types& operands) const {
  require_operand_count(operands, 1);
  Type result = windowed_type(operands[0], windows, /*transposed=*/false);
  for (const Window& window : windows) {
    if (std::max(window.pad_before, window.pad_after) >= window.span()) {
      invalid("the padding of '", attributes(), "' is not smaller than the window");
    }
  }
  return {result};
}

void Pool::evaluate(const Evaluation& evaluation) const {
  const Tensor& input = evaluation.operands[0];
  const Tensor& result = evaluation.results[0];
  const std::vector<WindowTap> taps = taps_inside(windows, result.shape(), input.shape());
  double all_taps = 1;
  for (const Window& window : windows) all_taps *= static_cast<double>(window.size);
  std::vector<double> divisors(spatial_size(result), kind == PoolKind::kMean ? 0 : all_taps);
  if (kind == PoolKind::kMean) {
    for (const WindowTap& tap : taps) ++divisors[tap.window];
  }

  const bool is_max = kind == PoolKind::kMax;
  const std::int64_t places = spatial_size(input);
  std::vector<double> y(result.size(), is_max ? -std::numeric_limits<double>::infinity() : 0);
  for (std::int64_t plane = 0; plane < input.shape()[0] * input.shape()[1]; ++plane) {
    poll_interrupt();
    for (const WindowTap& tap : taps) {
      const double x = real_at(input, plane * places + tap.place);
      double& out = y[plane * divisors.size() + tap.window];
      out = is_max ? scalar::maximum(out, x) : out + x / divisors[tap.window];
    }
  }
  store_reals(y, result);
}

}  // namespace fuseline
