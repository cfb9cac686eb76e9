#include <algorithm>
#include <numbers>

#include "ops/fused/fusion.h"
#include "ops/fused/scaled.h"
#include "ops/weights.h"
#include "passes/outline.h"
#include "passes/passes.h"
#include "passes/projection/body.h"

namespace fuseline {
namespace {

// `value` times the channel weight `by` at no cost for each element, or null. That takes a factor
// which is a channel weight already, with at most a bias added after it.
Value* with_factor_merged(Builder& builder, const Value* value, Value* by) {
  const auto merged = [&](Value* weight) -> Value* {
    Value* both = is_channel_weight(weight) ? builder.mul(weight, by) : nullptr;
    return both != nullptr && is_weight(both) ? both : nullptr;
  };
  const bool is_sum = is_pointwise(value, PointwiseKind::kAdd);
  if (!value->has_one_use() || (!is_sum && !is_pointwise(value, PointwiseKind::kMul))) {
    return nullptr;
  }
  for (const int side : {0, 1}) {
    Value* rest = value->source(side);
    Value* other = value->source(1 - side);
    Value* weight = merged(other);
    if (!is_sum && weight != nullptr) return builder.mul(rest, weight);
    if (is_sum && weight == nullptr) continue;
    if (Value* scaled = with_factor_merged(builder, rest, by)) {
      return is_sum ? builder.add(scaled, weight) : builder.mul(scaled, other);
    }
  }
  return nullptr;
}

// The same for a sum with a bias alone, whose addition becomes a multiply-add in float32.
Value* with_factor_in_bias(Builder& builder, const Value* value, Value* by) {
  if (value->defined_by<Cast>() != nullptr && value->has_one_use() &&
      value->element() == ElementType::kFloat32) {
    value = value->source();
  }
  if (!value->has_one_use() || !is_pointwise(value, PointwiseKind::kAdd) ||
      !is_channel_weight(value->source(1))) {
    return nullptr;
  }
  const auto scaled = [&](int side) {
    return builder.mul(builder.cast(value->source(side), ElementType::kFloat32), by);
  };
  Value* bias = scaled(1);
  return is_weight(bias) ? builder.add(scaled(0), bias) : nullptr;
}

bool narrows(const Node* node) {
  if (const auto* op = node->as<ScaleToHalf>()) return op->least == ScaledContract::kLeastExponent;
  return node->as<Cast>() != nullptr && node->result()->is_output() &&
         node->operand(0)->element() == ElementType::kFloat32;
}

// The scale of a value that is stored joins that of its matmul's columns.
void fold_into_stored(Graph& body, const Node& node) {
  if (!narrows(&node)) return;
  Value* scaled = node.operand(0);
  if (!is_pointwise(scaled, PointwiseKind::kMul) || !is_channel_weight(scaled->source(1))) return;
  Builder builder(body, node.name());
  if (Value* merged = with_factor_merged(builder, scaled->source(0), scaled->source(1))) {
    body.replace_uses(scaled, merged);
  }
}

// The hardware's exponential is a power of two; see `binary_logit`.
void fold_into_logit(Graph& body, Node& node) {
  Value* gate = node.result(0);
  if (!is_pointwise(gate, PointwiseKind::kSigmoid) || is_per_row(gate) || is_weight(gate)) return;
  Builder builder(body, node.name());
  Value* by = builder.scalar(ElementType::kFloat32, std::numbers::log2e);
  Value* logit = gate->element() == ElementType::kFloat32
                     ? with_factor_merged(builder, gate->source(), by)
                     : nullptr;
  if (logit == nullptr) logit = with_factor_in_bias(builder, gate->source(), by);
  if (logit == nullptr) return;
  logit = builder.mul(logit, builder.scalar(ElementType::kFloat32, std::numbers::ln2));
  body.set_operand(&node, 0, builder.cast(logit, gate->element()));
}

bool may_fold(const Node* node) {
  return narrows(node) || is_pointwise(node->result(0), PointwiseKind::kSigmoid);
}

}  // namespace

void fold_factors(Graph& graph, PassContext& /*context*/) {
  for (const Node* fusion : std::vector(graph.nodes())) {
    const Graph* original = fusion_body(*fusion, kProjectionFusion);
    if (original == nullptr || std::ranges::none_of(original->nodes(), may_fold)) continue;
    Graph body = original->clone();
    for (Node* node : std::vector(body.nodes())) fold_into_stored(body, *node);
    body.tidy();
    for (Node* node : std::vector(body.nodes())) fold_into_logit(body, *node);
    body.tidy();
    replace_body(graph, *fusion, std::move(body));
  }
}

}  // namespace fuseline
