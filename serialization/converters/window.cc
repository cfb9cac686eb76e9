// Convolution and pooling.
#include "ops/window.h"

#include <algorithm>

#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"
#include "serialization/converters/window_places.h"

namespace fuseline {
namespace {

// "SAME_UPPER" and "SAME_LOWER" call for computed padding.
bool pads_to_same(const Conversion& node) {
  const std::string mode = node.text("auto_pad", "NOTSET");
  if (mode == "SAME_UPPER" || mode == "SAME_LOWER") return true;
  if (mode != "NOTSET" && mode != "VALID" && !mode.empty()) invalid("no such auto_pad: ", mode);
  return false;
}

void share_padding(const Conversion& node, Window& window, std::int64_t total) {
  const std::int64_t half = std::max<std::int64_t>(total, 0) / 2;
  const bool more_after = total < 0 || node.text("auto_pad", "") == "SAME_UPPER";
  window.pad_before = more_after ? half : total - half;
  window.pad_after = total - window.pad_before;
}

Windows sliding_windows(const Conversion& node, const Extents& sizes) {
  Windows windows = stated_windows(node, sizes);
  if (!pads_to_same(node)) return windows;
  for (std::size_t i = 0; i < windows.size(); ++i) {
    Window& window = windows[i];
    const Dim& extent = node.input(0)->shape()[i + 2];
    const Dim covered = (ceil_div(extent, window.stride) - 1) * window.stride + window.span();
    share_padding(node, window, std::max<std::int64_t>((covered - extent).constant(), 0));
  }
  return windows;
}

Value* emit_windowed(Conversion& node, const Op& op, Values operands) {
  Value* result = node.emit(op, std::move(operands));
  for (const Dim& size : result->shape()) node.graph().assume_nonnegative(size);
  return result;
}

Extents taps_of_weights(const Conversion& node, const Shape& weights) {
  require_rank(node.input(0), 3);
  require_equal(node.input(0)->rank(), std::ssize(weights),
                "the ranks of the input and the weights");
  Extents taps = evaluate(Shape(weights.begin() + 2, weights.end()), {});
  if (node.find<Extents>("kernel_shape").value_or(taps) != taps) {
    invalid("kernel_shape does not match the weights ", to_string(weights));
  }
  if (std::ranges::max(taps) > std::numeric_limits<std::int32_t>::max()) {
    invalid("the weights ", to_string(weights), " are not a possible window");
  }
  return taps;
}

Value* add_channel_bias(Conversion& node, Value* y) {
  Value* bias = node.optional_input(2);
  return bias != nullptr ? node.add(y, node.along(bias, 1, y->rank())) : y;
}

Values convert_conv(Conversion& node) {
  return {add_channel_bias(node, lower_convolution(node, node.input(0), node.input(1)))};
}

Values convert_conv_transpose(Conversion& node) {
  Value* x = node.input(0);
  Windows windows = stated_windows(node, taps_of_weights(node, node.input(1)->shape()));
  const Extents extra = spatial_attribute(node, "output_padding", 0, windows.size());
  const Extents wanted = node.find<Extents>("output_shape").value_or(Extents());
  if (!wanted.empty() && wanted.size() < windows.size()) invalid("output_shape is too short");
  Extents zeros_after;  // Beyond what the op itself can add.
  for (std::size_t i = 0; i < windows.size(); ++i) {
    Window& window = windows[i];
    if (!wanted.empty() || pads_to_same(node)) {
      const Dim& extent = x->shape()[i + 2];
      const Dim size =
          wanted.empty() ? extent * window.stride : wanted[wanted.size() - windows.size() + i];
      const Dim whole = (extent - 1) * window.stride + window.span() + extra[i];
      share_padding(node, window, (whole - size).constant());
    }
    window.pad_after -= extra[i];
    zeros_after.push_back(std::max<std::int64_t>(1 - window.stride - window.pad_after, 0));
    window.pad_after += zeros_after.back();
  }
  Value* y =
      emit_windowed(node, Convolution{windows, node.integer("group", 1), true}, {x, node.input(1)});
  for (int i = 0; i < std::ssize(windows); ++i) {
    y = lower_constant_pad(node, y, i + 2, 0, zeros_after[i], node.number(y, 0));
  }
  return {add_channel_bias(node, y)};
}

Windows pooling_windows(const Conversion& node) {
  return sliding_windows(node, kernel_shape(node));
}

// How far the last window overhangs the padding under ceil_mode. It may not start in the padding.
std::int64_t ceil_overhang(const Conversion& node, const Window& window, const Dim& extent) {
  if (!node.flag("ceil_mode") || pads_to_same(node)) return 0;
  Window longer = window;
  longer.pad_after +=
      std::clamp<std::int64_t>(window.span() - 1 - window.pad_after, 0, window.stride - 1);
  return longer.count(extent) == window.count(extent) ? 0 : longer.pad_after - window.pad_after;
}

Value* pool_with_overhang(Conversion& node, Value* x, PoolKind kind, Windows windows) {
  for (std::size_t i = 0; i < windows.size(); ++i) {
    windows[i].pad_after += ceil_overhang(node, windows[i], x->shape()[i + 2]);
  }
  return emit_windowed(node, Pool{kind, std::move(windows)}, {x});
}

Values convert_max_pool(Conversion& node) {
  Value* x = node.input(0);
  Value* reals = is_real(x->element()) ? x : node.cast(x, ElementType::kFloat32);
  const Windows windows = pooling_windows(node);
  Value* largest = pool_with_overhang(node, reals, PoolKind::kMax, windows);
  return {node.cast(largest, x->element()),
          node.wants_output(1) ? lower_pool_indices(node, reals, largest, windows) : nullptr};
}

// Padding may count toward the mean, but an overhang never does; to have both, the padding is real.
Values convert_average_pool(Conversion& node) {
  Value* x = node.input(0);
  Windows windows = pooling_windows(node);
  if (!node.flag("count_include_pad")) {
    return {pool_with_overhang(node, x, PoolKind::kMean, windows)};
  }
  Value* padded = x;
  Windows unpadded = windows;
  bool needs_real_padding = false;
  for (int i = 0; i < std::ssize(windows); ++i) {
    const Window& window = windows[i];
    padded = lower_constant_pad(node, padded, i + 2, window.pad_before, window.pad_after,
                                node.number(x, 0));
    unpadded[i].pad_before = 0;
    unpadded[i].pad_after = ceil_overhang(node, window, x->shape()[i + 2]);
    needs_real_padding |=
        unpadded[i].pad_after > 0 || std::max(window.pad_before, window.pad_after) >= window.span();
  }
  return {needs_real_padding ? emit_windowed(node, Pool{PoolKind::kMean, unpadded}, {padded})
                             : emit_windowed(node, Pool{PoolKind::kPaddedMean, windows}, {x})};
}

Value* sum_over_space(Conversion& node, Value* x) {
  if (node.op() == "GlobalLpPool") {
    return node.reduce(ReduceKind::kSum, x, axes_between(2, x->rank()));
  }
  const Windows windows = pooling_windows(node);
  double taps = 1;
  for (const Window& window : windows) taps *= static_cast<double>(window.size);
  return node.mul(pool_with_overhang(node, x, PoolKind::kPaddedMean, windows),
                  node.number(x, taps));
}

Values convert_lp_pool(Conversion& node) {
  Value* x = node.widened(node.input(0));
  const auto order = static_cast<double>(node.integer("p", 2));
  const auto power = [&](Value* base, double exponent) {
    return node.pointwise(PointwiseKind::kPow, {base, node.number(base, exponent)});
  };
  Value* sum = sum_over_space(node, power(node.unary(PointwiseKind::kAbs, x), order));
  return {node.cast(power(sum, 1 / order), node.input(0)->element())};
}

template <ReduceKind kKind>
Values convert_global_pool(Conversion& node) {
  Value* x = node.input(0);
  require_rank(x, 3);
  return {node.reduce(kKind, x, axes_between(2, x->rank()))};
}

}  // namespace

Value* lower_convolution(Conversion& node, Value* x, Value* weights) {
  const Windows windows = sliding_windows(node, taps_of_weights(node, weights->shape()));
  return emit_windowed(node, Convolution{windows, node.integer("group", 1)}, {x, weights});
}

OpFamily window_ops() {
  constexpr const char* kLimit = "at most 3 spatial axes";
  return {
      {"AveragePool", convert_average_pool, 1,
       "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides", kLimit},
      {"Conv", convert_conv, 3, "auto_pad dilations group kernel_shape pads strides", kLimit},
      {"ConvTranspose", convert_conv_transpose, 3,
       "auto_pad dilations group kernel_shape output_padding output_shape pads strides", kLimit},
      {"GlobalAveragePool", convert_global_pool<ReduceKind::kMean>},
      {"GlobalLpPool", convert_lp_pool, 1, "p"},
      {"GlobalMaxPool", convert_global_pool<ReduceKind::kMax>},
      {"LpPool", convert_lp_pool, 1, "auto_pad ceil_mode dilations kernel_shape p pads strides",
       kLimit},
      {"MaxPool", convert_max_pool, 1,
       "auto_pad ceil_mode dilations kernel_shape pads storage_order strides", kLimit},
  };
}

}  // namespace fuseline
