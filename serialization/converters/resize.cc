// Resize and Upsample: along each axis in turn, a weighted sum of gathered elements. The indices
// and weights are computed at import, so the sizes of the axes that change must be known.
#include <algorithm>
#include <cmath>

#include "graph/host_tensor.h"
#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"

namespace fuseline {
namespace {

struct ResizedAxis {
  int axis;
  double scale = 1;
  std::optional<std::int64_t> size;  // Where it is given and does not follow from the scale.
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

void apply_aspect_policy(const Conversion& node, std::vector<ResizedAxis>& axes) {
  const std::string policy = node.text("keep_aspect_ratio_policy", "stretch");
  if (policy == "stretch") return;
  if (policy != "not_larger" && policy != "not_smaller") invalid("no such policy: ", policy);
  const auto [least, most] = std::ranges::minmax(axes, {}, &ResizedAxis::scale);
  for (ResizedAxis& resized : axes) {
    resized.scale = policy == "not_larger" ? least.scale : most.scale;
    const auto extent = static_cast<double>(node.input(0)->shape()[resized.axis].constant());
    resized.size = std::llround(resized.scale * extent);
  }
}

void read_target_sizes(const Conversion& node, Value* sizes, std::vector<ResizedAxis>& axes) {
  const Shape targets = node.known_sizes(sizes);
  require_equal(std::ssize(targets), std::ssize(axes), "the counts of sizes and of axes");
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Dim& extent = node.input(0)->shape()[axes[i].axis];
    if (targets[i] == extent) continue;
    axes[i].size = targets[i].constant();
    axes[i].scale =
        static_cast<double>(targets[i].constant()) / static_cast<double>(extent.constant());
  }
  apply_aspect_policy(node, axes);
}

std::vector<double> given_scales(const Conversion& node) {
  if (Value* scales = resize_input(node, is_legacy_resize(node) ? 1 : 2)) {
    return reals_of(node.known(scales));
  }
  const auto scales = node.find<std::vector<float>>("scales");
  if (!scales) invalid("it has neither scales nor sizes");
  return {scales->begin(), scales->end()};
}

std::vector<ResizedAxis> resized_axes(const Conversion& node) {
  const int rank = node.input(0)->rank();
  std::vector<ResizedAxis> axes;
  for (const int axis : node.axes(4, rank).value_or(axes_between(0, rank))) axes.push_back({axis});
  if (Value* sizes = resize_input(node, 3)) {
    read_target_sizes(node, sizes, axes);
  } else {
    const std::vector<double> scales = given_scales(node);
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
  }
  return axes;
}

// Where in an axis of size `in` the element `x` of the `out` resized ones lies.
template <class Real>
Real source_position(const std::string& geometry, const ResizedAxis& resized, Real in, Real out,
                     Real x) {
  constexpr Real kHalf = 0.5;
  const auto scale = static_cast<Real>(resized.scale);
  const Real center = (x + kHalf) / scale;
  if (geometry == "half_pixel") return center - kHalf;
  if (geometry == "half_pixel_symmetric") return center - kHalf + (in - out / scale) / 2;
  if (geometry == "pytorch_half_pixel") return out > 1 ? center - kHalf : 0;
  if (geometry == "tf_half_pixel_for_nn") return center;
  if (geometry == "asymmetric") return x / scale;
  if (geometry == "align_corners") return out > 1 ? x * (in - 1) / (out - 1) : 0;
  if (geometry != "tf_crop_and_resize") unsupported("unsupported transformation '", geometry, "'");
  const auto start = static_cast<Real>(resized.crop_start);
  const auto end = static_cast<Real>(resized.crop_end);
  if (out <= 1) return (start + end) / 2 * (in - 1);
  return start * (in - 1) + x * (end - start) * (in - 1) / (out - 1);
}

// A scale or a crop that the model states is a float32 that stands for a ratio such as 1/3. Only
// float32 arithmetic gets that ratio's whole positions back, and a hair's breadth picks another
// element where the nearest is taken. A ratio of sizes is exact in float64.
std::vector<double> source_positions(const Conversion& node, const ResizedAxis& resized, double in,
                                     double out) {
  const std::string geometry = resize_geometry(node);
  const bool in_float32 = node.text("mode", "nearest") == "nearest" &&
                          (!resized.size || geometry == "tf_crop_and_resize");
  const auto position_in = [&]<class Real>(Real x) {
    return source_position(geometry, resized, static_cast<Real>(in), static_cast<Real>(out), x);
  };
  std::vector<double> positions;
  for (std::int64_t i = 0; i < static_cast<std::int64_t>(out); ++i) {
    positions.push_back(in_float32 ? position_in(static_cast<float>(i))
                                   : position_in(static_cast<double>(i)));
    if (!std::isfinite(positions.back())) invalid("roi is not finite");
  }
  return positions;
}

std::string nearest_rounding(const Conversion& node, double scale) {
  if (is_legacy_resize(node)) return scale < 1 ? "ceil" : "floor";
  return node.text("nearest_mode", "round_prefer_floor");
}

// A position that is whole or a half but for rounding counts as that.
double nearest_index(const std::string& rounding, double position) {
  if (const double half = std::round(2 * position) / 2; std::fabs(position - half) < 1e-9) {
    position = half;
  }
  if (rounding == "floor") return std::floor(position);
  if (rounding == "ceil") return std::ceil(position);
  if (rounding == "round_prefer_floor") return std::ceil(position - 0.5);
  if (rounding == "round_prefer_ceil") return std::floor(position + 0.5);
  unsupported("unsupported nearest_mode '", rounding, "'");
}

Value* indices_within(Conversion& node, std::vector<double> places, Extents shape, double extent) {
  for (double& place : places) place = std::clamp(place, 0.0, extent - 1);
  return node.constant(tensor_of_reals(ElementType::kInt32, std::move(shape), places));
}

// Keys' cubic convolution kernel.
double cubic_weight(double distance, double a) {
  if (distance >= 2) return 0;
  if (distance > 1) return a * (((distance - 5) * distance + 8) * distance - 4);
  return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
}

// Antialiasing stretches the filter by the factor that the axis shrinks by.
Value* interpolate(Conversion& node, Value* x, const ResizedAxis& resized,
                   const std::vector<double>& positions) {
  const std::string mode = node.text("mode", "");
  if (mode != "linear" && mode != "cubic") unsupported("unsupported mode '", mode, "'");
  const bool is_cubic = mode == "cubic";
  const double a = node.real("cubic_coeff_a", -0.75F);
  const bool excludes_outside = node.flag("exclude_outside");
  const double density = node.flag("antialias") ? std::min(resized.scale, 1.0) : 1;
  const auto reach = static_cast<std::int64_t>(std::ceil((is_cubic ? 2 : 1) / density));
  const auto extent = static_cast<double>(x->shape()[resized.axis].constant());

  std::vector<double> places;
  std::vector<double> weights;
  for (const double position : positions) {
    double sum = 0;
    for (std::int64_t tap = 1 - reach; tap <= reach; ++tap) {
      const double place = places.emplace_back(std::floor(position) + static_cast<double>(tap));
      const double distance = std::fabs(place - position) * density;
      const double weight = is_cubic ? cubic_weight(distance, a) : std::max(1 - distance, 0.0);
      sum += weights.emplace_back(excludes_outside && (place < 0 || place >= extent) ? 0 : weight);
    }
    for (double& weight : std::span(weights).last(2 * reach)) weight /= sum;
  }
  const Extents table = {std::ssize(positions), 2 * reach};
  Value* taps = lower_take(node, x, indices_within(node, places, table, extent), resized.axis);
  Extents spread = table;
  spread.resize(taps->rank() - resized.axis, 1);
  Value* terms = node.mul(taps, node.constant(tensor_of_reals(x->element(), spread, weights)));
  return node.remove_axis(node.reduce(ReduceKind::kSum, terms, {resized.axis + 1}),
                          resized.axis + 1);
}

// Whether each element is simply repeated, which needs no table and so no known size.
bool only_repeats(const Conversion& node, const ResizedAxis& resized) {
  if (node.text("mode", "nearest") != "nearest" || resized.scale != std::floor(resized.scale)) {
    return false;
  }
  const std::string geometry = resize_geometry(node);
  const std::string rounding = nearest_rounding(node, resized.scale);
  return geometry == "asymmetric"
             ? rounding == "floor"
             : geometry == "half_pixel" && rounding.starts_with("round_prefer_");
}

Value* resize_axis(Conversion& node, Value* x, const ResizedAxis& resized) {
  constexpr double kMostSize = 1 << 24;
  if (!(resized.scale >= 1 / kMostSize && resized.scale <= kMostSize)) {
    invalid(resized.scale, " is not a possible scale");
  }
  if (only_repeats(node, resized)) {
    return lower_repeat(node, x, resized.axis, static_cast<std::int64_t>(resized.scale));
  }
  const auto in = static_cast<double>(x->shape()[resized.axis].constant());
  const double out = resized.size ? static_cast<double>(*resized.size)
                                  : std::floor(static_cast<float>(in * resized.scale));
  if (std::max(in, out) > kMostSize) unsupported("an axis has more than ", kMostSize, " elements");
  if (out == 0) return node.slice(x, resized.axis, 0, 0);
  std::vector<double> positions = source_positions(node, resized, in, out);
  std::vector<double> outside = positions;
  for (double& position : outside) position = position < 0 || position > in - 1 ? 1 : 0;
  if (node.text("mode", "nearest") == "nearest") {
    const std::string rounding = nearest_rounding(node, resized.scale);
    for (double& position : positions) position = nearest_index(rounding, position);
    x = lower_take(node, x, indices_within(node, positions, {std::ssize(positions)}, in),
                   resized.axis);
  } else {
    x = interpolate(node, x, resized, positions);
  }
  if (resize_geometry(node) != "tf_crop_and_resize") return x;
  Value* mask = node.constant(tensor_of_reals(ElementType::kBool, {std::ssize(outside)}, outside));
  return node.select(node.along(mask, resized.axis, x->rank()),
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
    if (resized.scale != 1 || resized.crop_start != 0 || resized.crop_end != 1) {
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
