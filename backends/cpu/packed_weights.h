#pragma once

#include <cstdint>

#include "backends/cpu/kernels/copy.h"
#include "backends/cpu/kernels/panel.h"
#include "graph/element_type.h"

namespace fuseline::cpu {

inline bool fits_float32(ElementType type) {
  return type == ElementType::kFloat32 || is_half(type);
}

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
  PackedWeights(const View& matrix, std::int64_t depth, std::int64_t columns);

  [[nodiscard]] std::int64_t depth() const { return depth_; }
  [[nodiscard]] std::int64_t columns() const { return columns_; }

  // result = start + lhs x weights. `start` may be null or the result; with a stride of 0 it is a
  // bias. Threads share the columns.
  void multiply(Rows<const float> lhs, std::int64_t rows, Rows<const float> start,
                Rows<float> result, int threads = 1) const;
  // The same for columns [first, last), where `first` is a multiple of kVectorFloats.
  void multiply_columns(Rows<const float> lhs, std::int64_t rows, Rows<const float> start,
                        Rows<float> result, std::int64_t first, std::int64_t last) const;

 private:
  [[nodiscard]] std::int64_t padded_width(std::int64_t panel_start) const;

  std::int64_t depth_;
  std::int64_t columns_;
  std::int64_t panel_columns_ = panel_width();
  Tensor panels_;
};

}  // namespace fuseline::cpu
