#include "ops/determinant.h"

#include <algorithm>
#include <cmath>

#include "graph/host_tensor.h"
#include "graph/interrupt.h"

namespace fuseline {
namespace {

double eliminate_for_determinant(std::span<double> matrix, std::int64_t side) {
  const auto row = [&](std::int64_t index) { return matrix.subspan(index * side, side); };
  double product = 1;
  for (std::int64_t step = 0; step < side; ++step) {
    std::int64_t chosen = step;
    for (std::int64_t i = step + 1; i < side; ++i) {
      if (std::abs(row(i)[step]) > std::abs(row(chosen)[step])) chosen = i;
    }
    if (chosen != step) std::ranges::swap_ranges(row(chosen), row(step));
    const double pivot = row(step)[step];
    product *= chosen == step ? pivot : -pivot;
    for (std::int64_t i = step + 1; i < side; ++i) {
      const double factor = row(i)[step] / (pivot == 0 ? 1 : pivot);
      for (std::int64_t j = step + 1; j < side; ++j) row(i)[j] -= factor * row(step)[j];
    }
  }
  return product;
}

}  // namespace

Types Determinant::infer(const Types& operands) {
  require_operand_count(operands, 1);
  const Type& matrices = operands[0];
  require_axis(1, matrices.rank());
  require_equal(matrices.shape[matrices.rank() - 2], matrices.shape.back().constant(),
                "the rows and the columns");
  if (!is_real(matrices.element) || is_half(matrices.element)) {
    invalid("expected float32 or float64, got ", matrices.to_string());
  }
  return {{matrices.element, Shape(matrices.shape.begin(), matrices.shape.end() - 2)}};
}

void Determinant::evaluate(const Evaluation& evaluation) {
  std::vector<double> values = reals_of(evaluation.operands[0]);
  const std::int64_t side = evaluation.operands[0].shape().back();
  for (std::int64_t i = 0, count = evaluation.results[0].size(); i < count; ++i) {
    poll_interrupt();
    const std::span<double> matrix = std::span(values).subspan(i * side * side, side * side);
    set_real(evaluation.results[0], i, eliminate_for_determinant(matrix, side));
  }
}

}  // namespace fuseline
