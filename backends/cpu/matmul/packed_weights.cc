#include "backends/cpu/matmul/packed_weights.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "backends/cpu/kernels/dots.h"
#include "backends/cpu/kernels/elementwise.h"
#include "backends/cpu/kernels/prefetch.h"
#include "backends/cpu/threads/parallel.h"
#include "graph/host_tensor.h"
#include "ops/shared_copy.h"

namespace fuseline::cpu {
namespace {

// A block of a matrix in place has this many floats at most, and stays in the first-level cache.
constexpr std::int64_t kBlockFloats = 8192;
constexpr std::int64_t kDenseRowColumns = 64;
constexpr std::int64_t kDenseColumnColumns = 8;
constexpr std::int64_t kFewestBandRows = 16;  // Of those that are packed together.

// Threads share a matrix in runs of this many columns, which no panel or block straddles.
constexpr std::int64_t kSharedColumns = 64;

// The most terms that are added up in one float32.
constexpr std::int64_t kRunTerms = 4096;

bool is_aligned(const void* data, ElementType type) {
  return reinterpret_cast<std::uintptr_t>(data) % size_of(type) == 0;
}

// At most a block.
void widen_run(ElementType type, const std::byte* from, float* to, std::int64_t count) {
  if (type == ElementType::kFloat32) {
    std::memcpy(to, from, count * sizeof(float));
    return;
  }
  const ElementKernel widen = cast_kernel(type, ElementType::kFloat32);
  if (count >= kShortestRun) {
    std::array<std::uint16_t, kBlockFloats> aligned;  // NOLINT(*-member-init): written before use.
    const void* source = is_aligned(from, type)
                             ? static_cast<const void*>(from)
                             : std::memcpy(aligned.data(), from, count * sizeof(std::uint16_t));
    widen(to, {source, -1}, {}, {}, {}, count);
    return;
  }
  std::array<std::uint16_t, kShortestRun> narrow = {};
  std::array<float, kShortestRun> wide = {};
  std::memcpy(narrow.data(), from, count * sizeof(std::uint16_t));
  widen(wide.data(), {narrow.data(), -1}, {}, {}, {}, kShortestRun);
  std::copy_n(wide.begin(), count, to);
}

}  // namespace

Tensor as_float32(const Tensor& tensor) {
  if (tensor.type() == ElementType::kFloat32) return tensor;
  return shared_copy(tensor_of_reals(ElementType::kFloat32, tensor.shape(), reals_of(tensor)));
}

WeightMatrix WeightMatrix::in_place(ElementType type, const View& view, std::int64_t depth,
                                    std::int64_t columns) {
  WeightMatrix matrix;
  matrix.type_ = type;
  matrix.view_ = view;
  matrix.depth_ = depth;
  matrix.columns_ = columns;
  return matrix;
}

WeightMatrix WeightMatrix::in_panels(float* panels, std::int64_t depth, std::int64_t columns) {
  WeightMatrix matrix = in_place(ElementType::kFloat32, {panels, 0}, depth, columns);
  matrix.panel_rows_ = depth;
  matrix.panel_columns_ = panel_width();
  return matrix;
}

WeightMatrix WeightMatrix::first_rows(std::int64_t count) const {
  WeightMatrix matrix = *this;
  matrix.depth_ = count;
  return matrix;
}

WeightMatrix WeightMatrix::columns(std::int64_t first, std::int64_t count) const {
  View view = view_;
  view.data = static_cast<std::byte*>(view.data) + first * view.column_stride * size_of(type_);
  return in_place(type_, view, depth_, count);
}

WeightMatrix::Block WeightMatrix::block_at(std::int64_t row, std::int64_t column,
                                           std::int64_t last) const {
  const bool has_long_columns = has_dense_columns() && depth_ > kBlockFloats / kDenseRowColumns;
  const std::int64_t width = has_long_columns ? kDenseColumnColumns : kDenseRowColumns;
  return {row, std::min(kBlockFloats / width, depth_ - row), column,
          std::min(last - column, width)};
}

View WeightMatrix::panel_at(std::int64_t row, std::int64_t column) const {
  const std::int64_t first = column & -panel_columns_;
  const std::int64_t width = std::min(panel_columns_, round_up(columns_ - first, kVectorFloats));
  return {static_cast<float*>(view_.data) + first * panel_rows_ + row * width + column - first,
          width};
}

View WeightMatrix::floats_of(const Block& block, float* buffer) const {
  const std::int64_t bytes = size_of(type_);
  std::byte* from =
      static_cast<std::byte*>(view_.data) +
      (block.first_row * view_.row_stride + block.first_column * view_.column_stride) * bytes;
  if (type_ == ElementType::kFloat32 && is_aligned(from, type_) &&
      (has_dense_columns() || block.columns % kVectorFloats == 0)) {
    return {from, view_.row_stride, view_.column_stride};
  }
  if (has_dense_columns()) {
    for (std::int64_t column = 0; column < block.columns; ++column) {
      widen_run(type_, from + column * view_.column_stride * bytes, buffer + column * block.rows,
                block.rows);
    }
    return {buffer, 1, block.rows};
  }
  for (std::int64_t row = 0; row < block.rows; ++row) {
    float* to = buffer + row * kDenseRowColumns;
    widen_run(type_, from + row * view_.row_stride * bytes, to, block.columns);
    std::fill(to + block.columns, to + kDenseRowColumns, 0);
  }
  return {buffer, kDenseRowColumns};
}

void WeightMatrix::pack_band(const WeightMatrix& panels, std::int64_t first, std::int64_t top,
                             std::int64_t bottom) const {
  std::array<float, kBlockFloats> buffer;  // NOLINT(*-member-init): only written parts are read.
  float zero = 0;
  Prefetch next_band;
  if (view_.row_stride == columns_ && bottom < depth_) {
    const std::int64_t row_bytes = columns_ * size_of(type_);
    next_band = {static_cast<std::byte*>(view_.data) + bottom * row_bytes, 1,
                 std::min(bottom - top, depth_ - bottom) * row_bytes, 0};
    next_band.spread_over(ceil_div(columns_, panels.panel_columns_));
  }
  for (std::int64_t column = 0; column < columns_;) {
    const std::int64_t room = panels.panel_columns_ - (first + column) % panels.panel_columns_;
    next_band.advance();
    Block block = {};
    for (std::int64_t row = top; row < bottom; row += block.rows) {
      block = block_at(row, column, std::min(column + room, columns_));
      block.rows = std::min(block.rows, bottom - row);
      copy_view(sizeof(float), floats_of(block, buffer.data()),
                panels.panel_at(row, first + column), block.rows, block.columns);
    }
    column += block.columns;
  }
  if (const std::int64_t padding = round_up(columns_, kVectorFloats) - columns_; padding > 0) {
    copy_view(sizeof(float), {&zero, 0, 0}, panels.panel_at(top, first + columns_), bottom - top,
              padding);
  }
}

void WeightMatrix::pack_into(const WeightMatrix& panels, std::int64_t first, int threads) const {
  threads =
      threads_for(kElementWork * static_cast<double>(panel_floats(depth_, columns_)), threads);
  if (depth_ == 0 || columns_ == 0) return;
  if (has_dense_columns()) {
    parallel_for(threads, ceil_div(columns_, kSharedColumns),
                 [&](int, std::int64_t begin, std::int64_t end) {
                   const std::int64_t start = begin * kSharedColumns;
                   columns(start, std::min(end * kSharedColumns, columns_) - start)
                       .pack_band(panels, first + start, 0, depth_);
                 });
    return;
  }
  // A panel takes only a cache line or so from each row, so dense rows go a band at a time.
  const std::int64_t band = std::max(kFewestBandRows, kBlockFloats / columns_);
  parallel_for(threads, ceil_div(depth_, band), [&](int, std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      pack_band(panels, first, i * band, std::min((i + 1) * band, depth_));
    }
  });
}

