// Integer division by zero is an error. The pointwise ops are defined for any operands, so that
// they fuse freely, and `Builder::pointwise` passes a divisor that may be zero through this op.
#pragma once

#include <string>

#include "ops/pointwise.h"

namespace fuseline {

constexpr const char* kDivisionByZero = "an integer is divided by zero";

// Its integer operand, unchanged. A zero in it is an error, unless there is nothing to divide.
struct CheckedDivisor {
  Dim quotients;  // How many the division computes.

  static std::string name() { return "CheckedDivisor"; }
  [[nodiscard]] std::string attributes() const { return quotients.to_string(); }
  static Types infer(const Types& operands);
  void evaluate(const Evaluation& evaluation) const;
};

// Whether `kind` divides by `divisor`, an integer that is not known to be free of zeros.
bool may_divide_by_zero(PointwiseKind kind, const Value* divisor);

}  // namespace fuseline
