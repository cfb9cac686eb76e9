// oneDNN's sgemm allocates on every call. So matrices that need no blocking, because they fit in
// cache, go through the panel kernel and the step's scratch instead.
#include "backends/cpu/gemm.h"

#include <dnnl.h>

#include <algorithm>
#include <atomic>

#include "backends/cpu/kernels/copy.h"
#include "backends/cpu/kernels/panel.h"
#include "backends/cpu/parallel.h"

namespace fuseline::cpu {
namespace {

constexpr std::int64_t kLongestCachedSide = 512;

struct Matrix : MatrixLayout {
  float* data;

  [[nodiscard]] Matrix transposed() const {
    return {{columns, rows, !is_transposed, stride}, data};
  }
  [[nodiscard]] View from_column(std::int64_t column) const {
    return is_transposed ? View{data + column * stride, 1, stride} : View{data + column, stride};
  }
};

// One product of the batch, turned so that its result is row-major.
std::array<Matrix, 3> matrices_at(const Gemm& gemm, const Frame& frame, std::int64_t index) {
  const Matrix lhs = {gemm.layouts[0], frame.operand<float>(0) + gemm.offsets[0][index]};
  const Matrix rhs = {gemm.layouts[1], frame.operand<float>(1) + gemm.offsets[1][index]};
  const Matrix result = {gemm.layouts[2], frame.result<float>() + gemm.offsets[2][index]};
  if (result.is_transposed) return {rhs.transposed(), lhs.transposed(), result.transposed()};
  return {lhs, rhs, result};
}

bool multiply_in_library(const std::array<Matrix, 3>& matrices, float factor) {
  const auto& [a, b, c] = matrices;
  return dnnl_sgemm(a.is_transposed ? 'T' : 'N', b.is_transposed ? 'T' : 'N', c.rows, c.columns,
                    a.columns, factor, a.data, a.stride, b.data, b.stride, 0, c.data,
                    c.stride) == dnnl_success;
}

// `panel` has room for one panel of the right operand, and `copy` for the whole left one.
void multiply_in_cache(const std::array<Matrix, 3>& matrices, float factor, float* panel,
                       float* copy) {
  const auto& [a, b, c] = matrices;
  const std::int64_t depth = a.columns;
  if (a.is_transposed) copy_view(sizeof(float), a.from_column(0), {copy, depth}, a.rows, depth);
  const std::int64_t width = panel_width();
  for (std::int64_t column = 0; column < c.columns; column += width) {
    const std::int64_t columns = std::min(width, c.columns - column);
    // Stale padding could hold denormals, which are slow.
    if (columns < width) std::fill_n(panel, depth * width, 0);
    copy_view(sizeof(float), b.from_column(column), {panel, width}, depth, columns);
    multiply_panel({.lhs = a.is_transposed ? copy : a.data,
                    .lhs_stride = a.is_transposed ? depth : a.stride,
                    .rhs = panel,
                    .rhs_stride = width,
                    .result = c.data + column,
                    .result_stride = c.stride,
                    .rows = c.rows,
                    .depth = depth,
                    .columns = columns});
  }
  for (std::int64_t row = 0; factor != 1 && row < c.rows; ++row) {
    float* values = c.data + row * c.stride;
    const std::int64_t count = c.columns;  // OpenMP cannot capture a structured binding.
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) values[i] *= factor;
  }
}

Step cached_step(Gemm gemm, int threads) {
  const auto& [a, b, c] = gemm.layouts;
  ScratchLayout own;
  own.add_floats(a.columns * panel_width());
  const std::int64_t copy_at = own.add_floats(a.columns * (c.is_transposed ? c.columns : c.rows));
  return {"panel product", gemm.describe(threads), threads * own.bytes(),
          [gemm = std::move(gemm), threads, copy_at, bytes = own.bytes()](const Frame& frame) {
            parallel_for(threads, gemm.batch(),
                         [&](int thread, std::int64_t first, std::int64_t last) {
                           std::byte* scratch = frame.scratch + thread * bytes;
                           for (std::int64_t index = first; index < last; ++index) {
                             multiply_in_cache(matrices_at(gemm, frame, index), gemm.factor,
                                               floats_at(scratch, 0), floats_at(scratch, copy_at));
                           }
                         });
          }};
}

Step library_step(Gemm gemm, int threads, bool splits_batch) {
  return {"dnnl_sgemm", gemm.describe(threads), 0,
          [gemm = std::move(gemm), threads, splits_batch](const Frame& frame) {
            const LibraryThreads library(splits_batch ? 1 : threads);
            std::atomic<bool> failed = false;
            parallel_for(
                splits_batch ? threads : 1, gemm.batch(),
                [&](int, std::int64_t first, std::int64_t last) {
                  for (std::int64_t index = first; index < last; ++index) {
                    if (!multiply_in_library(matrices_at(gemm, frame, index), gemm.factor)) {
                      failed = true;
                    }
                  }
                });
            if (failed) internal_error("oneDNN failed on a product of ", gemm.describe(threads));
          }};
}

}  // namespace

double Gemm::work() const {
  return product_work(layouts[0].rows, layouts[1].rows) * layouts[1].columns * batch();
}

std::string Gemm::describe(int threads) const {
  return absl::StrCat(batch(), " of ", layouts[0].rows, "x", layouts[0].columns, "x",
                      layouts[1].columns, " threads=", threads);
}

Step gemm_step(Gemm gemm, int threads) {
  // Threads take whole matrices if that keeps them all busy, and otherwise share each.
  const bool splits_batch =
      gemm.batch() >= std::int64_t{4} * threads || gemm.batch() % threads == 0;
  const auto& [a, b, c] = gemm.layouts;
  const bool is_cached = std::max({a.rows, a.columns, b.columns}) <= kLongestCachedSide;
  const bool has_vector = std::min(c.rows, c.columns) == 1;  // oneDNN packs nothing for one.
  if (splits_batch && is_cached && !has_vector) return cached_step(std::move(gemm), threads);
  return library_step(std::move(gemm), threads, splits_batch);
}

}  // namespace fuseline::cpu
