// The ops that need to know where a window's taps lie: MaxPool's indices, MaxUnpool and Col2Im.
#include "serialization/converters/window_places.h"

#include <algorithm>
#include <limits>
#include <ranges>

#include "ops/indexing.h"
#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"

namespace fuseline {
namespace {

// Along spatial axis `axis` of the padded input, laid out as [taps..., windows...].
Value* tap_places(Conversion& node, const Windows& windows, int axis, const Dim& count) {
  const int spatial = static_cast<int>(windows.size());
  const Window& window = windows[axis];
  return node.add(
      node.mul(node.iota(window.size, axis, 2 * spatial), node.size(window.dilation)),
      node.mul(node.iota(count, spatial + axis, 2 * spatial), node.size(window.stride)));
}

Value* column_major_offsets(Conversion& node, Value* offsets, std::span<const Dim> extents) {
  Value* result = node.size(0);
  for (const Dim& extent : std::views::reverse(extents)) {
    Value* size = node.size(max(extent, 1));
    result = node.add(node.mul(result, size), node.pointwise(PointwiseKind::kRem, {offsets, size}));
    offsets = node.div(offsets, size);
  }
  return result;
}

Values convert_max_unpool(Conversion& node) {
  Value* x = node.input(0);
  const Windows windows = stated_windows(node, kernel_shape(node));
  Shape shape = x->shape();
  for (std::size_t i = 0; i < windows.size(); ++i) {
    const Window& window = windows[i];
    shape[i + 2] =
        (shape[i + 2] - 1) * window.stride + window.size - window.pad_before - window.pad_after;
  }
  if (Value* stated = node.optional_input(2)) shape = node.known_sizes(stated);
  require_equal(std::ssize(shape), x->rank(), "the size of output_shape and the rank");
  for (const Dim& size : shape) node.graph().assume_nonnegative(size);
  const Dim count = element_count(x->shape());
  Value* y =
      node.emit(Scatter{0}, {node.filled(x->element(), {element_count(shape)}, 0),
                             node.reshape(node.input(1), {count}), node.reshape(x, {count})});
  return {node.reshape(y, shape)};
}

// Along one axis, the taps of the windows that may cover each place, as [overlaps..., places...].
struct Cover {
  Value* tap;
  Value* window;
  Value* is_hit;  // The others are in range, but cover nothing.
};

// Without dilation, only every stride-th tap can meet a given place.
Cover cover_of_places(Conversion& node, const Windows& windows, int axis, const Dim& extent) {
  using enum PointwiseKind;
  const int spatial = static_cast<int>(windows.size());
  const Window& window = windows[axis];
  const std::int64_t skip = window.dilation == 1 ? window.stride : 1;
  Value* place =
      node.add(node.iota(extent, spatial + axis, 2 * spatial), node.size(window.pad_before));
  Value* tap = node.add(
      node.pointwise(kRem, {place, node.size(skip)}),
      node.mul(node.iota(ceil_div(window.size, skip), axis, 2 * spatial), node.size(skip)));
  Value* start = node.sub(place, node.mul(tap, node.size(window.dilation)));
  Value* stride = node.size(window.stride);
  Value* index = lower_clamp_index(node, node.div(start, stride), window.count(extent));
  return {lower_clamp_index(node, tap, window.size), index,
          node.pointwise(kAnd, {node.less(tap, node.size(window.size)),
                                node.equal(node.mul(index, stride), start)})};
}

// Each place of the image gathers what covers it, so the sums have a fixed order.
Values convert_col2im(Conversion& node) {
  Value* x = node.input(0);
  require_rank(x, 3, 3);
  const Shape image = node.known_sizes(node.input(1));
  const Extents block = node.known_integers(node.input(2));
  require_equal(std::ssize(image), std::ssize(block), "the sizes of image_shape and block_shape");
  if (block.empty() || block.size() > kMostAxes / 2 || std::ranges::min(block) < 1 ||
      std::ranges::max(block) > std::numeric_limits<std::int32_t>::max()) {
    invalid(to_string(block), " is not a possible block");
  }
  const Windows windows = stated_windows(node, block);
  Value* taps = node.size(0);
  Value* columns = node.size(0);
  Value* is_hit = node.scalar(ElementType::kBool, 1);
  Dim count = 1;
  for (int i = 0; i < std::ssize(windows); ++i) {
    const Cover cover = cover_of_places(node, windows, i, image[i]);
    node.graph().assume_nonnegative(image[i]);
    node.graph().assume_nonnegative(windows[i].count(image[i]) - 1);
    count = count * windows[i].count(image[i]);
    taps = node.add(node.mul(taps, node.size(block[i])), cover.tap);
    columns = node.add(node.mul(columns, node.size(windows[i].count(image[i]))), cover.window);
    is_hit = node.pointwise(PointwiseKind::kAnd, {is_hit, cover.is_hit});
  }
  Shape shape = {x->shape()[0], floor_div(x->shape()[1], element_count(block))};
  const Shape flat = {size_between(taps, 0, taps->rank() / 2), element_count(image)};
  Value* offsets = node.reshape(node.add(node.mul(taps, node.size(count)), columns), flat);
  Value* terms = lower_take(
      node, node.reshape(x, {shape[0] * shape[1], count * element_count(block)}), offsets, 1);
  terms = node.select(node.reshape(is_hit, flat), terms, node.number(x, 0));
  shape.insert(shape.end(), image.begin(), image.end());
  return {node.reshape(node.reduce(ReduceKind::kSum, terms, {1}), shape)};
}

}  // namespace

Extents spatial_attribute(const Conversion& node, const char* name, std::int64_t fallback,
                          std::size_t count) {
  Extents values = node.find<Extents>(name).value_or(Extents());
  if (values.empty()) values.assign(count, fallback);
  if (values.size() != count) invalid("expected ", count, " ", name, ", got ", values.size());
  if (std::ranges::max(values) > std::numeric_limits<std::int32_t>::max() ||
      std::ranges::min(values) < fallback) {
    invalid(name, " ", to_string(values), " are not possible");
  }
  return values;
}

Extents kernel_shape(const Conversion& node) {
  require_rank(node.input(0), 3);
  if (!node.find<Extents>("kernel_shape")) invalid("attribute 'kernel_shape' is missing");
  return spatial_attribute(node, "kernel_shape", 1, node.input(0)->rank() - 2);
}

Windows stated_windows(const Conversion& node, const Extents& sizes) {
  const Extents strides = spatial_attribute(node, "strides", 1, sizes.size());
  const Extents dilations = spatial_attribute(node, "dilations", 1, sizes.size());
  const Extents pads = spatial_attribute(node, "pads", 0, 2 * sizes.size());
  Windows windows;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    windows.push_back({sizes[i], strides[i], dilations[i], pads[i], pads[i + sizes.size()]});
  }
  return windows;
}

