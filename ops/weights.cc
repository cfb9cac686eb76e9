#include "ops/weights.h"

#include <algorithm>
#include <numbers>

#include "ops/contract.h"
#include "ops/movement.h"
#include "ops/source.h"

namespace fuseline {
namespace {

bool is_weight_formula(const Node& node) {
  if (const auto* slice = node.as<Slice>()) return slice->start.is_constant();
  if (const auto* reduce = node.as<Reduce>()) {
    return is_real(node.result()->element()) &&
           (reduce->kind == ReduceKind::kSum || reduce->kind == ReduceKind::kMax);
  }
  if (is_row_matmul(node)) return node.result()->rank() == 1 && is_real(node.result()->element());
  return is_elementwise(node) || only_moves(node);
}

// `budget` counts the nodes that the walk may still visit.
bool is_weight_within(const Value* value, int& budget) {
  const Node* node = value->producer();
  if (node == nullptr) return value->is_weight_input();
  if (node->as<Constant>() != nullptr) return true;
  if (--budget < 0 || !is_static(value->shape()) || !is_weight_formula(*node)) return false;
  return element_count(value->shape()) != 0 &&
         std::ranges::all_of(node->operands(), [&](const Value* operand) {
           return is_weight_within(operand, budget);
         });
}

void append_formula(const Value* value, std::vector<Node*>& nodes) {
  Node* node = value->producer();
  if (node == nullptr || node->as<Constant>() != nullptr || std::ranges::count(nodes, node) > 0) {
    return;
  }
  for (const Value* operand : node->operands()) append_formula(operand, nodes);
  nodes.push_back(node);
}

}  // namespace

bool is_weight(const Value* value, int most_ops) { return is_weight_within(value, most_ops); }

bool is_live_weight(const Value* value) {
  return constant_of(value) == nullptr && is_weight(value);
}

bool is_channel_weight(const Value* value) {
  return value->rank() > 0 && is_weight(value) &&
         element_count(value->shape()) == value->shape().back();
}

std::vector<Node*> live_weight_nodes(const Values& values) {
  std::vector<Node*> nodes;
  for (const Value* value : values) {
    if (is_weight(value)) append_formula(value, nodes);
  }
  return nodes;
}

Value* float16_scales(Builder& builder, Value* peaks) {
  using enum PointwiseKind;
  const auto number = [&](double value) { return builder.scalar(ElementType::kFloat32, value); };
  Value* bounded = builder.pointwise(
      kMin, {builder.pointwise(kMax, {peaks, number(0x1p-100)}), number(0x1p127)});
  Value* exponent = builder.pointwise(
      kFloor, {builder.mul(builder.pointwise(kLog, {bounded}), number(std::numbers::log2e))});
  return builder.pointwise(kPow, {number(2), builder.sub(number(14), exponent)});
}

Value* peaks_along(Builder& builder, Value* x, int axis) {
  return builder.reduce(ReduceKind::kMax, builder.pointwise(PointwiseKind::kAbs, {x}), {axis});
}

}  // namespace fuseline
