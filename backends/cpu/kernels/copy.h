// Strided copies in two dimensions, which cover broadcasts and transposes.
#pragma once

#include <cstdint>

namespace fuseline::cpu {

// Rows and columns of elements somewhere in memory. Strides count elements, and have any sign.
struct View {
  void* data;
  std::int64_t row_stride;
  std::int64_t column_stride = 1;
};

// The views must not overlap.
void copy_view(int element_bytes, const View& from, const View& to, std::int64_t rows,
               std::int64_t columns);

}  // namespace fuseline::cpu
