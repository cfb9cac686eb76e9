#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace fuseline {

// Every matrix product, as an einsum of two operands: scale / divisor * sum(lhs * rhs).
//
// Each axis has a letter, which occurs at most once in a string and in at least two of the three.
// Axes with one letter have one size: nothing broadcasts. Sums are float32 or better.
struct Contract {
  std::string lhs;
  std::string rhs;
  std::string result;
  std::optional<ElementType> result_type;  // The operands' type, if unset.
  double scale = 1;
  Dim divisor = 1;  // Zero counts as one.

  // The letters by role. The summed ones are in the order of `lhs`, the rest in that of `result`.
  [[nodiscard]] std::string batch() const;
  [[nodiscard]] std::string lhs_free() const;
  [[nodiscard]] std::string rhs_free() const;
  [[nodiscard]] std::string summed() const;

  [[nodiscard]] double factor(const Sizes& sizes) const;
  [[nodiscard]] bool is_scaled() const { return scale != 1 || divisor != 1; }

  static std::string name() { return "Contract"; }
  [[nodiscard]] std::string attributes() const;
  [[nodiscard]] Types infer(const Types& operands) const;
  void evaluate(const Evaluation& evaluation) const;
  static Range range(const Node& node, RangeFinder& finder);
};

// The permutation of the Transpose that puts axes with the letters `from` in the order `to`.
std::vector<int> permutation_between(const std::string& from, const std::string& to);

// The contraction [..., K] x [K, M] -> [..., M], for a left operand of rank `rank`.
Contract row_matmul(int rank);

// Whether `node` is an unscaled row matmul, whatever its letters.
bool is_row_matmul(const Node& node);

}  // namespace fuseline
