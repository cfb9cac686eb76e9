// Pooling along one axis, for windows that all have the same taps.
#pragma once

#include <cstdint>

namespace fuseline::cpu {

// to[r][i] combines from[r * from_stride + i * step + t * tap_stride] over the taps t.
struct PoolTaps {
  bool is_max;  // It passes NaN on.
  float share;  // Of each tap in a mean.
  std::int64_t taps;
  std::int64_t tap_stride;
  const float* from;
  std::int64_t from_stride;
  std::int64_t step;
  float* to;
  std::int64_t to_stride;
  std::int64_t rows;
  std::int64_t columns;
};

void pool_taps(const PoolTaps& work);

}  // namespace fuseline::cpu
