// The two classification losses, which a language model's perplexity is computed with.
#include "ops/indexing.h"
#include "serialization/converters/converters.h"
#include "serialization/converters/lowerings.h"

namespace fuseline {
namespace {

// `scores` holds log-probabilities, with the classes along axis 1.
Value* likelihood_loss(Conversion& node, Value* scores) {
  Value* target = node.input(1);
  Value* is_ignored = nullptr;
  if (const auto ignored = node.find<std::int64_t>("ignore_index")) {
    is_ignored = node.equal(node.cast(target, ElementType::kInt64), node.size(*ignored));
  }
  const auto unless_ignored = [&](Value* x) {
    return is_ignored != nullptr ? node.select(is_ignored, node.number(x, 0), x) : x;
  };
  target = unless_ignored(target);
  Value* weight = node.optional_input(2) != nullptr
                      ? node.widened(lower_take(
                            node, node.reshape(node.input(2), {scores->shape()[1]}), target, 0))
                      : node.filled(scores->element(), target->shape(), 1);
  Value* score = node.remove_axis(node.emit(Gather{1}, {scores, node.insert_axis(target, 1)}), 1);
  Value* loss = unless_ignored(node.mul(node.unary(PointwiseKind::kNeg, score), weight));

  const std::string reduction = node.text("reduction", "mean");
  if (reduction == "none") return loss;
  const auto total = [&](Value* x) {
    return node.reshape(node.reduce(ReduceKind::kSum, x, axes_between(0, x->rank())), {});
  };
  if (reduction == "sum") return total(loss);
  if (reduction != "mean") unsupported("unsupported reduction '", reduction, "'");
  return node.div(total(loss), total(unless_ignored(weight)));
}

Values convert_loss(Conversion& node) {
  require_rank(node.input(0), 2);
  const ElementType type = node.input(0)->element();
  Value* scores = node.widened(node.input(0));
  if (node.op() == "SoftmaxCrossEntropyLoss") {
    scores = lower_softmax(node, scores, 1, /*logarithm=*/true);
  }
  return {node.cast(likelihood_loss(node, scores), type), node.cast(scores, type)};
}

}  // namespace

OpFamily loss_ops() {
  return {
      {"NegativeLogLikelihoodLoss", convert_loss, 3, "ignore_index reduction"},
      {"SoftmaxCrossEntropyLoss", convert_loss, 3, "ignore_index reduction"},
  };
}

}  // namespace fuseline
