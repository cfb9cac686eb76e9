#include "backends/cpu/packed_weights.h"

#include <algorithm>

#include "backends/cpu/parallel.h"
#include "graph/host_tensor.h"

namespace fuseline::cpu {

Tensor as_float32(const Tensor& tensor) {
  if (tensor.type() == ElementType::kFloat32) return tensor;
  return tensor_of_reals(ElementType::kFloat32, tensor.shape(), reals_of(tensor));
}

PackedWeights::PackedWeights(const View& matrix, std::int64_t depth, std::int64_t columns)
    : depth_(depth),
      columns_(columns),
      panels_(host_tensor(ElementType::kFloat32, {round_up(columns, kVectorFloats) * depth})) {
  std::ranges::fill(panels_.values<float>(), 0);
  for (std::int64_t start = 0; start < columns && depth > 0; start += panel_columns_) {
    View from = matrix;
    from.data = static_cast<float*>(matrix.data) + start * matrix.column_stride;
    copy_view(sizeof(float), from, {&panels_.values<float>()[start * depth], padded_width(start)},
              depth, std::min(panel_columns_, columns - start));
  }
}

std::int64_t PackedWeights::padded_width(std::int64_t panel_start) const {
  return std::min(panel_columns_, round_up(columns_ - panel_start, kVectorFloats));
}

void PackedWeights::multiply(Rows<const float> lhs, std::int64_t rows, Rows<const float> start,
                             Rows<float> result, int threads) const {
  parallel_for(threads, ceil_div(columns_, panel_columns_),
               [&](int, std::int64_t first, std::int64_t last) {
                 multiply_columns(lhs, rows, start, result, first * panel_columns_,
                                  std::min(last * panel_columns_, columns_));
               });
}

void PackedWeights::multiply_columns(Rows<const float> lhs, std::int64_t rows,
                                     Rows<const float> start, Rows<float> result,
                                     std::int64_t first, std::int64_t last) const {
  for (std::int64_t column = first; column < last;) {
    const std::int64_t panel_start = column & -panel_columns_;
    const std::int64_t end = std::min(last, panel_start + panel_columns_);
    const float* panel = static_cast<const float*>(panels_.data()) + panel_start * depth_;
    multiply_panel({.lhs = lhs.data,
                    .lhs_stride = lhs.stride,
                    .rhs = panel + column - panel_start,
                    .rhs_stride = padded_width(panel_start),
                    .start = start.data == nullptr ? nullptr : start.data + column,
                    .start_stride = start.stride,
                    .result = result.data + column,
                    .result_stride = result.stride,
                    .rows = rows,
                    .depth = depth_,
                    .columns = end - column});
    column = end;
  }
}

}  // namespace fuseline::cpu
