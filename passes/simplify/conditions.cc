#include <algorithm>
#include <array>

#include "graph/host_tensor.h"
#include "ops/movement.h"
#include "ops/source.h"
#include "passes/simplify/simplify.h"

namespace fuseline {
namespace {

// No element of a value lies outside these.
struct IndexBounds {
  Dim least;
  Dim most;
};

std::optional<IndexBounds> bounds_of_index(const Value* value, int depth = 0) {
  constexpr int kDeepest = 6;
  constexpr double kLargestOffset = 0x1p31;  // Sums of sizes and of these cannot overflow.
  const Node* node = value->producer();
  if (node == nullptr || value->element() != ElementType::kInt64 || depth == kDeepest) {
    return std::nullopt;
  }
  if (const auto* iota = node->as<Iota>()) return {{0, iota->size - 1}};
  if (const auto* size = node->as<SizeValue>()) return {{size->size, size->size}};
  if (const auto number = scalar_of(value); number && std::abs(*number) < kLargestOffset) {
    return {{static_cast<std::int64_t>(*number), static_cast<std::int64_t>(*number)}};
  }
  if (only_moves(*node) && node->operands().size() == 1) {
    return bounds_of_index(value->source(), depth + 1);
  }
  if (!is_pointwise(value, PointwiseKind::kAdd)) return std::nullopt;
  const auto a = bounds_of_index(value->source(0), depth + 1);
  const auto b = bounds_of_index(value->source(1), depth + 1);
  if (!a || !b) return std::nullopt;
  return {{a->least + b->least, a->most + b->most}};
}

// What a condition is throughout, if that is known.
std::optional<bool> known_truth(const Value* condition) {
  if (const Tensor* values = constant_of(condition); values != nullptr && values->size() > 0) {
    for (std::int64_t i = 1; i < values->size(); ++i) {
      if (integer_at(*values, i) != integer_at(*values, 0)) return std::nullopt;
    }
    return integer_at(*values, 0) != 0;
  }
  const bool is_strict = is_pointwise(condition, PointwiseKind::kLess);
  if (!is_strict && !is_pointwise(condition, PointwiseKind::kLessOrEqual)) return std::nullopt;
  const auto left = bounds_of_index(condition->source(0));
  const auto right = bounds_of_index(condition->source(1));
  if (!left || !right) return std::nullopt;
  if ((right->least - left->most - (is_strict ? 1 : 0)).is_nonnegative()) return true;
  if ((left->least - right->most - (is_strict ? 0 : 1)).is_nonnegative()) return false;
  return std::nullopt;
}

// Frameworks give a mask its shape with conditions such as `position >= 0`.
Value* drop_known_condition(Value* root, Builder& builder, PassContext& /*context*/) {
  using enum PointwiseKind;
  const auto whole = [&](Value* part) { return builder.broadcast(part, root->shape()); };
  if (is_pointwise(root, kSelect)) {
    const std::optional<bool> truth = known_truth(root->source(0));
    return truth ? whole(root->source(*truth ? 1 : 2)) : nullptr;
  }
  const bool is_and = is_pointwise(root, kAnd);
  if (root->element() != ElementType::kBool || (!is_and && !is_pointwise(root, kOr))) {
    return nullptr;
  }
  for (const int side : {0, 1}) {
    if (known_truth(root->source(side)) == is_and) return whole(root->source(1 - side));
  }
  return nullptr;
}

}  // namespace

std::span<const Rule> condition_rules() {
  static constexpr std::array<Rule, 1> kRules = {drop_known_condition};
  return kRules;
}

}  // namespace fuseline
