#include <array>
#include <numbers>

#include "ops/contract.h"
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

// `inner`, as it is or through a Cast from a real.
Pattern perhaps_cast(const Pattern& inner) {
  return [inner](Value* value, const std::function<bool()>& rest) {
    return inner(value, rest) ||
           (value->defined_by<Cast>() != nullptr && is_real(value->source()->element()) &&
            inner(value->source(), rest));
  };
}

// x * (1 + erf(x / sqrt(2))) * 0.5, with the three factors in any order.
Value* raise_gelu(Value* root, Builder& builder, PassContext& /*context*/) {
  if (!is_pointwise(root, kMul)) return nullptr;
  Value* x = nullptr;
  const Pattern scaled =
      either({op(kDiv, {perhaps_cast(bind(x)), number(std::numbers::sqrt2)}),
              op(kMul, {perhaps_cast(bind(x)), number(1 / std::numbers::sqrt2)})});
  const Pattern gate = op(kAdd, {op(kErf, {perhaps_cast(scaled)}), number(1)});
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

// A long sum of products, whose factors are each broadcast along an axis that the other has.
Value* raise_matmul(Value* root, Builder& builder, PassContext& /*context*/) {
  constexpr std::int64_t kFewestTerms = 64;  // A shorter sum is as fast in a loop.
  const auto* sum = root->defined_by<Reduce>();
  if (sum == nullptr || sum->kind != ReduceKind::kSum || !is_real(root->element()) ||
      !is_pointwise(root->source(), kMul) || !root->source()->has_one_use() || root->rank() > 26) {
    return nullptr;
  }
  const Values& factors = root->source()->producer()->operands();
  Contract op;
  Shape shapes[2];
  for (int axis = 0; axis < root->rank(); ++axis) {
    const char letter = static_cast<char>('a' + axis);
    const Dim extents[] = {factors[0]->shape()[axis], factors[1]->shape()[axis]};
    if (root->shape()[axis] != 1) {
      op.result += letter;
    } else if (extents[0] != extents[1]) {
      return nullptr;
    }
    for (const int side : {0, 1}) {
      if (extents[side] == 1) continue;
      (side == 0 ? op.lhs : op.rhs) += letter;
      shapes[side].push_back(extents[side]);
    }
  }
  Dim terms = 1;
  for (const int axis : sum->axes) terms = terms * factors[0]->shape()[axis];
  if (op.lhs_free().empty() || op.rhs_free().empty() ||
      (terms.is_constant() && terms.constant() < kFewestTerms)) {
    return nullptr;
  }
  return builder.reshape(builder.emit(op, {builder.reshape(factors[0], shapes[0]),
                                           builder.reshape(factors[1], shapes[1])}),
                         root->shape());
}

Value* raise_log_of_probability(Value* root, Builder& builder, PassContext& /*context*/) {
  return is_pointwise(root, kLog) ? log_of_probability(builder, root->source()) : nullptr;
}

}  // namespace

std::span<const Rule> raising_rules() {
  static constexpr std::array<Rule, 6> kRules = {raise_matmul,     raise_rms_norm,
                                                 raise_layer_norm, raise_silu,
                                                 raise_gelu,       raise_log_of_probability};
  return kRules;
}

}  // namespace fuseline
