#include "ops/formulas.h"

#include "ops/indexing.h"
#include "ops/movement.h"

namespace fuseline {
namespace {

// `near` uses an identity that never adds 1 to a small number.
Value* select_near_zero(Builder& builder, Value* x, Value* near, Value* far) {
  using enum PointwiseKind;
  Value* is_near =
      builder.pointwise(kLess, {builder.pointwise(kAbs, {x}), builder.scalar(x->element(), 0.5)});
  return builder.pointwise(kSelect, {is_near, near, far});
}

}  // namespace

Value* build_expm1(Builder& builder, Value* x) {
  using enum PointwiseKind;
  const auto number = [&](double value) { return builder.scalar(x->element(), value); };
  Value* half = builder.mul(x, number(0.5));
  Value* near = builder.mul(builder.mul(builder.pointwise(kSinh, {half}), number(2)),
                            builder.pointwise(kExp, {half}));
  return select_near_zero(builder, x, near, builder.add(builder.pointwise(kExp, {x}), number(-1)));
}

Value* build_log1p(Builder& builder, Value* x) {
  using enum PointwiseKind;
  const auto number = [&](double value) { return builder.scalar(x->element(), value); };
  Value* ratio = builder.div(x, builder.add(x, number(2)));
  Value* near = builder.mul(builder.pointwise(kAtanh, {ratio}), number(2));
  return select_near_zero(builder, x, near, builder.pointwise(kLog, {builder.add(x, number(1))}));
}

Value* log_of_probability(Builder& builder, Value* x, int most_moves) {
  using enum PointwiseKind;
  const Node* node = x->producer();
  if (node == nullptr) return nullptr;
  if (const auto* softmax = node->as<Softmax>(); softmax != nullptr && !softmax->logarithm) {
    return builder.emit(Softmax{.logarithm = true}, {x->source()});
  }
  if (is_pointwise(x, kSigmoid)) {
    Value* negated = builder.pointwise(kNeg, {x->source()});
    return builder.pointwise(kNeg, {builder.pointwise(kSoftplus, {negated})});
  }
  const bool picks_elements =
      (only_moves(*node) && node->operands().size() == 1) || node->as<Gather>() != nullptr;
  if (most_moves == 0 || !picks_elements) return nullptr;
  Values operands = node->operands();
  operands[0] = log_of_probability(builder, operands[0], most_moves - 1);
  return operands[0] != nullptr ? builder.emit(node->op(), operands) : nullptr;
}

}  // namespace fuseline
