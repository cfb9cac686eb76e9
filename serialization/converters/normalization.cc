// Softmax, and the normalisations that take their statistics from the input alone.
#include "ops/window.h"
#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"

namespace fuseline {
namespace {

// Makes the axes from `first` on into one.
Value* merge_axes_from(Conversion& node, Value* x, int first) {
  Shape shape(x->shape().begin(), x->shape().begin() + first);
  shape.push_back(size_between(x, first, x->rank()));
  return node.reshape(x, std::move(shape));
}

Value* normalize_from(Conversion& node, Value* x, int first, bool centered) {
  const Normalize op = {node.real("epsilon", 1e-5F), centered};
  return node.reshape(node.emit(op, {merge_axes_from(node, x, first)}), x->shape());
}

Values convert_layer_normalization(Conversion& node) {
  Value* x = node.input(0);
  const int axis = resolve_axis(node.integer("axis", -1), x->rank());
  Value* y = node.mul(normalize_from(node, x, axis, /*centered=*/true), node.input(1));
  if (Value* bias = node.optional_input(2)) y = node.add(y, bias);
  if (!node.wants_output(1) && !node.wants_output(2)) return {y};

  const ElementType stash = element_type_from_onnx(node.integer("stash_type", 1));
  const auto statistic = [&](ReduceKind kind) {
    return node.reduce(kind, node.widened(x), axes_between(axis, x->rank()));
  };
  Value* variance = statistic(ReduceKind::kVariance);
  Value* deviation = node.unary(
      PointwiseKind::kSqrt, node.add(variance, node.number(variance, node.real("epsilon", 1e-5F))));
  return {y, node.cast(statistic(ReduceKind::kMean), stash),
          node.cast(node.div(node.number(deviation, 1), deviation), stash)};
}

Values convert_rms_normalization(Conversion& node) {
  Value* x = node.input(0);
  Value* scale = node.input(1);
  const int axis = resolve_axis(node.integer("axis", -1), x->rank());
  Value* normal = normalize_from(node, x, axis, /*centered=*/false);
  return {node.mul(node.cast(normal, scale->element()), scale)};
}

// Applies inputs 1 and 2, a scale and a bias for each entry of axis 1.
Value* scale_channels(Conversion& node, Value* x) {
  return node.add(node.mul(x, node.along(node.input(1), 1, x->rank())),
                  node.along(node.input(2), 1, x->rank()));
}

Values convert_instance_normalization(Conversion& node) {
  require_rank(node.input(0), 3);
  return {scale_channels(node, normalize_from(node, node.input(0), 2, /*centered=*/true))};
}

// Before opset 21, the scale and the bias are for each group and not for each channel.
Values convert_group_normalization(Conversion& node) {
  Value* x = node.input(0);
  require_rank(x, 2);
  const auto groups = node.required<std::int64_t>("num_groups");
  if (groups < 1 || x->shape()[1].constant() % groups != 0) {
    invalid("the channels of ", x->type().to_string(), " do not split into ", groups, " groups");
  }
  const Dim group_size = floor_div(size_between(x, 1, x->rank()), groups);
  Value* y = normalize_from(node, node.reshape(x, {x->shape()[0], groups, group_size}), 2, true);
  if (node.opset() < 21 && element_count(node.input(1)->shape()) == groups) {
    return {node.reshape(scale_channels(node, y), x->shape())};
  }
  return {scale_channels(node, node.reshape(y, x->shape()))};
}

Values convert_mean_variance_normalization(Conversion& node) {
  Value* x = node.widened(node.input(0));
  std::vector<int> axes = node.axes(1, x->rank()).value_or(std::vector{0, 2, 3});
  if (axes.empty()) axes = axes_between(0, x->rank());
  Value* deviation = node.unary(PointwiseKind::kSqrt, node.reduce(ReduceKind::kVariance, x, axes));
  Value* y = node.div(node.sub(x, node.reduce(ReduceKind::kMean, x, axes)),
                      node.add(deviation, node.number(x, node.real("epsilon", 1e-9F))));
  return {node.cast(y, node.input(0)->element())};
}

// Where the norm is zero, so is the result.
Values convert_lp_normalization(Conversion& node) {
  Value* x = node.widened(node.input(0));
  const int axis = resolve_axis(node.integer("axis", -1), x->rank());
  const std::int64_t order = node.integer("p", 2);
  if (order != 1 && order != 2) invalid("p must be 1 or 2, got ", order);
  Value* terms = order == 1 ? node.unary(PointwiseKind::kAbs, x) : node.mul(x, x);
  Value* norm = node.reduce(ReduceKind::kSum, terms, {axis});
  if (order == 2) norm = node.unary(PointwiseKind::kSqrt, norm);
  Value* zero = node.number(x, 0);
  Value* y = node.select(node.equal(norm, zero), zero, node.div(x, norm));
  return {node.cast(y, node.input(0)->element())};
}

// The mean square of the neighbouring channels is a pooling along them.
Values convert_lrn(Conversion& node) {
  Value* x = node.widened(node.input(0));
  require_rank(x, 2);
  const auto size = node.required<std::int64_t>("size");
  if (size < 1) invalid("size must be positive, got ", size);
  const Window channels = {.size = size, .pad_before = (size - 1) / 2, .pad_after = size / 2};
  Value* squares = node.insert_axis(merge_axes_from(node, node.mul(x, x), 2), 1);
  Value* mean = node.emit(Pool{PoolKind::kPaddedMean, {channels, {}}}, {squares});
  Value* base =
      node.add(node.mul(node.reshape(mean, x->shape()), node.number(x, node.real("alpha", 1e-4F))),
               node.number(x, node.real("bias", 1)));
  Value* power =
      node.pointwise(PointwiseKind::kPow, {base, node.number(x, node.real("beta", 0.75F))});
  return {node.cast(node.div(x, power), node.input(0)->element())};
}

// Before opset 13, these work on all the axes from the given one on.
Values convert_softmax(Conversion& node) {
  Value* x = node.input(0);
  const bool is_old = node.opset() < 13;
  const int axis = resolve_axis(node.integer("axis", is_old ? 1 : -1), x->rank());
  Value* rows = is_old ? merge_axes_from(node, x, axis) : x;
  if (node.op() != "Hardmax") {
    return {node.reshape(lower_softmax(node, rows, axis, node.op() == "LogSoftmax"), x->shape())};
  }
  Value* is_first_largest = node.equal(node.iota(rows->shape()[axis], axis, rows->rank()),
                                       lower_arg_extreme(node, rows, axis, /*largest=*/true));
  return {node.reshape(node.cast(is_first_largest, x->element()), x->shape())};
}

}  // namespace

Value* lower_softmax(Conversion& node, Value* x, int axis, bool logarithm) {
  const int last = x->rank() - 1;
  return node.move_axis(node.emit(Softmax{logarithm}, {node.move_axis(x, axis, last)}), last, axis);
}

OpFamily normalization_ops() {
  return {
      {"GroupNormalization", convert_group_normalization, 3, "epsilon num_groups stash_type"},
      {"Hardmax", convert_softmax, 1, "axis"},
      {"InstanceNormalization", convert_instance_normalization, 3, "epsilon"},
      {"LayerNormalization", convert_layer_normalization, 3, "axis epsilon stash_type"},
      {"LogSoftmax", convert_softmax, 1, "axis"},
      {"LpNormalization", convert_lp_normalization, 1, "axis p"},
      {"LRN", convert_lrn, 1, "alpha beta bias size"},
      {"MeanVarianceNormalization", convert_mean_variance_normalization, 1, "axes epsilon"},
      {"RMSNormalization", convert_rms_normalization, 2, "axis epsilon stash_type"},
      {"SimplifiedLayerNormalization", convert_rms_normalization, 2, "axis epsilon stash_type",
       "no inv_std_var output"},
      {"Softmax", convert_softmax, 1, "axis"},
  };
}

}  // namespace fuseline
