// Rows of small integers times a panel of int8 weights, summed exactly in int32.
#pragma once

#include <cstdint>

namespace fuseline::cpu {

constexpr std::int64_t kBytePanelColumns = 16;

// The terms of a sum go in groups of four bytes of `lhs`: two int16, or with `is_unsigned` four
// uint8.
struct BytePanelMatmul {
  const void* lhs;         // [rows, groups, terms of a group]
  const std::int8_t* rhs;  // [groups, kBytePanelColumns, terms of a group]
  bool is_unsigned;
  const std::int32_t*
      start;  // Null for zeros. It may be the result; with a stride of 0 it is a bias.
  std::int64_t start_stride;
  std::int32_t* result;
  std::int64_t result_stride;
  std::int64_t rows;
  std::int64_t groups;
  std::int64_t columns;  // Up to kBytePanelColumns.
};

// Whether the processor takes `is_unsigned`, which is faster. It sums each even term and the next
// in 16 bits, and so is exact only if their weights' magnitudes add up to at most
// kHeaviestBytePair.
bool multiplies_unsigned_bytes();
constexpr int kHeaviestBytePair = 128;

// Its sums wrap.
void multiply_byte_panel(const BytePanelMatmul& matmul);

}  // namespace fuseline::cpu
