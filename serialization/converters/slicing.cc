// Ops that cut tensors, join them and pad them.
#include <algorithm>
#include <array>

#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"
#include "serialization/import/scope.h"

namespace fuseline {
namespace {

// Exporters write a very large number for "to the end".
constexpr std::int64_t kFarBound = std::int64_t{1} << 30;

// Whether `size` is zero or more. Where sizes decide that, the graph assumes the `likely` answer,
// which keeps its shapes plain.
bool holds_nonnegative(Conversion& node, const Dim& size, bool likely) {
  if (size.is_nonnegative()) return true;
  if ((-1 - size).is_nonnegative()) return false;
  node.graph().assume_nonnegative(likely ? size : -1 - size);
  return likely;
}

// Whether bounds are clamped in each call, and not assumed to lie inside the axis. That is for
// those which the data decides, or which may well pass an axis that it decides.
bool clamps_bounds(Conversion& node, const Dim& from, const Dim& to, const Dim& extent) {
  constexpr std::int64_t kMargin = 16;
  ComputedSizes& computed = node.scope().region().computed_sizes();
  return std::ranges::any_of(std::array{from, to}, [&](const Dim& bound) {
    if (!bound.is_constant()) return computed.clamps(bound) || computed.clamps(extent);
    const std::int64_t place = bound.constant();
    const bool is_near = place >= -kMargin && place <= kMargin;
    return !is_near && place > -kFarBound && place < kFarBound && computed.clamps(extent);
  });
}

// A bound of a Slice, counted from the start and clamped to [lowest, highest].
Dim slice_bound(Conversion& node, const Dim& bound, const Dim& extent, std::int64_t lowest,
                const Dim& highest, bool clamps) {
  constexpr std::int64_t kBeyondAny = std::int64_t{1} << 62;
  const bool is_far =
      bound.is_constant() && (bound.constant() >= kFarBound || bound.constant() <= -kFarBound);

  if (is_far && bound.constant() >= kBeyondAny) return highest;
  if (is_far && bound.constant() <= -kBeyondAny) return lowest;
  if (holds_nonnegative(node, bound, /*likely=*/!(0 - bound).is_nonnegative())) {
    if (clamps && !is_far) return min(bound, highest);
    return holds_nonnegative(node, highest - bound, !is_far) ? bound : highest;
  }
  if (clamps && !is_far) return max(bound + extent, lowest);
  return holds_nonnegative(node, bound + extent - lowest, !is_far) ? bound + extent : Dim(lowest);
}

Value* slice_axis(Conversion& node, Value* x, int axis, const Dim& from, const Dim& to,
                  std::int64_t step) {
  if (step == 0) invalid("a step is zero");
  const Dim extent = x->shape()[axis];
  if (extent == 0) return x;
  step = std::clamp<std::int64_t>(step, -(std::int64_t{1} << 40), std::int64_t{1} << 40);
  const Dim highest = step > 0 ? extent : extent - 1;
  // A window that the data moves is most likely inside, and keeps its fixed size that way.
  const bool is_window = !from.is_constant() && !to.is_constant() && (to - from).is_constant();
  const bool clamps = !is_window && clamps_bounds(node, from, to, extent);
  const Dim start = slice_bound(node, from, extent, 0, highest, clamps);
  const Dim end = slice_bound(node, to, extent, step > 0 ? 0 : -1, highest, clamps);
  Dim distance = step > 0 ? end - start : start - end;
  if (clamps) {
    distance = max(distance, 0);
  } else if (!holds_nonnegative(node, distance, true)) {
    distance = 0;
  }
  if (distance == 0) return node.slice(x, axis, 0, 0);
  const Dim size = ceil_div(distance, std::abs(step));
  return node.slice(x, axis, start, size, size == 1 ? 1 : step);
}

Values convert_slice(Conversion& node) {
  Value* x = node.input(0);
  const std::optional<Shape> starts = node.list("starts", 1);
  const std::optional<Shape> ends = node.list("ends", 2);
  if (!starts || !ends) invalid("it has no starts or no ends");
  const int count = static_cast<int>(starts->size());
  const std::vector<int> axes = node.axes(3, x->rank()).value_or(axes_between(0, count));
  const Shape steps = node.list("steps", 4).value_or(Shape(count, 1));
  if (ends->size() != count || axes.size() != count || steps.size() != count || count > x->rank()) {
    invalid("the starts, ends, axes and steps do not match");
  }
  for (int i = 0; i < count; ++i) {
    x = slice_axis(node, x, axes[i], (*starts)[i], (*ends)[i], steps[i].constant());
  }
  return {x};
}

// Without given sizes the parts are equal, but for a smaller last one from opset 18 on.
Values convert_split(Conversion& node) {
  Value* x = node.input(0);
  const int axis = resolve_axis(node.integer("axis", 0), x->rank());
  const Dim extent = x->shape()[axis];
  const int count = node.output_count();
  require_equal(node.integer("num_outputs", count), count, "num_outputs and the count of outputs");
  Shape sizes = node.list("split", 1).value_or(Shape());
  if (sizes.empty()) {
    sizes.assign(count, ceil_div(extent, count));
    if (node.opset() >= 18) sizes.back() = extent - sizes[0] * (count - 1);
  }
  require_equal(std::ssize(sizes), count, "the counts of sizes and of outputs");
  Values parts;
  Dim start = 0;
  for (const Dim& size : sizes) {
    parts.push_back(node.slice(x, axis, start, size));
    start = start + size;
  }
  if (!holds_nonnegative(node, start - extent, true) ||
      !holds_nonnegative(node, extent - start, true)) {
    invalid("parts ", to_string(sizes), " do not add up to ", extent.to_string());
  }
  return parts;
}

Values convert_concat(Conversion& node) {
  const int axis = resolve_axis(node.required<std::int64_t>("axis"), node.input(0)->rank());
  Values parts;
  for (Value* part : node.inputs_from(0)) {
    if (axis >= part->rank() || part->shape()[axis] != 0) parts.push_back(part);
  }
  return {parts.empty() ? node.input(0) : node.concat(std::move(parts), axis)};
}

// The place inside an axis that each place of the padded axis reads.
Value* padded_indices(Conversion& node, const std::string& mode, const Dim& extent,
                      const Dim& before, const Dim& after) {
  using enum PointwiseKind;
  if (extent == 0) invalid("an empty axis cannot be padded in mode '", mode, "'");
  node.graph().assume_nonnegative(extent - 1);
  Value* place = node.sub(node.iota(before + extent + after), node.size(before));
  Value* last = node.size(extent - 1);
  if (mode == "edge") return node.pointwise(kMin, {node.unary(kRelu, place), last});
  if (mode == "wrap") return node.pointwise(kMod, {place, node.size(max(extent, 1))});
  if (mode != "reflect") unsupported("unsupported mode '", mode, "'");
  Value* phase = node.pointwise(kMod, {place, node.size(max(2 * (extent - 1), 1))});
  return node.sub(last, node.unary(kAbs, node.sub(phase, last)));
}

Value* pad_axis(Conversion& node, Value* x, int axis, Dim before, Dim after, Value* fill) {
  const Dim cut_before = holds_nonnegative(node, before, true) ? 0 : 0 - std::exchange(before, 0);
  const Dim cut_after = holds_nonnegative(node, after, true) ? 0 : 0 - std::exchange(after, 0);
  const auto cut = [&](Value* y) {
    return node.slice(y, axis, cut_before, y->shape()[axis] - cut_before - cut_after);
  };
  const std::string mode = node.text("mode", "constant");
  if (mode == "constant") return cut(lower_constant_pad(node, x, axis, before, after, fill));
  x = cut(x);
  if (before == 0 && after == 0) return x;
  return lower_take(node, x, padded_indices(node, mode, x->shape()[axis], before, after), axis);
}

Values convert_pad(Conversion& node) {
  Value* x = node.input(0);
  const Shape pads = node.list("pads", 1).value_or(Shape());
  const std::vector<int> axes = node.axes(3, x->rank()).value_or(axes_between(0, x->rank()));
  if (pads.size() != 2 * axes.size()) {
    invalid("expected ", 2 * axes.size(), " pads, got ", pads.size());
  }
  Value* fill = node.optional_input(2);
  if (fill == nullptr || element_count(fill->shape()) == 0) {
    fill = node.number(x, node.real("value", 0));
  }
  for (std::size_t i = 0; i < axes.size(); ++i) {
    x = pad_axis(node, x, axes[i], pads[i], pads[i + axes.size()], node.reshape(fill, {}));
  }
  return {x};
}

Values convert_center_crop_pad(Conversion& node) {
  Value* x = node.input(0);
  const Shape sizes = node.known_sizes(node.input(1));
  const std::vector<int> axes = node.axes(2, x->rank()).value_or(axes_between(0, x->rank()));
  require_equal(std::ssize(sizes), std::ssize(axes), "the counts of sizes and of axes");
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::int64_t growth = (sizes[i] - x->shape()[axes[i]]).constant();
    x = pad_axis(node, x, axes[i], growth / 2, growth - growth / 2, node.number(x, 0));
  }
  return {x};
}

Values convert_trilu(Conversion& node) {
  Value* x = node.input(0);
  require_rank(x, 2);
  Value* shift = node.optional_input(1);
  shift = shift != nullptr ? node.reshape(shift, {}) : node.size(0);
  Value* offset =
      node.sub(node.iota(x->shape().back(), 1, 2), node.iota(x->shape()[x->rank() - 2], 0, 2));
  Value* is_dropped =
      node.flag("upper", true) ? node.less(offset, shift) : node.less(shift, offset);
  return {node.select(is_dropped, node.number(x, 0), x)};
}

}  // namespace

Value* lower_constant_pad(Conversion& node, Value* x, int axis, const Dim& before, const Dim& after,
                          Value* fill) {
  const auto margin = [&](const Dim& size) {
    Shape shape = x->shape();
    shape[axis] = size;
    return node.broadcast(fill, std::move(shape));
  };
  Values parts = {x};
  if (before != 0) parts.insert(parts.begin(), margin(before));
  if (after != 0) parts.push_back(margin(after));
  return node.concat(std::move(parts), axis);
}

OpFamily slicing_ops() {
  return {
      {"CenterCropPad", convert_center_crop_pad, 2, "axes"},
      {"Concat", convert_concat, kAnyCount, "axis"},
      {"Pad", convert_pad, 4, "mode pads value"},
      {"Slice", convert_slice, 5, "axes ends starts"},
      {"Split", convert_split, 2, "axis num_outputs split"},
      {"Trilu", convert_trilu, 2, "upper"},
  };
}

}  // namespace fuseline
