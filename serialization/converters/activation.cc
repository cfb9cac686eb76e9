// Activations, and other functions that are formulas over the pointwise ops.
#include <numbers>

#include "ops/formulas.h"
#include "serialization/converters/converters.h"

namespace fuseline {
namespace {

using enum PointwiseKind;

template <auto kFormula>
Values convert_formula(Conversion& node) {
  Value* x = node.input(0);
  return {node.cast(kFormula(node, node.widened(x)), x->element())};
}

Value* times(Conversion& node, Value* x, double factor) {
  return factor == 1 ? x : node.mul(x, node.number(x, factor));
}

Value* plus(Conversion& node, Value* x, double term) { return node.add(x, node.number(x, term)); }

Value* where_negative(Conversion& node, Value* x, Value* replacement) {
  return node.select(node.less(x, node.number(x, 0)), replacement, x);
}

Value* exponential_unit(Conversion& node, Value* x, Value* exponent, double alpha) {
  return where_negative(node, x, times(node, plus(node, node.unary(kExp, exponent), -1), alpha));
}

Value* elu_formula(Conversion& node, Value* x) {
  return exponential_unit(node, x, x, node.real("alpha", 1));
}

Value* celu_formula(Conversion& node, Value* x) {
  const double alpha = node.real("alpha", 1);
  return exponential_unit(node, x, times(node, x, 1 / alpha), alpha);
}

Value* selu_formula(Conversion& node, Value* x) {
  return times(node, exponential_unit(node, x, x, node.real("alpha", 1.67326319F)),
               node.real("gamma", 1.05070102F));
}

Value* leaky_relu_formula(Conversion& node, Value* x) {
  return where_negative(node, x, times(node, x, node.real("alpha", 0.01F)));
}

Value* thresholded_relu_formula(Conversion& node, Value* x) {
  return node.select(node.less(node.number(x, node.real("alpha", 1)), x), x, node.number(x, 0));
}

Value* hard_sigmoid_formula(Conversion& node, Value* x) {
  Value* line = plus(node, times(node, x, node.real("alpha", 0.2F)), node.real("beta", 0.5F));
  return node.clamp(line, 0, 1);
}

Value* hard_swish_formula(Conversion& node, Value* x) {
  return node.mul(x, node.clamp(plus(node, times(node, x, 1.0 / 6), 0.5), 0, 1));
}

Value* softsign_formula(Conversion& node, Value* x) {
  return node.div(x, plus(node, node.unary(kAbs, x), 1));
}

Value* mish_formula(Conversion& node, Value* x) {
  return node.mul(x, node.unary(kTanh, node.unary(kSoftplus, x)));
}

Value* shrink_formula(Conversion& node, Value* x) {
  if (!is_real(x->element())) x = node.cast(x, ElementType::kFloat64);
  const double bias = node.real("bias", 0);
  const double threshold = node.real("lambd", 0.5F);
  Value* above =
      node.select(node.less(node.number(x, threshold), x), plus(node, x, -bias), node.number(x, 0));
  return node.select(node.less(x, node.number(x, -threshold)), plus(node, x, bias), above);
}

Value* tanh_gelu_formula(Conversion& node, Value* x) {
  constexpr double kSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  Value* cubic = node.mul(x, plus(node, times(node, node.mul(x, x), 0.044715 * kSlope), kSlope));
  return node.mul(times(node, x, 0.5), plus(node, node.unary(kTanh, cubic), 1));
}

Value* swish_formula(Conversion& node, Value* x) {
  return node.mul(x, node.unary(kSigmoid, times(node, x, node.real("alpha", 1))));
}

Values convert_gelu(Conversion& node) {
  const std::string approximation = node.text("approximate", "none");
  if (approximation == "tanh") return convert_formula<tanh_gelu_formula>(node);
  if (approximation != "none") unsupported("unsupported approximate '", approximation, "'");
  return {node.unary(kGelu, node.input(0))};
}

Values convert_swish(Conversion& node) {
  if (node.real("alpha", 1) != 1) return convert_formula<swish_formula>(node);
  return {node.unary(kSilu, node.input(0))};
}

template <Converter kGate>
Values convert_gated(Conversion& node) {
  return {node.mul(kGate(node)[0], node.input(1))};
}

// Before opset 7, a vector of slopes has one for each channel.
Values convert_prelu(Conversion& node) {
  Value* x = node.input(0);
  Value* slope = node.input(1);
  if (node.opset() < 7 && slope->rank() == 1 && x->rank() > 1) {
    slope = node.along(slope, 1, x->rank());
  }
  return {where_negative(node, x, node.mul(x, slope))};
}

}  // namespace

OpFamily activation_ops() {
  return {
      {"Celu", convert_formula<celu_formula>, 1, "alpha"},
      {"Elu", convert_formula<elu_formula>, 1, "alpha"},
      {"Expm1", convert_formula<build_expm1>},
      {"GeGLU", convert_gated<convert_gelu>, 2, "approximate"},
      {"Gelu", convert_gelu, 1, "approximate"},
      {"HardSigmoid", convert_formula<hard_sigmoid_formula>, 1, "alpha beta"},
      {"HardSwish", convert_formula<hard_swish_formula>},
      {"LeakyRelu", convert_formula<leaky_relu_formula>, 1, "alpha"},
      {"Log1p", convert_formula<build_log1p>},
      {"Mish", convert_formula<mish_formula>},
      {"PRelu", convert_prelu, 2},
      {"Selu", convert_formula<selu_formula>, 1, "alpha gamma"},
      {"Shrink", convert_formula<shrink_formula>, 1, "bias lambd"},
      {"Softsign", convert_formula<softsign_formula>},
      {"SwiGLU", convert_gated<convert_swish>, 2, "alpha"},
      {"Swish", convert_swish, 1, "alpha"},
      {"ThresholdedRelu", convert_formula<thresholded_relu_formula>, 1, "alpha"},
  };
}

}  // namespace fuseline
