#include "backends/cuda/matmul/matrix_layout.h"

#include <utility>

#include "ops/contract.h"

namespace fuseline::cuda {
namespace {

bool holds_run(const std::string& letters, const std::string& run) {
  return letters.find(run) != std::string::npos;
}

bool holds_matrices(const std::string& letters, const std::string& batch, const std::string& rows,
                    const std::string& columns) {
  const bool has_batch = letters.size() > rows.size() + columns.size();
  const bool has_contiguous_axis = letters.ends_with(rows) || letters.ends_with(columns);
  return holds_run(letters, rows) && holds_run(letters, columns) && has_contiguous_axis &&
         (!has_batch || holds_run(letters, batch));
}

bool fits(const MatrixLayout& layout, const Subscripts& s) {
  return holds_matrices(s.lhs, layout.batch, layout.rows, layout.depth) &&
         holds_matrices(s.rhs, layout.batch, layout.depth, layout.columns) &&
         holds_matrices(s.result, layout.batch, layout.rows, layout.columns) &&
         s.result.ends_with(layout.columns);
}

// Those of `group`, in the order that `letters` has them.
std::string in_order_of(std::string letters, const std::string& group) {
  std::erase_if(letters, [&](char letter) { return group.find(letter) == std::string::npos; });
  return letters;
}

// Each tensor that may move takes its order from those that may not.
Subscripts reordered(const Subscripts& s, bool lhs_moves, bool rhs_moves, bool result_moves) {
  const Contract op = {s.lhs, s.rhs, s.result};
  const std::string& fixed_operand = lhs_moves ? s.rhs : s.lhs;
  const std::string batch = in_order_of(result_moves ? fixed_operand : s.result, op.batch());
  const std::string rows = in_order_of(result_moves ? s.lhs : s.result, op.lhs_free());
  const std::string columns = in_order_of(result_moves ? s.rhs : s.result, op.rhs_free());
  const std::string depth = in_order_of(fixed_operand, op.summed());
  return {lhs_moves ? batch + rows + depth : s.lhs, rhs_moves ? batch + columns + depth : s.rhs,
          result_moves ? batch + rows + columns : s.result};
}

}  // namespace

std::optional<MatrixLayout> find_matrix_layout(const Subscripts& subscripts) {
  Subscripts s = subscripts;
  const bool swapped = !s.result.empty() && s.rhs.find(s.result.back()) == std::string::npos;
  if (swapped) std::swap(s.lhs, s.rhs);
  const Contract op = {s.lhs, s.rhs, s.result};
  MatrixLayout plain = {op.batch(), op.lhs_free(), op.rhs_free(), op.summed(), swapped};
  if (fits(plain, s)) return plain;
  if (!plain.batch.empty()) return std::nullopt;

  // As in "mk,bkn->bmn": an operand's outer axes become a batch over which the other repeats.
  for (std::string MatrixLayout::*group : {&MatrixLayout::rows, &MatrixLayout::columns}) {
    for (std::size_t count = 1; count < (plain.*group).size(); ++count) {
      MatrixLayout layout = plain;
      layout.batch = (plain.*group).substr(0, count);
      layout.*group = (plain.*group).substr(count);
      if (fits(layout, s)) return layout;
    }
  }
  return std::nullopt;
}

Subscripts nearest_with_layout(const Subscripts& subscripts) {
  // Bits 0, 1 and 2 move the right operand, which is often a weight, the left, and the result.
  for (const unsigned moves : {0U, 1U, 2U, 4U, 3U, 5U, 6U}) {
    Subscripts candidate =
        reordered(subscripts, (moves & 2U) != 0, (moves & 1U) != 0, (moves & 4U) != 0);
    if (find_matrix_layout(candidate)) return candidate;
  }
  return reordered(subscripts, true, true, true);
}

bool is_transposed(const std::string& letters, const std::string& rows,
                   const std::string& columns) {
  return (!rows.empty() && letters.ends_with(rows)) || !letters.ends_with(columns);
}

}  // namespace fuseline::cuda
