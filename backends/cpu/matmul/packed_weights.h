// The weights of a matmul that takes a few rows at a time: packed in panels, or as they lie.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/copy.h"
#include "backends/cpu/kernels/panel.h"
#include "graph/dim.h"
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

// Whether a call that takes this many rows through a live weight should pack it first.
inline bool repays_packing(std::int64_t rows) { return rows > 64; }

inline std::int64_t panel_floats(std::int64_t depth, std::int64_t columns) {
  return round_up(columns, kVectorFloats) * depth;
}

// A view of a matrix [depth, columns].
class WeightMatrix {
 public:
  WeightMatrix() = default;
  // Float32 or 16-bit reals as they lie, at any address. One of the view's strides is 1.
  static WeightMatrix in_place(ElementType type, const View& view, std::int64_t depth,
                               std::int64_t columns);
  // `panel_floats` floats, as panels of columns that are each dense in memory.
  static WeightMatrix in_panels(float* panels, std::int64_t depth, std::int64_t columns);

  [[nodiscard]] std::int64_t depth() const { return depth_; }
  [[nodiscard]] bool is_packed() const { return panel_columns_ > 0; }
  [[nodiscard]] const float* panels() const { return static_cast<const float*>(view_.data); }

  [[nodiscard]] WeightMatrix first_rows(std::int64_t count) const;

  // These three are for a matrix in place.
  [[nodiscard]] WeightMatrix columns(std::int64_t first, std::int64_t count) const;
  // Fills the columns of `panels` from `first` on, and zeros up to a multiple of kVectorFloats,
  // which `first` is too.
  void pack_into(const WeightMatrix& panels, std::int64_t first, int threads = 1) const;
  WeightMatrix packed_in(float* panels, int threads) const;

  // result = start + lhs x weights. `start` may be null or the result; with a stride of 0 it is a
  // bias. Threads share the columns.
  void multiply(Rows<const float> lhs, std::int64_t rows, Rows<const float> start,
                Rows<float> result, int threads = 1) const;
  // The same for columns [first, last), where `first` is a multiple of kVectorFloats.
  void multiply_columns(Rows<const float> lhs, std::int64_t rows, Rows<const float> start,
                        Rows<float> result, std::int64_t first, std::int64_t last) const;

 private:
  struct Block {
    std::int64_t first_row;
    std::int64_t rows;
    std::int64_t first_column;
    std::int64_t columns;
  };

  // Of a packed matrix: the rest of the panel, from this place on.
  [[nodiscard]] View panel_at(std::int64_t row, std::int64_t column) const;

  // The rest is for a matrix in place.
  void pack_band(const WeightMatrix& panels, std::int64_t first, std::int64_t top,
                 std::int64_t bottom) const;
  void multiply_in_place(Rows<const float> lhs, std::int64_t rows, Rows<const float> start,
                         Rows<float> result, std::int64_t first, std::int64_t last) const;
  // The same for a deep matrix, whose sums go in runs that are added up in float64.
  void multiply_in_runs(Rows<const float> lhs, std::int64_t rows, Rows<const float> start,
                        Rows<float> result, std::int64_t first, std::int64_t last) const;
  // One tile of that, for all columns.
  void add_up_runs(Rows<const float> lhs, std::int64_t rows, Rows<const float> start,
                   Rows<float> result) const;
  [[nodiscard]] bool has_dense_columns() const { return view_.column_stride != 1; }
  // The largest block that starts at this place and ends before column `last`.
  [[nodiscard]] Block block_at(std::int64_t row, std::int64_t column, std::int64_t last) const;
  // A block as floats whose rows, if they are dense, can be read in whole vectors. It is copied to
  // `buffer` only if it does not lie that way.
  View floats_of(const Block& block, float* buffer) const;

  ElementType type_ = ElementType::kFloat32;
  View view_ = {};
  std::int64_t depth_ = 0;
  std::int64_t columns_ = 0;
  std::int64_t panel_rows_ = 0;
  std::int64_t panel_columns_ = 0;  // Zero in place.
};

// A constant matrix, packed once.
class PackedWeights {
 public:
  PackedWeights(const View& matrix, std::int64_t depth, std::int64_t columns,
                ElementType type = ElementType::kFloat32);

  [[nodiscard]] const WeightMatrix& matrix() const { return matrix_; }

 private:
  Tensor panels_;
  WeightMatrix matrix_;
};

}  // namespace fuseline::cpu
