#include "ops/fused/loop_body.h"

#include <algorithm>

#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/pointwise.h"
#include "ops/reduction.h"
#include "ops/source.h"

namespace fuseline {

bool is_stack(const Node& node) {
  const auto* concat = node.as<Concat>();
  return concat != nullptr && concat->axis == node.result()->rank() - 1 &&
         std::ranges::all_of(node.operands(),
                             [](const Value* part) { return part->shape().back() == 1; });
}

std::optional<std::vector<int>> reduced_axes(const Node& node) {
  if (const auto* reduce = node.as<Reduce>()) return reduce->axes;
  if (node.as<Normalize>() == nullptr && node.as<Softmax>() == nullptr) return std::nullopt;
  return std::vector{node.operand(0)->rank() - 1};
}

bool is_loop_op(const Node& node) {
  return is_elementwise(node) || only_moves(node) || node.as<Iota>() != nullptr ||
         node.as<SizeValue>() != nullptr || reduced_axes(node).has_value();
}

bool gathers_from(const Node& node, const Value* value) {
  return node.as<Gather>() != nullptr && node.operand(0) == value;
}

}  // namespace fuseline
