// BatchNormalization as reductions and pointwise ops, which the general passes fold and fuse.
#include "serialization/converters/converters.h"

namespace fuseline {
namespace {

// Before opset 14 a node trains if it has outputs beyond the first.
bool is_training_batch_norm(const Conversion& node) {
  bool wants_statistics = false;
  for (int i = 1; i < node.output_count(); ++i) wants_statistics |= node.wants_output(i);
  if (node.opset() < 14) return wants_statistics;
  const bool trains = node.flag("training_mode");
  if (wants_statistics && !trains) {
    invalid("the running statistics are outputs only if training_mode is 1");
  }
  return trains;
}

Values convert_batch_normalization(Conversion& node) {
  Value* input = node.input(0);
  require_real(input->type());
  require_axis(0, input->rank());
  const ElementType type = is_half(input->element()) ? ElementType::kFloat32 : input->element();
  const auto number = [&](double value) { return node.scalar(type, value); };

  // With spatial=0, an attribute of old opsets, each place has statistics of its own.
  const bool is_spatial = node.flag("spatial", true);
  Shape statistics = input->shape();
  std::vector<int> axes;
  for (int axis = 0; axis < input->rank(); ++axis) {
    if (axis == 1 || (axis > 1 && !is_spatial)) continue;
    statistics[axis] = 1;
    axes.push_back(axis);
  }
  const auto parameter = [&](int index) {
    Value* value = node.input(index);
    require_real(value->type());
    require_equal(element_count(value->shape()), element_count(statistics),
                  "the sizes of a parameter and of the channel axis");
    return node.reshape(node.cast(value, type), statistics);
  };

  Value* x = node.cast(input, type);
  const bool trains = is_training_batch_norm(node);
  Value* mean = trains ? node.reduce(ReduceKind::kMean, x, axes) : parameter(3);
  Value* variance = trains ? node.reduce(ReduceKind::kVariance, x, axes) : parameter(4);
  Value* deviation =
      node.unary(PointwiseKind::kSqrt, node.add(variance, number(node.real("epsilon", 1e-5F))));
  // Centring comes first, so that a large mean cancels exactly.
  Value* y = node.add(node.mul(node.sub(x, mean), node.div(parameter(1), deviation)), parameter(2));
  y = node.cast(y, input->element());
  if (!trains) return {y};

  const double momentum = node.real("momentum", 0.9F);
  const auto like_input = [&](int index, Value* value) {
    return node.reshape(node.cast(value, node.input(index)->element()), node.input(index)->shape());
  };
  const auto running = [&](int index, Value* current) {
    return like_input(index, node.add(node.mul(parameter(index), number(momentum)),
                                      node.mul(current, number(1 - momentum))));
  };
  return {y, running(3, mean), running(4, variance), like_input(3, mean), like_input(4, variance)};
}

}  // namespace

OpFamily batch_norm_ops() {
  return {{"BatchNormalization", convert_batch_normalization, 5,
           "consumed_inputs epsilon is_test momentum spatial training_mode"}};
}

}  // namespace fuseline
