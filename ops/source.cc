#include "ops/source.h"

#include "absl/strings/str_join.h"
#include "graph/host_tensor.h"
#include "graph/interpret.h"

namespace fuseline {

std::string Constant::attributes() const {
  constexpr int kMostShown = 4;
  if (value.size() > kMostShown) return "";
  return is_real(value.type()) ? absl::StrJoin(reals_of(value), ",")
                               : absl::StrJoin(integers_of(value), ",");
}

Types Constant::infer(const Types& operands) const {
  require_operand_count(operands, 0);
  return {type_of(value)};
}

void Constant::evaluate(const Evaluation& evaluation) const {
  copy_tensors({&value, 1}, evaluation.results);
}

Types SizeValue::infer(const Types& operands) {
  require_operand_count(operands, 0);
  return {{ElementType::kInt64, {}}};
}

void SizeValue::evaluate(const Evaluation& evaluation) const {
  set_integer(evaluation.results[0], 0, size.evaluate(evaluation.sizes));
}

Types Iota::infer(const Types& operands) const {
  require_operand_count(operands, 0);
  return {{ElementType::kInt64, {size}}};
}

void Iota::evaluate(const Evaluation& evaluation) {
  const Tensor& result = evaluation.results[0];
  for (std::int64_t i = 0; i < result.size(); ++i) set_integer(result, i, i);
}

const Tensor* constant_of(const Value* value) {
  const auto* constant = value->defined_by<Constant>();
  return constant != nullptr ? &constant->value : nullptr;
}

std::optional<double> scalar_of(const Value* value) {
  const Tensor* tensor = constant_of(value);
  if (tensor == nullptr || tensor->size() != 1) return std::nullopt;
  return real_at(*tensor, 0);
}

}  // namespace fuseline
