#pragma once

#include <cstdint>

#include "backends/cpu/kernels/copy.h"
#include "backends/cpu/kernels/panel.h"
#include "fuseline/tensor.h"

namespace fuseline::cpu {

// `tensor` in float32. It shares the data if that is float32 already.
Tensor as_float32(const Tensor& tensor);

// Row-major floats.
template <class T>
struct Rows {
  T* data = nullptr;
  std::int64_t stride = 0;
};

// A float32 matrix [depth, columns], cut into panels of columns that are each dense in memory.
class PackedWeights {
 public:
  PackedWeights(const Window& matrix, std::int64_t depth, std::int64_t columns);

  [[nodiscard]] std::int64_t depth() const { return depth_; }
  [[nodiscard]] std::int64_t columns() const { return columns_; }
  [[nodiscard]] std::int64_t panel_columns() const { return panel_columns_; }

  // result = start + lhs x weights, in columns [first, last), where `first` is a multiple of
  // kVectorFloats. `start` may be null or the result; with a stride of 0 it is a bias.
  void multiply(Rows<const float> lhs, std::int64_t rows, Rows<const float> start,
                Rows<float> result, std::int64_t first, std::int64_t last) const;
  void multiply(Rows<const float> lhs, std::int64_t rows, Rows<const float> start,
                Rows<float> result) const {
    multiply(lhs, rows, start, result, 0, columns_);
  }

 private:
  [[nodiscard]] std::int64_t padded_width(std::int64_t panel_start) const;

  std::int64_t depth_;
  std::int64_t columns_;
  std::int64_t panel_columns_ = panel_width();
  Tensor panels_;
};

}  // namespace fuseline::cpu
