#pragma once

#include <string>

#include "graph/op.h"

namespace fuseline {

// Of each square matrix of a fixed size in the last two axes, in float32 or float64, by Gaussian
// elimination with partial pivoting.
struct Determinant {
  static constexpr OpTraits kTraits = {.is_costly = true};
  static std::string name() { return "Determinant"; }
  static Types infer(const Types& operands);
  static void evaluate(const Evaluation& evaluation);
};

}  // namespace fuseline
