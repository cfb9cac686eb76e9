// A few rows times a panel of weights that was packed ahead of time.
//
// oneDNN's sgemm takes no packed weights, and its matmul compiles for each row count and allocates
// on each call. That rules both out for the inside of a tile and for a recurrent step.
#pragma once

#include <cstdint>

namespace fuseline::cpu {

// Packed rows are padded to a multiple of this many floats, which suits every instruction set.
constexpr std::int64_t kVectorFloats = 16;

// result = start + lhs x rhs, in row-major float32.
struct PanelMatmul {
  const float* lhs;
  std::int64_t lhs_stride;
  const float* rhs;  // Each row can be read up to a multiple of kVectorFloats.
  std::int64_t rhs_stride;
  const float* start;  // Null for zeros. It may be the result; with a stride of 0 it is a bias.
  std::int64_t start_stride;
  float* result;
  std::int64_t result_stride;
  std::int64_t rows;
  std::int64_t depth;
  std::int64_t columns;
};

// The columns that one sweep over `rhs` takes: a power of two, and at least kVectorFloats.
std::int64_t panel_width();

// Its error does not grow with a depth past 1,024, so give it the whole of a sum.
void multiply_panel(const PanelMatmul& matmul);

}  // namespace fuseline::cpu