Value* lower_pool_indices(Conversion& node, Value* x, Value* largest, const Windows& windows) {
  using enum PointwiseKind;
  const std::span<const Dim> extents = std::span(x->shape()).subspan(2);
  Value* offsets = node.size(0);
  Value* is_inside = node.scalar(ElementType::kBool, 1);
  Dim taps = 1;
  for (int i = 0; i < std::ssize(windows); ++i) {
    Value* places = node.sub(tap_places(node, windows, i, largest->shape()[i + 2]),
                             node.size(windows[i].pad_before));
    Value* inside = lower_clamp_index(node, places, extents[i]);
    is_inside = node.pointwise(kAnd, {is_inside, node.equal(places, inside)});
    offsets = node.add(node.mul(offsets, node.size(extents[i])), inside);
    taps = taps * windows[i].size;
  }
  const Dim planes = size_between(x, 0, 2);
  const Dim area = element_count(extents);
  const Dim count = size_between(largest, 2, largest->rank());
  offsets = node.reshape(offsets, {taps, count});
  Value* seen = lower_take(node, node.reshape(x, {planes, area}), offsets, 1);
  Value* is_largest =
      node.pointwise(kOr, {node.equal(seen, node.reshape(largest, {planes, 1, count})),
                           node.unary(kNot, node.equal(seen, seen))});
  Value* is_found = node.pointwise(kAnd, {is_largest, node.reshape(is_inside, {taps, count})});
  Value* first =
      node.reduce(ReduceKind::kMin, node.select(is_found, offsets, node.size(area)), {1});
  if (node.flag("storage_order")) first = column_major_offsets(node, first, extents);
  return node.reshape(node.add(first, node.mul(node.iota(planes, 0, 3), node.size(area))),
                      largest->shape());
}

OpFamily window_place_ops() {
  return {
      {"Col2Im", convert_col2im, 3, "dilations pads strides"},
      {"MaxUnpool", convert_max_unpool, 3, "kernel_shape pads strides"},
  };
}

}  // namespace fuseline
