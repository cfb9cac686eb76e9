#include "ops/division.h"

#include <algorithm>

#include "graph/host_tensor.h"
#include "graph/interpret.h"
#include "ops/movement.h"
#include "ops/source.h"

namespace fuseline {
namespace {

bool has_zero(const Tensor& tensor) {
  for (std::int64_t i = 0, count = tensor.size(); i < count; ++i) {
    if (integer_at(tensor, i) == 0) return true;
  }
  return false;
}

bool is_at_least_one(const Dim& size) {
  if ((size - 1).is_nonnegative()) return true;
  if (size.is_constant() || size.as_symbol()) return false;
  const auto [operation, left, right] = size.parts();
  return operation == Dim::Operation::kMax && (is_at_least_one(left) || is_at_least_one(right));
}

// Whether `value` is max(x, c) with c above zero, or min(x, c) with c below it.
bool is_clamped_away_from_zero(const Value* value) {
  const bool is_max = is_pointwise(value, PointwiseKind::kMax);
  if (!is_max && !is_pointwise(value, PointwiseKind::kMin)) return false;
  return std::ranges::any_of(value->producer()->operands(), [&](const Value* operand) {
    const double bound = scalar_of(operand).value_or(0);
    return is_max ? bound > 0 : bound < 0;
  });
}

bool is_free_of_zeros(const Value* value) {
  while (value->defined_by<Reshape>() != nullptr || value->defined_by<Broadcast>() != nullptr) {
    value = value->source();
  }
  if (const Tensor* constant = constant_of(value)) return !has_zero(*constant);
  if (const auto* size = value->defined_by<SizeValue>()) return is_at_least_one(size->size);
  return is_clamped_away_from_zero(value);
}

}  // namespace

Types CheckedDivisor::infer(const Types& operands) {
  require_operand_count(operands, 1);
  if (!is_integer(operands[0].element)) invalid("expected integers, got ", operands[0].to_string());
  return operands;
}

void CheckedDivisor::evaluate(const Evaluation& evaluation) const {
  if (has_zero(evaluation.operands[0]) && quotients.evaluate(evaluation.sizes) > 0) {
    invalid(kDivisionByZero);
  }
  copy_tensors(evaluation.operands, evaluation.results);
}

bool may_divide_by_zero(PointwiseKind kind, const Value* divisor) {
  using enum PointwiseKind;
  return (kind == kDiv || kind == kRem || kind == kMod) && is_integer(divisor->element()) &&
         !is_free_of_zeros(divisor);
}

}  // namespace fuseline
