#include "passes/projection/stages.h"

#include <algorithm>

#include "ops/pointwise.h"
#include "ops/source.h"
#include "passes/projection_body.h"

namespace fuseline {
namespace {

bool is_fusable_type(ElementType type) { return type == ElementType::kFloat32 || is_half(type); }

// A value that is narrowed and at once widened again is meant to be stored between the two.
bool undoes_narrowing(const Node& node) {
  return node.as<Cast>() != nullptr && node.operand(0)->defined_by<Cast>() != nullptr &&
         size_of(node.result()->element()) > size_of(node.operand(0)->element());
}

}  // namespace

std::optional<std::string> projection_obstacle(const Node& product, const Target& target) {
  // Each block reads all of the weights, which pays only over many rows. Past these sizes a
  // library's tiling is faster: later for pair tensors, whose rows grow as a square.
  const std::int64_t most_weights = product.operand(0)->rank() >= 4 ? 768 * 768 : 256 * 1024;
  constexpr std::int64_t kFewestRows = 16;

  const Tensor* weight = constant_of(product.operand(1));
  if (weight == nullptr) return "the weight is not constant";
  if (!is_fusable_type(weight->type())) {
    return absl::StrCat("its type is ", name_of(weight->type()));
  }
  const std::int64_t depth = weight->shape()[0];
  const std::int64_t width = weight->shape()[1];
  const Shape& shape = product.operand(0)->shape();
  const Dim rows = element_count(std::span(shape).first(shape.size() - 1));
  if (depth < 2 || width < 2 || (rows.is_constant() && rows.constant() < kFewestRows)) {
    return "the product is too small to gain";
  }
  if (target.device == Device::kCpu) return std::nullopt;
  if (depth % kProjectionWidthStep != 0 || width % kProjectionWidthStep != 0) {
    return absl::StrCat("the weight ", to_string(weight->shape()), " is not in multiples of ",
                        kProjectionWidthStep);
  }
  if (depth > kMostOperandWidth || weight->size() > most_weights) {
    return absl::StrCat("the weight ", to_string(weight->shape()),
                        " is too large to pass through every block");
  }
  return std::nullopt;
}

bool is_fusable_projection(const Node& product, const Target& target) {
  return !projection_obstacle(product, target) &&
         (target.device == Device::kCpu || is_half(product.operand(0)->element()));
}

bool has_fusable_types(const Node& node) {
  const auto fits = [](const Value* value) {
    return is_per_row(value) || is_fusable_type(value->element());
  };
  return fits(node.result()) && std::ranges::all_of(node.operands(), fits);
}

bool is_pairwise_contraction(const Node& node) {
  const auto* op = node.as<Contract>();
  if (op == nullptr || op->result.size() < 3 || op->summed().size() != 1 ||
      !node.result()->shape().back().is_constant()) {
    return false;
  }
  const auto outside_plane = [](std::string letters) {
    return letters.size() < 3 ? "" : letters.erase(letters.size() - 3, 2);
  };
  const std::string batch = op->batch();
  return outside_plane(op->lhs) == batch && outside_plane(op->rhs) == batch &&
         outside_plane(op->result) == batch;
}

Stages::Stages(const Graph& graph, const Target& target, Predicate is_fused) {
  constexpr int kDeepestEpilogue = 32;
  for (const Value* input : graph.inputs()) places_[input] = {};
  for (const Node* node : graph.nodes()) {
    Place place;
    for (const Value* operand : node->operands()) place.stage = std::max(place.stage, of(operand));
    for (const Value* operand : node->operands()) {
      if (of(operand) == place.stage) {
        place.depth = std::max(place.depth, places_.at(operand).depth + 1);
      }
    }
    if (is_row_product(*node) && is_fused(*node, target)) {
      place = {(place.stage + 1) | 1, 0};
    } else if (place.depth > kDeepestEpilogue || !continues_epilogue(*node, place.stage)) {
      place = {place.stage + place.stage % 2, 0};
    }
    for (const Value* result : node->results()) places_[result] = place;
  }
}

int Stages::of(const Value* value) const { return places_.at(value).stage; }

bool Stages::continues_epilogue(const Node& node, int stage) const {
  return is_elementwise(node) && has_fusable_types(node) && !undoes_narrowing(node) &&
         std::ranges::all_of(node.operands(), [&](const Value* operand) {
           return of(operand) != stage || operand->shape() == node.result()->shape();
         });
}

}  // namespace fuseline
