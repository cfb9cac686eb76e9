#include "passes/attention/causal.h"

#include <array>

#include "graph/host_tensor.h"
#include "graph/interpret.h"
#include "ops/source.h"

namespace fuseline {
namespace {

// query * its position + key * its position + constant
struct Position {
  int query = 0;
  int key = 0;
  Dim constant;

  [[nodiscard]] Position plus(const Position& other, int sign) const {
    return {query + sign * other.query, key + sign * other.key, constant + sign * other.constant};
  }
};

// The first element of an Iota, or of a constant that counts up like one.
std::optional<std::int64_t> start_of_ramp(const Value* value) {
  if (value->defined_by<Iota>() != nullptr) return 0;
  const Tensor* values = constant_of(value);
  if (values == nullptr) return std::nullopt;
  for (std::int64_t i = 1; i < values->size(); ++i) {
    if (integer_at(*values, i) - i != integer_at(*values, 0)) return std::nullopt;
  }
  return integer_at(*values, 0);
}

std::optional<Position> as_position(const AttentionTerm& term, const AttentionSpelling& attention) {
  if (term.value->element() != ElementType::kInt64) return std::nullopt;
  if (const auto* size = term.value->defined_by<SizeValue>()) return Position{0, 0, size->size};
  if (term.operands.empty()) {
    const AxisRun axes = attention.axes.leaves(term.labels);
    const Position step = {!axes.empty() && axes == attention.queries, axes == attention.keys};
    if (!axes.empty() && step.query + step.key == 0) return std::nullopt;
    const auto start = start_of_ramp(term.value);
    return start ? std::optional(step.plus({0, 0, *start}, 1)) : std::nullopt;
  }
  const bool adds = is_pointwise(term.value, PointwiseKind::kAdd);
  if (!adds && !is_pointwise(term.value, PointwiseKind::kSub)) return std::nullopt;
  const auto left = as_position(term.operands[0], attention);
  const auto right = as_position(term.operands[1], attention);
  return left && right ? std::optional(left->plus(*right, adds ? 1 : -1)) : std::nullopt;
}

// One element where the key is visible, and one where it is hidden.
using Cases = std::array<Tensor, 2>;

std::optional<Cases> compare_positions(const AttentionTerm& term,
                                       const AttentionSpelling& attention,
                                       std::optional<Dim>& offset) {
  const bool is_strict = is_pointwise(term.value, PointwiseKind::kLess);
  if (!is_strict && !is_pointwise(term.value, PointwiseKind::kLessOrEqual)) return std::nullopt;
  const auto left = as_position(term.operands[0], attention);
  const auto right = as_position(term.operands[1], attention);
  if (!left || !right) return std::nullopt;
  const Position excess = left->plus(*right, -1).plus({0, 0, is_strict}, 1);  // Holds if <= 0.
  if (excess.query * excess.key != -1) return std::nullopt;
  const bool holds_if_visible = excess.key == 1;
  const Dim own = holds_if_visible ? 0 - excess.constant : excess.constant - 1;
  if (offset.value_or(own) != own) return std::nullopt;
  offset = own;
  const auto truth = [](std::int64_t holds) {
    return tensor_of_integers(ElementType::kBool, {}, {&holds, 1});
  };
  return Cases{truth(holds_if_visible), truth(!holds_if_visible)};
}

std::optional<Cases> evaluate_cases(const AttentionTerm& term, const AttentionSpelling& attention,
                                    std::optional<Dim>& offset) {
  if (term.operands.empty()) {
    if (!scalar_of(term.value)) return std::nullopt;
    const Tensor scalar = reshaped(*constant_of(term.value), {});
    return Cases{scalar, scalar};
  }
  if (auto compared = compare_positions(term, attention, offset)) return compared;
  std::array<std::vector<Tensor>, 2> operands;
  for (const AttentionTerm& operand : term.operands) {
    const auto cases = evaluate_cases(operand, attention, offset);
    if (!cases) return std::nullopt;
    for (const int i : {0, 1}) operands[i].push_back((*cases)[i]);
  }
  const auto apply = [&](const std::vector<Tensor>& tensors) {
    return interpret(term.value->producer()->op(), tensors, {{term.value->element(), {}}}, {})[0];
  };
  return Cases{apply(operands[0]), apply(operands[1])};
}

}  // namespace

std::optional<CausalChoice> as_causal(const AttentionTerm& term,
                                      const AttentionSpelling& attention) {
  std::optional<Dim> offset;
  const auto cases = evaluate_cases(term, attention, offset);
  if (!cases || !offset) return std::nullopt;
  return CausalChoice{*offset, real_at((*cases)[0], 0), real_at((*cases)[1], 0)};
}

}  // namespace fuseline
