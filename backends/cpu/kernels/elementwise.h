// One pointwise op or cast over a run of elements.
#pragma once

#include <cstdint>
#include <span>

#include "ops/pointwise.h"

namespace fuseline::cpu {

// Kernels work in whole vectors, and end with one that overlaps the one before it. So they need at
// least this many elements, and a result that overlaps no operand.
constexpr int kShortestRun = 64;

// An operand. Element i is data[i & mask], so with a mask of zero, kShortestRun copies of a value
// stand for any number of them.
struct Run {
  const void* data;
  std::int64_t mask;
};

// Ignores the operands that its op does not take.
using ElementKernel = void (*)(void* result, const Run& a, const Run& b, const Run& c, const Run& d,
                               std::int64_t count);

// `type` is that of the last operand, and not a 16-bit real.
ElementKernel pointwise_kernel(PointwiseKind kind, ElementType type);

// A chain is ((a op b) op c) op d in float32, or the first two ops of that. It rounds after each
// op, but passes over its elements only once.
constexpr std::size_t kLongestChain = 3;

constexpr bool fits_chain(PointwiseKind kind) {
  return kind == PointwiseKind::kAdd || kind == PointwiseKind::kSub || kind == PointwiseKind::kMul;
}

ElementKernel chain_kernel(std::span<const PointwiseKind> kinds);

// a < b ? c : d in float32, without the booleans in between.
ElementKernel select_less_kernel();

// The 16-bit reals convert only to and from float32.
ElementKernel cast_kernel(ElementType from, ElementType to);

}  // namespace fuseline::cpu
