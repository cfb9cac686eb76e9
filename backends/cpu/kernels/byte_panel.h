// Rows of small integers times a panel of int8 weights, summed exactly in int32.
#pragma once

#include <cstdint>

namespace fuseline::cpu {

constexpr std::int64_t kBytePanelColumns = 16;

struct BytePanelMatmul {
  const std::int16_t* lhs;  // [rows, pairs, 2]
  const std::int8_t* rhs;   // [pairs, kBytePanelColumns, 2]
  std::int32_t* result;
  std::int64_t result_stride;
  std::int64_t rows;
  std::int64_t pairs;    // Of terms in each sum.
  std::int64_t columns;  // Up to kBytePanelColumns.
  bool adds;             // To what the result holds.
};

void multiply_byte_panel(const BytePanelMatmul& matmul);

}  // namespace fuseline::cpu
