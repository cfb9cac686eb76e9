// When two results count as the same.
#pragma once

#include <string>

#include "graph/type.h"

namespace fuseline {

struct Tolerance {
  // Whether TF32's rounding is allowed, as under Precision::kFast on a GPU.
  bool fast = false;
  // Lets NaN pass where NaN is expected. Otherwise it never passes.
  bool allow_nan = false;

  // The largest error that passes, as a share of the largest expected magnitude.
  [[nodiscard]] double share(ElementType type) const;
};

struct Comparison {
  double error = 0;   // The largest over the outputs, each as a share of its largest magnitude.
  std::string fault;  // Empty if all is within the tolerance.
};

// Compares host tensors by name. Integers, and infinities, must be equal.
Comparison compare(const Tensors& actual, const Tensors& expected, const Tolerance& tolerance);

bool has_nan(const Tensors& tensors);

}  // namespace fuseline
