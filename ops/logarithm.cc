#include "ops/logarithm.h"

#include "ops/indexing.h"
#include "ops/movement.h"

namespace fuseline {
namespace {

bool only_picks_elements(const Node& node) {
  return node.as<Reshape>() != nullptr || node.as<Transpose>() != nullptr ||
         node.as<Slice>() != nullptr || node.as<Gather>() != nullptr;
}

Value* log_through_moves(Builder& builder, Value* x, int most_moves) {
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
  if (most_moves == 0 || !only_picks_elements(*node)) return nullptr;
  Values operands = node->operands();
  operands[0] = log_through_moves(builder, operands[0], most_moves - 1);
  return operands[0] != nullptr ? builder.emit(node->op(), operands) : nullptr;
}

}  // namespace

Value* log_of_probability(Builder& builder, Value* x) {
  constexpr int kMostMoves = 8;
  return log_through_moves(builder, x, kMostMoves);
}

}  // namespace fuseline
