#include "ops/strided_contract.h"

#include <algorithm>

namespace fuseline {
namespace {

using ContractAxes = std::vector<ContractAxis>;

const std::string& letters_of(const Contract& op, int tensor) {
  return *std::array{&op.lhs, &op.rhs, &op.result}[tensor];
}

// Drops the axes of size 1, and joins any two that all three tensors hold as one.
ContractAxes joined_axes(const StridedContract& contract, const std::string& letters) {
  ContractAxes axes;
  for (const char letter : letters) {
    if (contract.axes.at(letter).extent != 1) axes.push_back(contract.axes.at(letter));
  }
  for (auto inner = axes.begin(); inner != axes.end();) {
    std::array<Dim, 3> beyond = inner->strides;
    for (Dim& stride : beyond) stride = stride * inner->extent;
    const auto outer = std::ranges::find_if(
        axes, [&](const ContractAxis& axis) { return &axis != &*inner && axis.strides == beyond; });
    if (outer == axes.end()) {
      ++inner;
      continue;
    }
    inner->extent = inner->extent * outer->extent;
    axes.erase(outer);
    inner = axes.begin();
  }
  return axes;
}

std::pair<ContractAxis, ContractAxis> sides_of(const BatchedMatmul& matmul, int tensor) {
  return {tensor == 1 ? matmul.depth : matmul.rows, tensor == 0 ? matmul.depth : matmul.columns};
}

bool is_contiguous_along(const ContractAxis& axis, int tensor) {
  return axis.extent == 1 || axis.strides[tensor] == 1;
}

// A library takes no matrix that is broadcast along a side.
bool holds_matrices(const BatchedMatmul& matmul, int tensor) {
  const auto lies_along = [&](const ContractAxis& inner, const ContractAxis& outer) {
    return is_contiguous_along(inner, tensor) &&
           (outer.extent == 1 || inner.extent == 0 || outer.strides[tensor] != 0);
  };
  const auto [rows, columns] = sides_of(matmul, tensor);
  return lies_along(columns, rows) || lies_along(rows, columns);
}

// Moves `free`, but for the axis `kept`, to the batch. The other operand is then read again for
// each matrix, which costs less than a copy only if the kept side is long beside the other side.
void batch_other_axes(BatchedMatmul& matmul, const ContractAxes& free, const ContractAxis& kept,
                      const Dim& other_side) {
  constexpr std::int64_t kShortestSide = 64;
  constexpr std::int64_t kLongEnoughSide = 1024;
  for (const ContractAxis& axis : free) {
    if (&axis == &kept) continue;
    matmul.batch.push_back(axis);
    matmul.is_efficient &=
        (kept.extent - max(kShortestSide, min(other_side, kLongEnoughSide))).is_nonnegative();
  }
}

// Those of `group`, in the order that `letters` has them.
std::string in_order_of(std::string letters, const std::string& group) {
  std::erase_if(letters, [&](char letter) { return group.find(letter) == std::string::npos; });
  return letters;
}

// Each tensor that may move takes its order from those that may not.
Contract with_axes_moved(Contract op, bool lhs_moves, bool rhs_moves, bool result_moves) {
  const std::string& fixed_operand = lhs_moves ? op.rhs : op.lhs;
  const std::string batch = in_order_of(result_moves ? fixed_operand : op.result, op.batch());
  const std::string rows = in_order_of(result_moves ? op.lhs : op.result, op.lhs_free());
  const std::string columns = in_order_of(result_moves ? op.rhs : op.result, op.rhs_free());
  const std::string depth = in_order_of(fixed_operand, op.summed());
  if (lhs_moves) op.lhs = batch + rows + depth;
  if (rhs_moves) op.rhs = batch + columns + depth;
  if (result_moves) op.result = batch + rows + columns;
  return op;
}

void lay_out_densely(StridedContract& contract) {
  for (const int tensor : {0, 1, 2}) {
    contract.lay_out(tensor, dense_strides(contract.shape(letters_of(contract.op, tensor))));
  }
}

}  // namespace

MatrixLayout BatchedMatmul::layout(int tensor) const {
  const auto [down, across] = sides_of(*this, tensor);
  const bool is_transposed = !is_contiguous_along(across, tensor);
  const auto& [outer, inner] = is_transposed ? std::tie(across, down) : std::tie(down, across);
  return {down.extent.constant(), across.extent.constant(), is_transposed,
          (outer.extent == 1 ? inner.extent : outer.strides[tensor]).constant()};
}

StridedContract::StridedContract(Contract contract, const Values& operands)
    : op(std::move(contract)) {
  for (const int tensor : {0, 1}) {
    for (int axis = 0; const char letter : letters_of(op, tensor)) {
      axes[letter].extent = operands[tensor]->shape()[axis++];
    }
  }
  lay_out_densely(*this);
}

void StridedContract::lay_out(int tensor, const Shape& strides) {
  for (int axis = 0; const char letter : letters_of(op, tensor)) {
    axes[letter].strides[tensor] = strides[axis++];
  }
}

Shape StridedContract::shape(const std::string& letters) const {
  Shape extents;
  for (const char letter : letters) extents.push_back(axes.at(letter).extent);
  return extents;
}

StridedContract StridedContract::at(const Sizes& sizes) const {
  StridedContract bound = *this;
  for (auto& [letter, axis] : bound.axes) {
    axis.extent = axis.extent.evaluate(sizes);
    for (Dim& stride : axis.strides) stride = stride.evaluate(sizes);
  }
  for (Dim& offset : bound.offsets) offset = offset.evaluate(sizes);
  return bound;
}

std::optional<BatchedMatmul> StridedContract::as_matmul() const {
  std::array groups = {joined_axes(*this, op.lhs_free()), joined_axes(*this, op.rhs_free()),
                       joined_axes(*this, op.summed())};
  for (ContractAxes& group : groups) group.resize(std::max<std::size_t>(group.size(), 1));
  const auto& [all_rows, all_columns, depth] = groups;
  if (depth.size() > 1) return std::nullopt;
  const auto area = [](const BatchedMatmul& m) { return m.rows.extent * m.columns.extent; };
  std::optional<BatchedMatmul> best;
  for (const ContractAxis& rows : all_rows) {
    for (const ContractAxis& columns : all_columns) {
      BatchedMatmul matmul = {joined_axes(*this, op.batch()), rows, columns, depth[0]};
      if (!holds_matrices(matmul, 0) || !holds_matrices(matmul, 1) || !holds_matrices(matmul, 2) ||
          (best && (area(*best) - area(matmul) - 1).is_nonnegative())) {
        continue;
      }
      batch_other_axes(matmul, all_rows, rows, columns.extent);
      batch_other_axes(matmul, all_columns, columns, rows.extent);
      best = std::move(matmul);
    }
  }
  return best;
}

Value* emit_as_matmul(Builder& builder, const Contract& op, const Values& operands,
                      std::size_t most_batch_axes) {
  StridedContract moved(op, operands);
  // Bits 0, 1 and 2 move the right operand, which is often a weight, the left, and the result.
  for (const unsigned moves : {0U, 1U, 2U, 4U, 3U, 5U, 6U, 7U}) {
    moved.op = with_axes_moved(op, (moves & 2U) != 0, (moves & 1U) != 0, (moves & 4U) != 0);
    lay_out_densely(moved);
    const std::optional<BatchedMatmul> matmul = moved.as_matmul();
    if (matmul && matmul->is_efficient && matmul->batch.size() <= most_batch_axes) break;
  }
  const auto reordered = [&](Value* x, const std::string& from, const std::string& to) {
    return builder.transpose(x, permutation_between(from, to));
  };
  Value* result = builder.emit(moved.op, {reordered(operands[0], op.lhs, moved.op.lhs),
                                          reordered(operands[1], op.rhs, moved.op.rhs)});
  return reordered(result, moved.op.result, op.result);
}

}  // namespace fuseline
