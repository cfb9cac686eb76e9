// A matmul whose right operand's rows lie anywhere, and may overlap: the taps of a convolution.
#pragma once

#include <array>
#include <cstdint>

namespace fuseline::cpu {

// Short rows that lie far apart, which the hardware does not fetch ahead by itself.
struct UpcomingRows {
  const float* first = nullptr;
  std::int64_t stride = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

// sums[r][c] += the sum over k of weights[r][k] * signal[offsets[k] + c], in float32.
struct TapSums {
  const float* weights;
  std::int64_t weight_stride;
  const float* signal;
  const std::int32_t* offsets;
  float* sums;
  std::int64_t sum_stride;
  std::int64_t rows;
  std::int64_t depth;
  std::int64_t columns;  // A multiple of kVectorFloats.
  bool is_first;         // The sums count as zero, whatever they hold.
  // What the caller touches next. It is fetched bit by bit, behind the arithmetic.
  std::array<UpcomingRows, 2> upcoming;
};

// The columns of the signal that all rows read should fit the first-level cache.
void add_taps(const TapSums& taps);

}  // namespace fuseline::cpu
