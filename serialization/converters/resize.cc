// Resize and Upsample: along each axis in turn, a weighted sum of gathered elements. The graph
// computes the indices and the weights, so they are constants where the sizes are.
#include <algorithm>
#include <cmath>

#include "graph/host_tensor.h"
#include "ops/movement.h"
#include "ops/source.h"
#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"
#include "serialization/import/scope.h"

namespace fuseline {
namespace {

// Coordinates in the graph, for formulas. They are float64, and may be rounded to float32 after
// each step, which gives float32's own results on any device and under any precision.
class Coordinates {
 public:
  Coordinates(Conversion& node, Value* value, bool in_float32 = false)
      : node_(&node), in_float32_(in_float32) {
    if (in_float32) value = node.cast(value, ElementType::kFloat32);
    value_ = node.cast(value, ElementType::kFloat64);
  }

  [[nodiscard]] Value* value() const { return value_; }
  // Others with the same rounding.
  [[nodiscard]] Coordinates like(Value* value) const { return {*node_, value, in_float32_}; }
  [[nodiscard]] Coordinates like(double number) const {
    return like(node_->number(value_, number));
  }
  [[nodiscard]] Coordinates like(const Coordinates& other) const { return like(other.value_); }

  [[nodiscard]] Coordinates apply(PointwiseKind kind) const {
    return like(node_->unary(kind, value_));
  }
  [[nodiscard]] Coordinates apply(PointwiseKind kind, const Coordinates& other) const {
    return like(node_->pointwise(kind, {value_, other.value_}));
  }
  [[nodiscard]] Coordinates apply(PointwiseKind kind, double number) const {
    return apply(kind, like(number));
  }
  Coordinates operator+(const auto& other) const { return apply(PointwiseKind::kAdd, other); }
  Coordinates operator-(const auto& other) const { return apply(PointwiseKind::kSub, other); }
  Coordinates operator*(const auto& other) const { return apply(PointwiseKind::kMul, other); }
  Coordinates operator/(const auto& other) const { return apply(PointwiseKind::kDiv, other); }
  // These where `condition` holds, and else `other`.
  [[nodiscard]] Coordinates where(Value* condition, const auto& other) const {
    return like(node_->select(condition, value_, like(other).value_));
  }
  [[nodiscard]] Value* is_below(const auto& other) const {
    return node_->less(value_, like(other).value_);
  }
  [[nodiscard]] Value* is_above(const auto& other) const {
    return node_->less(like(other).value_, value_);
  }

