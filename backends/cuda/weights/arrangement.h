// Where the elements of a weight go, in the buffer that a kernel reads.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/graph.h"

namespace fuseline::cuda {

using Offsets = std::vector<std::int32_t>;

// The weight is cut into lines of `length` elements, and element k of line l goes to
// `lines[l] + elements[k]`, counted in elements of `type` from byte `start`. Either list may go on
// past the weight, and places zeros there.
struct Arrangement {
  const Value* weight;
  ElementType type;
  std::int64_t length;
  bool by_columns = false;  // Whether the lines are the weight's columns, and not its rows.
  Offsets lines;
  Offsets elements = {0};
  std::int64_t start = 0;
  // Whether the offsets then pass through the 128-byte swizzle, for elements of 16 bits.
  bool is_swizzled = false;

  [[nodiscard]] std::int64_t weight_lines() const {
    return element_count(weight->shape()).constant() / length;
  }
};

// Arrangements with equally many lines. One warp takes a line of each, so what they have in common,
// such as the line's scale, is computed once.
using PackJob = std::vector<Arrangement>;

// 0, step, 2 step, ...
inline Offsets evenly_spaced(std::int64_t count, std::int64_t step = 1) {
  Offsets offsets(count);
  for (std::int64_t i = 0; i < count; ++i) offsets[i] = static_cast<std::int32_t>(i * step);
  return offsets;
}

}  // namespace fuseline::cuda
