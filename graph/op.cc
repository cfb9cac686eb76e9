#include "graph/op.h"

namespace fuseline {

void require_operand_count(const Types& operands, int count) {
  if (std::ssize(operands) != count) invalid("expected ", count, " inputs, got ", operands.size());
}

void require_axis(int axis, int rank) {
  if (axis < 0 || axis >= rank) invalid("axis ", axis, " is out of range for rank ", rank);
}

void require_same_element(const Type& a, const Type& b) {
  if (a.element != b.element) {
    invalid("element types differ: ", a.to_string(), " and ", b.to_string());
  }
}

void require_real(const Type& type) {
  if (!is_real(type.element)) invalid("expected a floating-point input, got ", type.to_string());
}

}  // namespace fuseline
