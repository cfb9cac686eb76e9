#include "backends/cuda/attention/operands.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "ops/pointwise.h"
#include "ops/source.h"
#include "ops/strided_view.h"

namespace fuseline::cuda {
namespace {

enum class LastAxes : std::uint8_t { kQueryRows, kKeyRows, kScores };

AttentionOperand attention_operand(const Value* value, const StridedView& view, LastAxes axes) {
  AttentionOperand operand = {.value = value,
                              .offset = view.offset,
                              .batch_strides = {view.strides.begin(), view.strides.end() - 2}};
  (axes == LastAxes::kKeyRows ? operand.key_stride : operand.query_stride) =
      view.strides.rbegin()[1];
  if (axes == LastAxes::kScores) operand.key_stride = view.strides.back();
  if (view.base->producer() == nullptr) operand.input = view.base->index();
  if (const auto* size = view.base->defined_by<SizeValue>()) operand.offset = size->size;
  return operand;
}

AttentionOperand attention_input(Value* value, LastAxes axes) {
  return attention_operand(value, view_for_reading(value), axes);
}

bool is_computed(const Value* value) {
  return value->producer() != nullptr && is_elementwise(*value->producer());
}

// The input for each key that `value` is, or is a function of alone.
std::optional<AttentionOperand> as_function_of_key(Value* value) {
  const Value* derived = value;
  if (value->shape().rbegin()[1] != 1) return std::nullopt;
  while (is_computed(value)) {
    Values varying = value->producer()->operands();
    varying.erase(std::ranges::remove_if(varying, constant_of).begin(), varying.end());
    if (varying.size() != 1) return std::nullopt;
    value = varying.front();
  }
  AttentionOperand side = attention_input(value, LastAxes::kScores);
  side.derived = derived;
  return side.input && side.key_stride != 0 ? std::optional(side) : std::nullopt;
}

void read_score_function(const AttentionBody& body, AttentionOperands& operands) {
  absl::flat_hash_set<const Value*> seen = {body.products};
  for (Values pending = {body.scores}; !pending.empty();) {
    Value* value = pending.back();
    pending.pop_back();
    if (!seen.insert(value).second || constant_of(value) != nullptr) continue;
    if (std::optional<AttentionOperand> side = as_function_of_key(value)) {
      operands.sides.push_back(*std::move(side));
    } else if (is_computed(value)) {
      std::ranges::copy(value->producer()->operands(), std::back_inserter(pending));
      operands.only_adds_and_selects &= value->defined_by<Cast>() != nullptr ||
                                        is_pointwise(value, PointwiseKind::kAdd) ||
                                        is_pointwise(value, PointwiseKind::kSelect);
    } else {
      operands.sides.push_back(attention_input(value, LastAxes::kScores));
    }
  }
}

bool has_aligned_rows(const AttentionOperand& operand) {
  Shape lengths = operand.batch_strides;
  lengths.insert(lengths.end(), {operand.offset, operand.query_stride, operand.key_stride,
                                 operand.value->shape().back()});
  return std::ranges::all_of(lengths, [&](const Dim& length) {
    return length.is_multiple_of(16 / size_of(operand.value->element()));
  });
}

}  // namespace

Location AttentionOperand::start(const NodePlanner& planner) const {
  return planner.operand(input.value()) +
         offset.evaluate(planner.sizes) * size_of(value->element());
}

Location AttentionOperand::end(const NodePlanner& planner) const {
  const int index = input.value_or(0);
  return planner.operand(index) +
         planner.node.operand(index)->type().bytes().evaluate(planner.sizes);
}

AttentionOperands::AttentionOperands(const AttentionBody& body)
    : query(attention_input(body.query, LastAxes::kQueryRows)),
      key(attention_input(body.key, LastAxes::kKeyRows)),
      value(attention_input(body.value, LastAxes::kKeyRows)),
      result(attention_operand(body.result, view_for_writing(body.result), LastAxes::kQueryRows)) {
  read_score_function(body, *this);
  if (body.gate != nullptr) gate = attention_input(body.gate, LastAxes::kQueryRows);
  rows_are_aligned = has_aligned_rows(query) && has_aligned_rows(key) && has_aligned_rows(value) &&
                     has_aligned_rows(result) && (!gate || has_aligned_rows(*gate));
}

}  // namespace fuseline::cuda
