// Granlund and Montgomery's constants for `divide_index` in kernels/codegen/pack.cuh.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "graph/type.h"

namespace fuseline::cuda {

inline std::int64_t division_shift(std::int64_t divisor) {
  return std::bit_width(static_cast<std::uint64_t>(std::max<std::int64_t>(divisor, 1) - 1));
}

inline std::int64_t division_multiplier(std::int64_t divisor) {
  if (divisor < 1) return 0;
  const std::uint64_t excess = (std::uint64_t{1} << division_shift(divisor)) - divisor;
  return static_cast<std::int64_t>((__uint128_t{excess} << 64) / divisor + 1);
}

// The argument for a Divisor, or for a struct of several.
inline Extents pack_divisors(const Extents& divisors) {
  Extents packed;
  for (const std::int64_t divisor : divisors) {
    packed.insert(packed.end(), {divisor, division_multiplier(divisor), division_shift(divisor)});
  }
  return packed;
}

}  // namespace fuseline::cuda
