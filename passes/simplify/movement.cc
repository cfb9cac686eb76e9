#include "ops/movement.h"

#include <algorithm>
#include <array>

#include "ops/indexing.h"
#include "ops/weights.h"
#include "passes/simplify/simplify.h"

namespace fuseline {
namespace {

Value* merge_reshapes(Value* root, Builder& builder, PassContext& /*context*/) {
  if (root->defined_by<Reshape>() == nullptr) return nullptr;
  Value* x = root->source();
  if (x->shape() == root->shape()) return x;
  return x->defined_by<Reshape>() != nullptr ? builder.reshape(x->source(), root->shape())
                                             : nullptr;
}

Value* merge_transposes(Value* root, Builder& builder, PassContext& /*context*/) {
  const auto* outer = root->defined_by<Transpose>();
  if (outer == nullptr) return nullptr;
  Value* x = root->source();
  if (const auto* inner = x->defined_by<Transpose>()) {
    return builder.transpose(x->source(), permuted(inner->permutation, outer->permutation));
  }
  return keeps_order(x->shape(), outer->permutation) ? builder.reshape(x, root->shape()) : nullptr;
}

Value* merge_slices(Value* root, Builder& builder, PassContext& /*context*/) {
  const auto* outer = root->defined_by<Slice>();
  const auto* inner = outer != nullptr ? root->source()->defined_by<Slice>() : nullptr;
  if (inner == nullptr || inner->axis != outer->axis) return nullptr;
  return builder.emit(Slice{outer->axis, inner->start + outer->start * inner->step, outer->size,
                            (Dim(inner->step) * outer->step).constant()},
                      {root->source()->source()});
}

// A slice that lies within one part of a Concat reads that part.
Value* slice_of_concat(Value* root, Builder& builder, PassContext& /*context*/) {
  const auto* slice = root->defined_by<Slice>();
  const auto* concat = slice != nullptr ? root->source()->defined_by<Concat>() : nullptr;
  if (concat == nullptr || concat->axis != slice->axis || slice->step != 1) return nullptr;
  Dim start = slice->start;
  for (Value* part : root->source()->producer()->operands()) {
    const Dim& extent = part->shape()[slice->axis];
    if (start.is_nonnegative() && (extent - start - slice->size).is_nonnegative()) {
      return builder.slice(part, slice->axis, start, slice->size);
    }
    start = start - extent;
  }
  return nullptr;
}

// A Transpose of a live weight goes last, where a product can read through it.
Value* slice_before_transpose(Value* root, Builder& builder, PassContext& /*context*/) {
  const auto* slice = root->defined_by<Slice>();
  const auto* transpose = slice != nullptr ? root->source()->defined_by<Transpose>() : nullptr;
  if (transpose == nullptr || !is_weight(root)) return nullptr;
  Slice moved = *slice;
  moved.axis = transpose->permutation[slice->axis];
  return builder.emit(*transpose, {builder.emit(moved, {root->source()->source()})});
}

// Slicing before a Cast to a wider type spares a wide copy of the whole.
Value* slice_before_widening(Value* root, Builder& builder, PassContext& /*context*/) {
  const auto* slice = root->defined_by<Slice>();
  if (slice == nullptr || is_weight(root)) return nullptr;
  Value* whole = root->source();
  const Value* wide = whole->defined_by<Reshape>() != nullptr ? whole->source() : whole;
  if (wide->defined_by<Cast>() == nullptr ||
      size_of(wide->element()) <= size_of(wide->source()->element())) {
    return nullptr;
  }
  return builder.cast(builder.emit(*slice, {builder.reshape(wide->source(), whole->shape())}),
                      root->element());
}

// Likewise for a Gather.
Value* gather_before_widening(Value* root, Builder& builder, PassContext& /*context*/) {
  const auto* gather = root->defined_by<Gather>();
  if (gather == nullptr) return nullptr;
  const Value* wide = root->source();
  if (wide->defined_by<Cast>() == nullptr || !wide->has_one_use() ||
      size_of(wide->element()) <= size_of(wide->source()->element())) {
    return nullptr;
  }
  return builder.cast(builder.emit(*gather, {wide->source(), root->source(1)}), root->element());
}

// f(transpose(x), transpose(y)) -> transpose(f(x, y)), so that elementwise work stays beside the
// product that feeds it. Any other operand must be free to transpose back.
Value* defer_transpose(Value* root, Builder& builder, PassContext& /*context*/) {
  const Node& node = *root->producer();
  if (!is_elementwise(node)) return nullptr;
  const auto is_movable = [&](const Value* operand) {
    return operand->defined_by<Transpose>() != nullptr &&
           (operand->has_one_use() || is_weight(root));
  };
  const auto leader = std::ranges::find_if(node.operands(), [&](const Value* operand) {
    return is_movable(operand) && operand->shape() == root->shape();
  });
  if (leader == node.operands().end()) return nullptr;
  const std::vector<int> permutation = (*leader)->defined_by<Transpose>()->permutation;
  const std::vector<int> inverse = inverse_permutation(permutation);
  const auto follows = [&](const Value* operand) {
    return is_movable(operand) && operand->defined_by<Transpose>()->permutation == permutation;
  };
  if (!std::ranges::all_of(node.operands(), [&](const Value* operand) {
        return follows(operand) || keeps_order(operand->shape(), inverse);
      })) {
    return nullptr;
  }
  Values operands = node.operands();
  for (Value*& operand : operands) {
    operand = follows(operand) ? operand->source() : builder.transpose(operand, inverse);
  }
  return builder.transpose(builder.emit(node.op(), operands), permutation);
}

// Exporters flatten the rows around a Gemm. Doing the product and its bias on the unflattened rows
// brings the two Reshapes together, where they cancel.
Value* defer_row_flattening(Value* root, Builder& builder, PassContext& /*context*/) {
  const Node& node = *root->producer();
  const auto is_flattened = [](const Value* value) {
    return value->defined_by<Reshape>() != nullptr && value->rank() == 2 &&
           value->source()->rank() > 2 && value->source()->shape().back() == value->shape().back();
  };
  if (is_projection(root) && is_flattened(root->source())) {
    return builder.reshape(builder.project(root->source()->source(), root->source(1)),
                           root->shape());
  }
  if (!is_pointwise(root, PointwiseKind::kAdd)) return nullptr;
  for (const int side : {0, 1}) {
    Value* rows = node.operand(side);
    Value* bias = node.operand(1 - side);
    if (is_flattened(rows) && rows->has_one_use() && is_channel_weight(bias)) {
      return builder.reshape(builder.add(rows->source(), bias), root->shape());
    }
  }
  return nullptr;
}

}  // namespace

std::span<const Rule> movement_rules() {
  static constexpr std::array<Rule, 9> kRules = {
      merge_reshapes,         merge_transposes,       merge_slices,
      slice_of_concat,        slice_before_transpose, slice_before_widening,
      gather_before_widening, defer_transpose,        defer_row_flattening};
  return kRules;
}

}  // namespace fuseline