WeightMatrix WeightMatrix::packed_in(float* panels, int threads) const {
  const WeightMatrix packed = in_panels(panels, depth_, columns_);
  pack_into(packed, 0, threads);
  return packed;
}

void WeightMatrix::multiply(Rows<const float> lhs, std::int64_t rows, Rows<const float> start,
                            Rows<float> result, int threads) const {
  const std::int64_t share = is_packed() ? panel_columns_ : kSharedColumns;
  parallel_for(threads, ceil_div(columns_, share), [&](int, std::int64_t first, std::int64_t last) {
    multiply_columns(lhs, rows, start, result, first * share, std::min(last * share, columns_));
  });
}

void WeightMatrix::multiply_columns(Rows<const float> lhs, std::int64_t rows,
                                    Rows<const float> start, Rows<float> result, std::int64_t first,
                                    std::int64_t last) const {
  if (!is_packed()) {
    if (depth_ <= kRunTerms) {
      multiply_in_place(lhs, rows, start, result, first, last);
    } else {
      multiply_in_runs(lhs, rows, start, result, first, last);
    }
    return;
  }
  for (std::int64_t column = first; column < last;) {
    const std::int64_t end = std::min(last, (column & -panel_columns_) + panel_columns_);
    const View panel = panel_at(0, column);
    multiply_panel({.lhs = lhs.data,
                    .lhs_stride = lhs.stride,
                    .rhs = static_cast<const float*>(panel.data),
                    .rhs_stride = panel.row_stride,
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

void WeightMatrix::multiply_in_place(Rows<const float> lhs, std::int64_t rows,
                                     Rows<const float> start, Rows<float> result,
                                     std::int64_t first, std::int64_t last) const {
  // Dense rows go a band at a time, so that each streams from memory. A prefetcher follows only a
  // few of them, but a thin band costs many rows more in sums loaded and stored than it gains.
  const std::int64_t dense_band = rows <= 8 ? 16 : 64;
  const bool is_one_sweep = has_dense_columns() || columns_ <= kDenseRowColumns;
  const std::int64_t band = is_one_sweep ? depth_ : dense_band;
  std::array<float, kBlockFloats> buffer;  // NOLINT(*-member-init): only written parts are read.
  std::int64_t end = 0;
  do {
    const std::int64_t top = std::exchange(end, std::min(depth_, end + band));
    for (std::int64_t column = first; column < last;) {
      PanelMatmul matmul = {.lhs_stride = lhs.stride,
                            .start = start.data == nullptr ? nullptr : start.data + column,
                            .start_stride = start.stride,
                            .result = result.data + column,
                            .result_stride = result.stride,
                            .rows = rows};
      std::int64_t k = top;
      do {
        Block block = block_at(k, column, last);
        block.rows = std::min(block.rows, end - k);
        const View weights = floats_of(block, buffer.data());
        matmul.lhs = lhs.data + k;
        matmul.rhs = static_cast<const float*>(weights.data);
        matmul.rhs_stride = has_dense_columns() ? weights.column_stride : weights.row_stride;
        matmul.depth = block.rows;
        matmul.columns = block.columns;
        (has_dense_columns() ? multiply_by_dots : multiply_panel)(matmul);
        matmul.start = matmul.result;
        matmul.start_stride = result.stride;
        k += block.rows;
      } while (k < end);
      column += matmul.columns;
    }
    start = {result.data, result.stride};
  } while (end < depth_);
}

void WeightMatrix::multiply_in_runs(Rows<const float> lhs, std::int64_t rows,
                                    Rows<const float> start, Rows<float> result, std::int64_t first,
                                    std::int64_t last) const {
  for (std::int64_t column = first; column < last; column += kSharedColumns) {
    const WeightMatrix strip = columns(column, std::min(kSharedColumns, last - column));
    for (std::int64_t row = 0; row < rows; row += kSharedColumns) {
      const auto corner = [&]<class T>(Rows<T> matrix) -> Rows<T> {
        return {matrix.data ? matrix.data + row * matrix.stride + column : nullptr, matrix.stride};
      };
      strip.add_up_runs({lhs.data + row * lhs.stride, lhs.stride},
                        std::min(kSharedColumns, rows - row), corner(start), corner(result));
    }
  }
}

void WeightMatrix::add_up_runs(Rows<const float> lhs, std::int64_t rows, Rows<const float> start,
                               Rows<float> result) const {
  // NOLINTBEGIN(*-member-init): only written parts are read.
  std::array<float, kSharedColumns * kSharedColumns> sums;
  std::array<double, kSharedColumns * kSharedColumns> totals;
  // NOLINTEND(*-member-init)
  std::fill_n(totals.begin(), rows * columns_, 0);
  for (std::int64_t k = 0; k < depth_; k += kRunTerms, start = {}) {
    View view = view_;
    view.data = static_cast<std::byte*>(view.data) + k * view.row_stride * size_of(type_);
    in_place(type_, view, std::min(kRunTerms, depth_ - k), columns_)
        .multiply_in_place({lhs.data + k, lhs.stride}, rows, start, {sums.data(), columns_}, 0,
                           columns_);
    for (std::int64_t i = 0; i < rows * columns_; ++i) totals[i] += sums[i];
  }
  for (std::int64_t row = 0; row < rows; ++row) {
    std::copy_n(&totals[row * columns_], columns_, result.data + row * result.stride);
  }
}

PackedWeights::PackedWeights(const View& matrix, std::int64_t depth, std::int64_t columns,
                             ElementType type)
    : panels_(host_tensor(ElementType::kFloat32, {panel_floats(depth, columns)})) {
  WeightMatrix::in_place(type, matrix, depth, columns).packed_in(panels_.values<float>().data(), 1);
  panels_ = shared_copy(panels_);
  matrix_ = WeightMatrix::in_panels(panels_.values<float>().data(), depth, columns);
}

}  // namespace fuseline::cpu
