#include <algorithm>
#include <array>

#include "ops/contract.h"
#include "passes/passes.h"
#include "passes/rewrite.h"

namespace fuseline {
namespace {

constexpr std::int64_t kShortestSplitSum = 1 << 14;
constexpr std::int64_t kMostSplitResults = 1 << 17;

// The most parts that leave each long enough, and aligned.
std::int64_t parts_of_sum(std::int64_t depth) {
  std::int64_t parts = 64;
  while (parts > 1 && (depth % (4 * parts) != 0 || depth / parts < 512)) --parts;
  return parts;
}

Value* split_long_sum(Value* root, Builder& builder, PassContext& /*context*/) {
  const auto* whole = root->defined_by<Contract>();
  if (whole == nullptr || whole->summed().size() != 1 || !is_static(root->shape()) ||
      root->element() != ElementType::kFloat32 || root->source()->element() != root->element()) {
    return nullptr;
  }
  const char summed = whole->summed()[0];
  const auto extent = [&](char letter) { return root->shape()[whole->result.find(letter)]; };
  const auto is_spread = [&](const std::string& letters) {
    return std::ranges::any_of(letters, [&](char letter) { return extent(letter) != 1; });
  };
  const Dim depth = root->source()->shape()[whole->lhs.find(summed)];
  if (!depth.is_constant() || depth.constant() < kShortestSplitSum ||
      element_count(root->shape()).constant() > kMostSplitResults || is_spread(whole->batch()) ||
      !is_spread(whole->lhs_free()) || !is_spread(whole->rhs_free())) {
    return nullptr;
  }
  const std::int64_t parts = parts_of_sum(depth.constant());
  if (parts == 1) return nullptr;

  char part = 'a';
  while ((whole->lhs + whole->rhs).find(part) != std::string::npos) ++part;
  Contract op = *whole;
  op.result.insert(0, 1, part);
  const auto in_parts = [&](Value* x, std::string& letters) {
    const std::size_t axis = letters.find(summed);
    letters.insert(axis, 1, part);
    Shape shape = x->shape();
    shape[axis] = depth.constant() / parts;
    shape.insert(shape.begin() + axis, parts);
    return builder.reshape(x, shape);
  };
  const Values operands = {in_parts(root->source(0), op.lhs), in_parts(root->source(1), op.rhs)};
  return builder.reshape(builder.reduce(ReduceKind::kSum, builder.emit(op, operands), {0}),
                         root->shape());
}

}  // namespace

void split_long_sums(Graph& graph, PassContext& context) {
  constexpr std::array<Rule, 1> kRules = {split_long_sum};
  apply_rules(kRules, graph, context);
}

}  // namespace fuseline
