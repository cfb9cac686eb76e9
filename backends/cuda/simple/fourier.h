#pragma once

#include "ops/fourier.h"

#include "graph/graph.h"

namespace fuseline::cuda {

// Whether `node` is a Fourier that kernels/fourier.cuh takes: float32, and of up to 4096 points
// with no prime factor over 13.
inline bool suits_fourier_kernel(const Node& node) {
  constexpr std::int64_t kMostPoints = 4096;
  constexpr std::int64_t kLargestRadix = 13;
  const auto* op = node.as<Fourier>();
  if (op == nullptr || op->points > kMostPoints) return false;
  std::int64_t rest = op->points;
  for (std::int64_t radix = 2; radix <= kLargestRadix; ++radix) {
    while (rest % radix == 0) rest /= radix;
  }
  return rest == 1 && node.result()->element() == ElementType::kFloat32;
}

}  // namespace fuseline::cuda
