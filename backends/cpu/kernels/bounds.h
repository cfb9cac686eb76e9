// The limits that a kernel can put on its results as it stores them, as a ReLU or a Clip does.
#pragma once

#include <limits>

namespace fuseline::cpu {

// min(max(x, lowest), highest), which passes NaN on.
struct Bounds {
  float lowest = -std::numeric_limits<float>::infinity();
  float highest = std::numeric_limits<float>::infinity();

  bool operator==(const Bounds&) const = default;
};

}  // namespace fuseline::cpu
