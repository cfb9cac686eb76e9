#include "backends/cuda/codegen/emitter.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_join.h"
#include "backends/cuda/codegen/expression.h"
#include "ops/pointwise.h"
#include "ops/source.h"
#include "passes/projection/body.h"

namespace fuseline::cuda {
namespace {

bool may_approximate(const Value* value, Precision precision) {
  return precision == Precision::kFast && value->element() != ElementType::kFloat64;
}

}  // namespace

std::string emit_op(const Node& node, std::span<const std::string> operands, Precision precision) {
  using enum PointwiseKind;
  const std::string arguments = absl::StrJoin(operands, ", ");
  if (const auto* cast = node.as<Cast>()) {
    return absl::StrCat("cast<", storage_type_name(cast->to), ">(", arguments, ")");
  }
  const auto* op = node.as<Pointwise>();
  if (op == nullptr) internal_error(node.op().name(), " is not an elementwise op");
  if (may_approximate(node.result(), precision) &&
      (op->kind == kExp || op->kind == kSigmoid || op->kind == kSilu || op->kind == kGelu)) {
    return absl::StrCat("approximate::", scalar_function_name(op->kind), "(", arguments, ")");
  }
  return absl::StrCat("scalar::", scalar_function_name(op->kind), "<",
                      compute_type_name(node.operands().back()->element()), ">(", arguments, ")");
}

bool only_rounds(const Node* node) {
  return node != nullptr && node->as<Cast>() != nullptr && is_half(node->result()->element()) &&
         node->operand(0)->element() == ElementType::kFloat32;
}

std::string emit_function(const Value* result, const Leaves& leaves, Precision precision,
                          bool (*is_skipped)(const Value*)) {
  std::string text;
  absl::flat_hash_map<const Value*, std::string> names;
  const std::function<std::string(const Value*)> emit = [&](const Value* value) {
    if (const auto known = names.find(value); known != names.end()) return known->second;
    if (std::optional<std::string> leaf = leaves(value)) return *std::move(leaf);
    if (scalar_of(value)) return literal(*constant_of(value));
    if (is_skipped != nullptr && is_skipped(value)) return emit(value->source());
    if (const Value* logit = binary_logit(value);
        logit != nullptr && may_approximate(value, precision)) {
      return absl::StrCat("approximate::binary_sigmoid(", emit(logit), ")");
    }
    std::vector<std::string> operands;
    for (const Value* operand : value->producer()->operands()) operands.push_back(emit(operand));
    std::string name = absl::StrCat("t", names.size());
    absl::StrAppend(&text, "const ", compute_type_name(value->element()), " ", name, " = ",
                    emit_op(*value->producer(), operands, precision), ";\n");
    return names[value] = std::move(name);
  };
  const std::string returned = emit(result);
  return absl::StrCat(text, "return ", returned, ";\n");
}

}  // namespace fuseline::cuda
