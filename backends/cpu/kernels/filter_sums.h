// The sums of a direct convolution, with vectors along the places of the result.
//
// It is a matmul of filters and shifted copies of the input, which are never made: each term reads
// the input at an offset of its own.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/kernels/bounds.h"
#include "backends/cpu/kernels/prefetch.h"

namespace fuseline::cpu {

// How many filters are packed side by side, where there are enough of them.
constexpr std::int64_t kFilterBlock = 4;

// The most terms for which `is_scattered` may be set.
constexpr std::int64_t kMostScatteredTerms = 128;

// sums[f][i] = start + the sum over t of filters[f][t] * input[offsets[t] + i]
struct FilterSums {
  const float* filters;  // [blocks, terms, block]
  std::int64_t blocks;
  std::int64_t block;  // 1 or kFilterBlock.
  const std::int32_t* offsets;
  std::int64_t terms;
  const float* input;
  // The terms may crowd a few of the cache's sets, so each strip of them is copied as it is read.
  bool is_scattered;
  const float* bias;  // The start for each filter. If null, it is what `sums` holds.
  Bounds bounds;
  float* sums;
  std::int64_t sums_stride;
  std::int64_t places;           // At least kVectorFloats.
  std::span<Prefetch> upcoming;  // Advanced `count_steps` times.
};

void sum_filters(const FilterSums& work);
std::int64_t count_steps(std::int64_t filters, std::int64_t block, std::int64_t places);

}  // namespace fuseline::cpu
