#include "passes/attention/feeding.h"

#include <algorithm>
#include <map>

#include "ops/movement.h"
#include "ops/weights.h"
#include "passes/matmul/sections.h"
#include "passes/projection/narrow.h"
#include "passes/projection/stages.h"
#include "passes/simplify/simplify.h"

namespace fuseline {
namespace {

constexpr int kDeepestFormula = 12;

bool works_row_by_row(const Value* value) {
  return value->producer() != nullptr && !is_weight(value) &&
         (is_elementwise(*value->producer()) || value->defined_by<Normalize>() != nullptr ||
          is_projection(value));
}

const Transpose* as_row_transpose(const Value* value) {
  const auto* transpose = value->defined_by<Transpose>();
  return transpose != nullptr && transpose->permutation.back() == value->rank() - 1 ? transpose
                                                                                    : nullptr;
}

// Computes a value with its rows in another order, from values that already are in that order.
class RowPermuter {
 public:
  // Of `anchor` alone it takes a Transpose.
  RowPermuter(Builder& builder, std::vector<int> permutation, Value* anchor = nullptr)
      : builder_(builder), permutation_(std::move(permutation)), anchor_(anchor) {}

  [[nodiscard]] bool can_permute(const Value* value, int depth = 0) const {
    if (value == anchor_ || is_undone(value) || keeps_order(value->shape(), permutation_)) {
      return true;
    }
    if (depth == kDeepestFormula || !works_row_by_row(value)) return false;
    if (is_projection(value)) return can_permute(value->source(), depth + 1);
    return std::ranges::all_of(value->producer()->operands(), [&](const Value* operand) {
      return can_permute(operand, depth + 1);
    });
  }

  Value* permute(Value* value) {
    if (!permuted_.contains(value)) permuted_[value] = compute(value);
    return permuted_[value];
  }

 private:
  [[nodiscard]] bool is_undone(const Value* value) const {
    const auto* transpose = value->defined_by<Transpose>();
    return transpose != nullptr && inverse_permutation(transpose->permutation) == permutation_;
  }

  Value* compute(Value* value) {
    if (value == anchor_) return builder_.transpose(value, permutation_);
    if (is_undone(value)) return value->source();
    if (keeps_order(value->shape(), permutation_)) {
      return builder_.reshape(value, permuted(value->shape(), permutation_));
    }
    Values operands = value->producer()->operands();
    for (Value*& operand : std::span(operands).first(is_projection(value) ? 1 : operands.size())) {
      operand = permute(operand);
    }
    return builder_.graph()
        .add(value->producer()->op(), operands, value->producer()->name())
        ->result();
  }

  Builder& builder_;
  std::vector<int> permutation_;
  Value* anchor_;
  std::map<const Value*, Value*> permuted_;
};

void read_rows_as_stored(AttentionTerm& term, Builder& builder) {
  const Value* first = term.value;
  for (int depth = 0; depth < kDeepestFormula && works_row_by_row(first); ++depth) {
    const auto& operands = first->producer()->operands();
    const auto rows =
        std::ranges::find_if_not(operands, [](const Value* operand) { return is_weight(operand); });
    if (rows == operands.end()) return;
    first = *rows;
  }
  if (as_row_transpose(first) == nullptr) return;
  const std::vector<int> back = inverse_permutation(as_row_transpose(first)->permutation);
  RowPermuter permuter(builder, back);
  if (permuter.can_permute(term.value)) {
    term = {permuter.permute(term.value), permuted(term.labels, back)};
  }
}

void write_rows_as_wanted(AttentionTerm& result, Builder& builder) {
  Value* last = result.value;
  do {
    if (!last->has_one_use() || last->is_output()) return;
    last = last->users().front()->result();
  } while (works_row_by_row(last));
  if (as_row_transpose(last) == nullptr) return;
  const std::vector<int> permutation = as_row_transpose(last)->permutation;
  RowPermuter permuter(builder, permutation, result.value);
  if (!permuter.can_permute(last->source())) return;
  builder.graph().replace_uses(last, permuter.permute(last->source()));
  builder.graph().release_if_unused(last->producer());
  result = {permuter.permute(result.value), permuted(result.labels, permutation)};
}

void write_as_planes(AttentionTerm& bias, const AttentionSpelling& attention, Builder& builder,
                     const Capabilities& capabilities) {
  const int rank = bias.value->rank();
  if (rank < 3 || bias.labels.back().empty()) return;
  const AxisLabels sides = {attention.axes.leaves(bias.labels[rank - 3]),
                            attention.axes.leaves(bias.labels[rank - 2])};
  if (!std::ranges::is_permutation(sides, AxisLabels{attention.queries, attention.keys})) return;

  if (Value* planes = project_into_planes(bias.value, builder, capabilities)) {
    bias.value = planes;
    std::ranges::rotate(bias.labels, bias.labels.end() - 1);
  }
}

// The projection rounds its result once in any case, and a scale under 1 cannot overflow it.
void scale_queries(AttentionSpelling& attention, Builder& builder, const PassContext& context) {
  Value*& query = attention.query.value;
  const Node* projection = projection_under(query);
  if (std::abs(attention.scale) >= 1 || projection == nullptr) return;
  const bool has_epilogue =
      !projection_obstacle(*projection, context.capabilities) ||
      (context.capabilities.matmul && suits_matmul_kernel(*projection, context));
  if (!has_epilogue) return;
  Value* exact = query->defined_by<Cast>() != nullptr ? query->source() : query;
  Value* scale = builder.scalar(ElementType::kFloat32, std::exchange(attention.scale, 1));
  query = builder.cast(builder.mul(builder.cast(exact, ElementType::kFloat32), scale),
                       query->element());
}

void leave_gate_to_projection(AttentionSpelling& attention, const Capabilities& capabilities) {
  const AttentionTerm& gate = attention.gate.value();
  const AttentionTerm& result = attention.result;
  if (gate.value->type() == result.value->type() &&
      attention.axes.leaves(gate.labels) == attention.axes.leaves(result.labels) &&
      joins_next_projection(gate.value, result.value, capabilities)) {
    attention.later_gate = gate.value;
    attention.gate.reset();
  }
}

void list_dense_inputs(AttentionTerm& term, const AttentionSpelling& attention,
                       std::vector<AttentionTerm*>& inputs) {
  if (term.operands.empty() && !term.is_score && attention.is_dense(term)) inputs.push_back(&term);
  for (AttentionTerm& operand : term.operands) list_dense_inputs(operand, attention, inputs);
}

}  // namespace

void feed_from_projections(AttentionSpelling& attention, Builder& builder,
                           const PassContext& context) {
  std::vector<AttentionTerm*> biases;
  list_dense_inputs(attention.scores, attention, biases);
  std::vector<AttentionTerm*> inputs = biases;
  inputs.insert(inputs.end(), {&attention.query, &attention.key, &attention.value});
  if (attention.gate) inputs.push_back(&*attention.gate);
  for (AttentionTerm* input : inputs) read_rows_as_stored(*input, builder);
  write_rows_as_wanted(attention.result, builder);

  // Only 16-bit values leave a projection as they are; see narrow_stored_values.
  const Capabilities& capabilities = context.capabilities;
  if (!capabilities.projection || !capabilities.projection->needs_half_operands) return;
  if (attention.gate) leave_gate_to_projection(attention, capabilities);
  for (AttentionTerm* bias : biases) {
    if (is_half(bias->value->element())) write_as_planes(*bias, attention, builder, capabilities);
  }
  if (!biases.empty() && is_half(attention.query.value->element())) {
    scale_queries(attention, builder, context);
  }
}

}  // namespace fuseline
