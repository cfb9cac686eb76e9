#pragma once

#include <bit>
#include <cmath>
#include <limits>

#include "graph/host_tensor.h"

namespace fuseline {

// Integers that are ordered as the elements are. Both zeros have one key, and NaN the highest.
inline Extents sort_keys(const Tensor& tensor) {
  constexpr std::int64_t kSignBit = std::numeric_limits<std::int64_t>::min();
  Extents keys(tensor.size());
  for (std::int64_t i = 0; i < tensor.size(); ++i) {
    if (!is_real(tensor.type())) {
      keys[i] = integer_at(tensor, i) ^ (tensor.type() == ElementType::kUInt64 ? kSignBit : 0);
      continue;
    }
    const double real = real_at(tensor, i);
    const auto magnitude = std::bit_cast<std::int64_t>(std::fabs(real));
    keys[i] = std::isnan(real) ? ~kSignBit : real < 0 ? -magnitude : magnitude;
  }
  return keys;
}

}  // namespace fuseline
