// A 3 x 3 convolution of each channel by itself, on planes as they lie. It rounds just as
// `sum_filters` does.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/kernels/bounds.h"
#include "backends/cpu/kernels/prefetch.h"

namespace fuseline::cpu {

constexpr std::int64_t kFewestDepthwiseColumns = 4;
// It reads up to this many floats before and after the rows that it needs, and ignores them.
constexpr std::int64_t kDepthwiseOverreach = 2;

// Some whole rows of the result. The input has at most one row or column of padding on any side.
struct Depthwise {
  std::int64_t channels;
  const float* weights;  // [channels, 3, 3]
  const float* bias;
  Bounds bounds;
  std::int64_t stride;  // 1 or 2, along both axes.
  const float* input;
  std::int64_t input_rows;
  std::int64_t input_columns;
  // Of the first tap, in the input.
  std::int64_t top;
  std::int64_t left;
  float* result;
  std::int64_t channel_stride;
  std::int64_t rows;
  std::int64_t columns;
  std::span<Prefetch> upcoming;
};

void convolve_depthwise(const Depthwise& work);

}  // namespace fuseline::cpu