 private:
  Conversion* node_;
  bool in_float32_;
  Value* value_;
};

struct ResizedAxis {
  int axis;
  Value* scale = nullptr;   // A float64 scalar.
  std::optional<Dim> size;  // Where it is given and does not follow from the scale.
  double crop_start = 0;
  double crop_end = 1;
};

// Upsample, and Resize before opset 11, lack the attributes that choose the geometry.
bool is_legacy_resize(const Conversion& node) {
  return node.op() == "Upsample" || node.opset() < 11;
}

std::string resize_geometry(const Conversion& node) {
  return node.text("coordinate_transformation_mode",
                   is_legacy_resize(node) ? "asymmetric" : "half_pixel");
}

// An input that is left out may also be empty.
Value* resize_input(const Conversion& node, int index) {
  Value* value = node.optional_input(index);
  return value != nullptr && element_count(value->shape()) != 0 ? value : nullptr;
}

Coordinates extent_of(Conversion& node, int axis) {
  return {node, node.size(node.input(0)->shape()[axis])};
}

Dim size_in(Conversion& node, const Coordinates& number) {
  const Dim size =
      node.known_size(node.cast(number.apply(PointwiseKind::kFloor).value(), ElementType::kInt64));
  node.graph().assume_nonnegative(size);
  return size;
}

void apply_aspect_policy(Conversion& node, std::vector<ResizedAxis>& axes) {
  const std::string policy = node.text("keep_aspect_ratio_policy", "stretch");
  if (policy == "stretch" || axes.empty()) return;
  if (policy != "not_larger" && policy != "not_smaller") invalid("no such policy: ", policy);
  const PointwiseKind extreme = policy == "not_larger" ? PointwiseKind::kMin : PointwiseKind::kMax;
  Value* scale = axes[0].scale;
  for (const ResizedAxis& resized : axes) scale = node.pointwise(extreme, {scale, resized.scale});
  for (ResizedAxis& resized : axes) {
    resized.scale = scale;
    resized.size = size_in(node, Coordinates(node, scale) * extent_of(node, resized.axis) + 0.5);
  }
}

void read_target_sizes(Conversion& node, Value* sizes, std::vector<ResizedAxis>& axes) {
  const Shape targets = node.known_sizes(sizes);
  const Shape& shape = node.input(0)->shape();
  require_equal(std::ssize(targets), std::ssize(axes), "the counts of sizes and of axes");
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const int axis = axes[i].axis;
    // Sizes that come as data most likely leave the batch and the channels of images alone.
    if (axes.size() >= 4 && axis < 2 && targets[i].as_symbol() &&
        node.scope().region().computed_sizes().is_computed(targets[i])) {
      require_equal(targets[i], shape[axis], "the sizes of a batch or of channels");
    }
    if (targets[i] == shape[axis]) continue;
    if ((-1 - targets[i]).is_nonnegative())
      invalid("a size in ", to_string(targets), " is negative");
    node.graph().assume_nonnegative(targets[i]);
    axes[i].size = targets[i];
    const Coordinates extent = extent_of(node, axis).apply(PointwiseKind::kMax, 1);
    axes[i].scale = (Coordinates(node, node.size(targets[i])) / extent).value();
  }
  apply_aspect_policy(node, axes);
}

// Exporters join the constant scales of some axes with those that they compute for the others.
Values elements_of_scales(Conversion& node, Value* scales) {
  const bool is_joined = scales->defined_by<Concat>() != nullptr && scales->rank() == 1;
  Values elements;
  for (Value* part :
       is_joined ? scales->producer()->operands() : Values{node.constant(node.known(scales))}) {
    const std::int64_t count = element_count(part->shape()).constant();
    if (count > kMostAxes) unsupported(count, " axes pass the limit of ", kMostAxes);
    part = node.reshape(node.cast(part, ElementType::kFloat64), {count});
    for (int i = 0; i < count; ++i) elements.push_back(node.reshape(node.slice(part, 0, i, 1), {}));
  }
  return elements;
}

Values given_scales(Conversion& node) {
  if (Value* scales = resize_input(node, is_legacy_resize(node) ? 1 : 2)) {
    return elements_of_scales(node, scales);
  }
  const auto scales = node.find<std::vector<float>>("scales");
  if (!scales) invalid("it has neither scales nor sizes");
  Values elements;
  for (const float scale : *scales) elements.push_back(node.scalar(ElementType::kFloat64, scale));
  return elements;
}

std::vector<ResizedAxis> resized_axes(Conversion& node) {
  const int rank = node.input(0)->rank();
  std::vector<ResizedAxis> axes;
  for (const int axis : node.axes(4, rank).value_or(axes_between(0, rank))) {
    axes.push_back({axis, node.scalar(ElementType::kFloat64, 1)});
  }
  if (Value* sizes = resize_input(node, 3)) {
    read_target_sizes(node, sizes, axes);
  } else {
    const Values scales = given_scales(node);
    require_equal(std::ssize(scales), std::ssize(axes), "the counts of scales and of axes");
    for (std::size_t i = 0; i < axes.size(); ++i) axes[i].scale = scales[i];
  }
  Value* region = resize_input(node, 1);
  if (resize_geometry(node) != "tf_crop_and_resize" || region == nullptr) return axes;
  const std::vector<double> bounds = reals_of(node.known(region));
  require_equal(std::ssize(bounds), 2 * std::ssize(axes), "the size of roi and twice the axes");
  for (std::size_t i = 0; i < axes.size(); ++i) {
    axes[i].crop_start = bounds[i];
    axes[i].crop_end = bounds[i + axes.size()];
    if (!std::isfinite(axes[i].crop_end - axes[i].crop_start)) invalid("roi is not finite");
  }
  return axes;
}

// The size is the floor of extent * scale in float32. For a scale that stands for a simple ratio,
// and is not so far below it that a whole product would be rounded down, that is a quotient.
Dim scaled_size(Conversion& node, const ResizedAxis& resized) {
  constexpr int kLargestDenominator = 1024;
  constexpr std::int64_t kExactProducts = 1 << 22;
  const Dim extent = node.input(0)->shape()[resized.axis];
  const std::optional<double> scale = scalar_of(resized.scale);
  for (int below = 1; scale && !extent.is_constant() && below <= kLargestDenominator; ++below) {
    const std::int64_t above = std::llround(*scale * below);
    const double ratio = static_cast<double>(above) / below;
    if (static_cast<float>(ratio) != *scale || *scale <= ratio * (1 - 0x1p-25)) continue;
    node.graph().assume_nonnegative(kExactProducts - extent * above);
    return floor_div(extent * above, below);
  }
  const Coordinates product = extent_of(node, resized.axis) * Coordinates(node, resized.scale);
  return size_in(node, {node, product.value(), /*in_float32=*/true});
}

// Where in the input's axis each of the `size` resized elements lies.
//
// A scale or a crop that the model states is a float32 that stands for a ratio such as 1/3. Only
// float32 arithmetic gets that ratio's whole positions back, and a hair's breadth picks another
// element where the nearest is taken. A ratio of sizes is exact in float64.
Coordinates source_positions(Conversion& node, const ResizedAxis& resized, const Dim& size) {
  const std::string geometry = resize_geometry(node);
  const bool in_float32 = node.text("mode", "nearest") == "nearest" &&
                          (!resized.size || geometry == "tf_crop_and_resize");
  const Coordinates x(node, node.iota(size), in_float32);
  const Coordinates in = x.like(extent_of(node, resized.axis));
  const Coordinates out = x.like(node.size(size));
  const Coordinates scale = x.like(resized.scale);
  const Coordinates center = (x + 0.5) / scale;
  if (geometry == "half_pixel") return center - 0.5;
  if (geometry == "half_pixel_symmetric") {
    // The standard's formula, measured from the two middles: its one quotient is exact at a tie.
    return (x - (out - 1.0) / 2.0) / scale + (in - 1.0) / 2.0;
  }
  if (geometry == "pytorch_half_pixel") return (center - 0.5).where(out.is_above(1.0), 0.0);
  if (geometry == "tf_half_pixel_for_nn") return center;
  if (geometry == "asymmetric") return x / scale;
  const Coordinates steps = (out - 1.0).apply(PointwiseKind::kMax, 1.0);
  if (geometry == "align_corners") return x * (in - 1.0) / steps;
  if (geometry != "tf_crop_and_resize") unsupported("unsupported transformation '", geometry, "'");
  const Coordinates start = x.like(resized.crop_start);
  const Coordinates end = x.like(resized.crop_end);
  return (start * (in - 1.0) + x * (end - start) * (in - 1.0) / steps)
      .where(out.is_above(1.0), (start + end) / 2.0 * (in - 1.0));
}

Coordinates nearest_places(Conversion& node, const ResizedAxis& resized, Value* positions) {
  using enum PointwiseKind;
  // A position that is whole or a half but for rounding counts as that.
  constexpr double kSlack = 1e-9;
  const Coordinates at(node, positions);
  const Coordinates down = (at + kSlack).apply(kFloor);
  const Coordinates up = (at - kSlack).apply(kCeil);
  if (is_legacy_resize(node)) return up.where(at.like(resized.scale).is_below(1.0), down);
  const std::string rounding = node.text("nearest_mode", "round_prefer_floor");
  if (rounding == "floor") return down;
  if (rounding == "ceil") return up;
  if (rounding == "round_prefer_floor") return (at - (0.5 + kSlack)).apply(kCeil);
  if (rounding == "round_prefer_ceil") return (at + (0.5 + kSlack)).apply(kFloor);
  unsupported("unsupported nearest_mode '", rounding, "'");
}

Value* indices_within(Conversion& node, const Coordinates& places, int axis) {
  using enum PointwiseKind;
  const Coordinates inside = places.apply(kMin, extent_of(node, axis) - 1.0).apply(kMax, 0.0);
  return node.cast(inside.value(), ElementType::kInt32);
}

Value* take_nearest(Conversion& node, Value* x, const ResizedAxis& resized, Value* positions) {
  const Coordinates places = nearest_places(node, resized, positions);
  return lower_take(node, x, indices_within(node, places, resized.axis), resized.axis);
}

Value* lies_outside(Conversion& node, const Coordinates& places, int axis) {
  return node.pointwise(PointwiseKind::kOr,
                        {places.is_below(0.0), places.is_above(extent_of(node, axis) - 1.0)});
}

// Keys' cubic convolution kernel.
Coordinates cubic_weights(const Coordinates& distance, double a) {
  const Coordinates far = (((distance - 5.0) * distance + 8.0) * distance - 4.0) * a;
  const Coordinates near = (distance * (a + 2) - (a + 3)) * distance * distance + 1.0;
  return far.where(distance.is_above(1.0), near).where(distance.is_below(2.0), 0.0);
}

// Antialiasing stretches the filter by the factor that the axis shrinks by.
Value* interpolate(Conversion& node, Value* x, const ResizedAxis& resized, Value* positions) {
  using enum PointwiseKind;
  const std::string mode = node.text("mode", "");
  if (mode != "linear" && mode != "cubic") unsupported("unsupported mode '", mode, "'");
  const bool is_cubic = mode == "cubic";
  const Coordinates at(node, node.insert_axis(positions, 0));  // The taps come before the elements.
  const Coordinates density =
      node.flag("antialias") ? at.like(resized.scale).apply(kMin, 1.0) : at.like(1.0);
  const Dim reach = size_in(node, (at.like(is_cubic ? 2.0 : 1.0) / density).apply(kCeil));
  const Coordinates places =
      at.apply(kFloor) + at.like(node.sub(node.iota(2 * reach, 0, 2), node.size(reach - 1)));
  const Coordinates distance = (places - at).apply(kAbs) * density;
  Coordinates weights = is_cubic ? cubic_weights(distance, node.real("cubic_coeff_a", -0.75F))
                                 : (at.like(1.0) - distance).apply(kRelu);
  if (node.flag("exclude_outside")) {
    weights = at.like(0.0).where(lies_outside(node, places, resized.axis), weights);
  }
  weights = weights / at.like(node.reduce(ReduceKind::kSum, weights.value(), {0}));

  Value* taps =
      lower_take_in_range(node, x, indices_within(node, places, resized.axis), resized.axis);
  Shape spread = places.value()->shape();
  spread.resize(taps->rank() - resized.axis, 1);
  Value* terms = node.mul(taps, node.reshape(node.cast(weights.value(), x->element()), spread));
  return node.remove_axis(node.reduce(ReduceKind::kSum, terms, {resized.axis}), resized.axis);
}

// Whether each element is simply repeated, which needs no table.
bool only_repeats(const Conversion& node, double scale) {
  if (node.text("mode", "nearest") != "nearest" || scale != std::floor(scale)) return false;
  const std::string geometry = resize_geometry(node);
  const std::string rounding =
      is_legacy_resize(node) ? "floor" : node.text("nearest_mode", "round_prefer_floor");
  return geometry == "asymmetric"
             ? rounding == "floor"
             : geometry == "half_pixel" && rounding.starts_with("round_prefer_");
}

Value* resize_axis(Conversion& node, Value* x, const ResizedAxis& resized) {
  constexpr std::int64_t kMostSize = 1 << 24;
  if (resized.size == 0) return node.slice(x, resized.axis, 0, 0);
  if (const std::optional<double> scale = scalar_of(resized.scale)) {
    if (!(*scale >= 1.0 / kMostSize && *scale <= kMostSize)) {
      invalid(*scale, " is not a possible scale");
    }
    if (only_repeats(node, *scale) && !resized.size) {
      return lower_repeat(node, x, resized.axis, static_cast<std::int64_t>(*scale));
    }
  }
  const Dim extent = x->shape()[resized.axis];
  const Dim size = resized.size ? *resized.size : scaled_size(node, resized);
  if (size == 0) return node.slice(x, resized.axis, 0, 0);
  if (const Dim count = extent == 0 ? 0 : floor_div(size, extent);
      count.is_constant() && count * extent == size && resized.size &&
      only_repeats(node, static_cast<double>(count.constant()))) {
    return lower_repeat(node, x, resized.axis, count);
  }
  for (const Dim& room : {kMostSize - extent, kMostSize - size}) {
    if ((-1 - room).is_nonnegative()) unsupported("an axis has more than ", kMostSize, " elements");
    node.graph().assume_nonnegative(room);
  }
  const Coordinates positions = source_positions(node, resized, size);
  x = node.text("mode", "nearest") == "nearest" ? take_nearest(node, x, resized, positions.value())
                                                : interpolate(node, x, resized, positions.value());
  if (resize_geometry(node) != "tf_crop_and_resize") return x;
  return node.select(
      node.along(lies_outside(node, positions, resized.axis), resized.axis, x->rank()),
      node.number(x, node.real("extrapolation_value", 0)), x);
}

// The cast that follows truncates, as ONNX Runtime does after plain linear interpolation, but
// rounding errors must not take a whole number down. The other filters round to nearest.
Value* settle_integers(Conversion& node, Value* x) {
  Value* nearest = node.unary(PointwiseKind::kRound, x);
  if (node.text("mode", "") != "linear" || node.flag("antialias")) return nearest;
  Value* distance = node.unary(PointwiseKind::kAbs, node.sub(x, nearest));
  return node.select(node.less(distance, node.number(x, 1e-5)), nearest, x);
}

Values convert_resize(Conversion& node) {
  Value* x = node.input(0);
  const bool interpolates = node.text("mode", "nearest") != "nearest";
  const bool has_integers = interpolates && !is_real(x->element());
  if (has_integers && (!is_integer(x->element()) || size_of(x->element()) > 4)) {
    unsupported("interpolating ", name_of(x->element()), " is not supported");
  }
  if (interpolates) x = has_integers ? node.cast(x, ElementType::kFloat64) : node.widened(x);
  for (const ResizedAxis& resized : resized_axes(node)) {
    if (scalar_of(resized.scale) != 1 || resized.crop_start != 0 || resized.crop_end != 1) {
      x = resize_axis(node, x, resized);
    }
  }
  return {node.cast(has_integers ? settle_integers(node, x) : x, node.input(0)->element())};
}

}  // namespace

Value* lower_repeat(Conversion& node, Value* x, int axis, const Dim& count) {
  if (count == 1) return x;
  Shape repeated = x->shape();
  repeated[axis] = repeated[axis] * count;
  Shape wide = x->shape();
  wide.insert(wide.begin() + axis + 1, count);
  return node.reshape(node.broadcast(node.insert_axis(x, axis + 1), wide), repeated);
}

OpFamily resize_ops() {
  constexpr const char* kLimit = "bool and 64-bit integers only in mode nearest";
  return {
      {"Resize", convert_resize, 4,
       "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside "
       "extrapolation_value keep_aspect_ratio_policy mode nearest_mode",
       kLimit},
      {"Upsample", convert_resize, 2, "mode scales", kLimit},
  };
}

}  // namespace fuseline
