#include "passes/match.h"

#include <algorithm>
#include <span>

#include "graph/host_tensor.h"
#include "ops/source.h"

namespace fuseline::match {
namespace {

using Rest = std::function<bool()>;

bool match_each(std::span<const Pattern> patterns, std::span<Value* const> values,
                const Rest& rest) {
  if (patterns.empty()) return rest();
  return patterns.front()(values.front(),
                          [&] { return match_each(patterns.subspan(1), values.subspan(1), rest); });
}

}  // namespace

bool matches(Value* value, const Pattern& pattern) {
  return pattern(value, [] { return true; });
}

Pattern anything() {
  return [](Value* /*value*/, const Rest& rest) { return rest(); };
}

Pattern when(std::function<bool(const Value*)> holds) {
  return
      [holds = std::move(holds)](Value* value, const Rest& rest) { return holds(value) && rest(); };
}

Pattern bind(Value*& slot, Pattern inner) {
  return [&slot, inner = std::move(inner)](Value* value, const Rest& rest) {
    if (slot != nullptr && slot != value) return false;
    Value* before = std::exchange(slot, value);
    if (inner(value, rest)) return true;
    slot = before;
    return false;
  };
}

Pattern either(std::vector<Pattern> alternatives) {
  return [alternatives = std::move(alternatives)](Value* value, const Rest& rest) {
    return std::ranges::any_of(alternatives, [&](const Pattern& one) { return one(value, rest); });
  };
}

Pattern constant() {
  return when([](const Value* value) { return constant_of(value) != nullptr; });
}

Pattern number(double expected) {
  return when([expected](const Value* value) {
    const std::optional<double> actual = scalar_of(value);
    if (!actual || !is_real(value->element())) return actual == expected;
    // Exporters round through float32 even where the model is float64.
    return *actual == real_at(tensor_of_reals(value->element(), {}, {&expected, 1}), 0) ||
           *actual == static_cast<float>(expected);
  });
}

Pattern op(PointwiseKind kind, std::vector<Pattern> operands) {
  return [kind, operands = std::move(operands)](Value* value, const Rest& rest) {
    if (!is_pointwise(value, kind)) return false;
    const Values& values = value->producer()->operands();
    const bool commutes = kind == PointwiseKind::kAdd || kind == PointwiseKind::kMul;
    return match_each(operands, values, rest) ||
           (commutes && match_each(operands, Values{values[1], values[0]}, rest));
  };
}

Pattern row_reduction(ReduceKind kind, Pattern operand) {
  return [kind, operand = std::move(operand)](Value* value, const Rest& rest) {
    const auto* reduce = value->defined_by<Reduce>();
    return reduce != nullptr && reduce->kind == kind &&
           reduce->axes == std::vector{value->rank() - 1} && operand(value->source(), rest);
  };
}

}  // namespace fuseline::match
