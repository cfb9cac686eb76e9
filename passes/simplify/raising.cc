#include <array>
#include <numbers>

#include "ops/formulas.h"
#include "ops/source.h"
#include "passes/match.h"
#include "passes/simplify/simplify.h"

namespace fuseline {
namespace {

using namespace match;
using enum PointwiseKind;

// x / sqrt(mean_square + epsilon), as a quotient, a reciprocal or a power.
Pattern scaled_by_deviation(Value*& x, const Pattern& mean_square, Value*& epsilon) {
  const Pattern scalar = when([](const Value* value) { return scalar_of(value).has_value(); });
  const Pattern variance = op(kAdd, {mean_square, bind(epsilon, scalar)});
  const Pattern deviation = op(kSqrt, {variance});
  const Pattern reciprocal =
      either({op(kDiv, {number(1), deviation}), op(kPow, {variance, number(-0.5)})});
  return either({op(kDiv, {bind(x), deviation}), op(kMul, {bind(x), reciprocal})});
}

Value* raise_rms_norm(Value* root, Builder& builder, PassContext& context) {
  if (!is_real(root->element()) || (!is_pointwise(root, kDiv) && !is_pointwise(root, kMul))) {
    return nullptr;
  }
  Value* x = nullptr;
  Value* epsilon = nullptr;
  const Pattern mean_square = row_reduction(ReduceKind::kMean, op(kMul, {bind(x), bind(x)}));
  if (matches(root, scaled_by_deviation(x, mean_square, epsilon))) {
    return builder.emit(Normalize{scalar_of(epsilon).value_or(0), false}, {x});
  }
  const Pattern moved_mean = when([](const Value* value) {
    const Node* node = value->producer();
    return node != nullptr && node->operands().size() == 1 &&
           value->source()->defined_by<Reduce>() != nullptr;
  });
  if (matches(root, scaled_by_deviation(x, moved_mean, epsilon))) {
    context.remark(*root->producer(),
                   "not a LayerNorm: its statistics are not broadcast back along the last axis");
  }
  return nullptr;
}

// RMSNorm of x - mean(x) is LayerNorm of x.
Value* raise_layer_norm(Value* root, Builder& builder, PassContext& /*context*/) {
  const auto* normalize = root->defined_by<Normalize>();
  Value* x = nullptr;
  if (normalize == nullptr ||
      !matches(root->source(), op(kSub, {bind(x), row_reduction(ReduceKind::kMean, bind(x))}))) {
    return nullptr;
  }
  return builder.emit(Normalize{normalize->epsilon}, {x});
}

Value* raise_silu(Value* root, Builder& builder, PassContext& /*context*/) {
  Value* x = nullptr;
  if (!is_pointwise(root, kMul) || !matches(root, op(kMul, {bind(x), op(kSigmoid, {bind(x)})}))) {
    return nullptr;
  }
  return builder.pointwise(kSilu, {x});
}

// x * (1 + erf(x / sqrt(2))) * 0.5, with the three factors in any order.
Value* raise_gelu(Value* root, Builder& builder, PassContext& /*context*/) {
  if (!is_pointwise(root, kMul)) return nullptr;
  Value* x = nullptr;
  const Pattern scaled = either({op(kDiv, {bind(x), number(std::numbers::sqrt2)}),
                                 op(kMul, {bind(x), number(1 / std::numbers::sqrt2)})});
  const Pattern gate = op(kAdd, {op(kErf, {scaled}), number(1)});
  const auto product = [](const Pattern& a, const Pattern& b, const Pattern& c) {
    return op(kMul, {op(kMul, {a, b}), c});
  };
  if (!matches(root,
               either({product(bind(x), gate, number(0.5)), product(bind(x), number(0.5), gate),
                       product(gate, number(0.5), bind(x))}))) {
    return nullptr;
  }
  return builder.pointwise(kGelu, {x});
}

Value* raise_log_of_probability(Value* root, Builder& builder, PassContext& /*context*/) {
  return is_pointwise(root, kLog) ? log_of_probability(builder, root->source()) : nullptr;
}

}  // namespace

std::span<const Rule> raising_rules() {
  static constexpr std::array<Rule, 5> kRules = {raise_rms_norm, raise_layer_norm, raise_silu,
                                                 raise_gelu, raise_log_of_probability};
  return kRules;
}

}  // namespace fuseline
