#include "backends/cpu/lowering.h"

#include <algorithm>

#include "backends/cpu/loop_schedule.h"
#include "backends/cpu/subgraph.h"
#include "ops/contract.h"
#include "ops/fusion.h"

namespace fuseline::cpu {
namespace {

using Lowerer = Lowering (*)(const Node&, int);

Lowerer float32_lowerer(const Node& node) {
  if (node.as<Contract>() != nullptr) return lower_contract;
  if (node.as<Normalize>() != nullptr || node.as<Softmax>() != nullptr) return lower_row_op;
  return nullptr;
}

// Leaves to the reference the sizes at which an operand has no elements.
Lowering unless_empty(const Node& node, Lowering lowering) {
  if (!lowering) return {};
  return [&node, lowering = std::move(lowering)](const Sizes& sizes) {
    const auto is_empty = [&](const Value* value) {
      return element_count(evaluate(value->shape(), sizes)) == 0;
    };
    return std::ranges::any_of(node.operands(), is_empty) ? Step() : lowering(sizes);
  };
}

Lowering lower_fusion(const Node& node, int threads) {
  const auto fits = [](const Node* member) { return fits_loop(*member); };
  if (std::ranges::all_of(node.as<Fusion>()->body->nodes(), fits)) {
    return lower_loops(node, threads);
  }
  return lower_graph(graph_of(node), threads);
}

}  // namespace

Lowering lower(const Node& node, int threads) {
  if (fits_loop(node)) return lower_loops(node, threads);
  if (node.as<Fusion>() != nullptr) return lower_fusion(node, threads);
  if (const Lowerer lowerer = float32_lowerer(node)) {
    const ElementType type = node.operand(0)->element();
    if (type == ElementType::kFloat32 && node.result()->element() == type) {
      return unless_empty(node, lowerer(node, threads));
    }
    if (is_half(type) || type == ElementType::kFloat32) {
      return lower_graph(widened_graph_of(node), threads);
    }
  }
  return {};
}

}  // namespace fuseline::cpu
