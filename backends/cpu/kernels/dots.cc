#include "backends/cpu/kernels/dots.h"

#include <algorithm>

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/dots.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/cpu/kernels/math-inl.h"
#include "hwy/cache_control.h"

HWY_BEFORE_NAMESPACE();
namespace fuseline::cpu::HWY_NAMESPACE {
namespace {

// Twelve sums and their operands fill AVX2's registers.
constexpr int kDotRows = 3;
constexpr int kDotColumns = 4;

// The processor's own prefetcher does not follow a walk across columns as short as this.
constexpr std::int64_t kShortColumn = 128;

HWY_INLINE void prefetch_columns(const PanelMatmul& p, std::int64_t first, std::int64_t count) {
  constexpr std::int64_t kLineFloats = 16;
  for (std::int64_t column = first; column < first + count; ++column) {
    for (std::int64_t k = 0; k < p.depth; k += kLineFloats) {
      hwy::Prefetch(p.rhs + column * p.rhs_stride + k);
    }
  }
}

// A lone row takes twice the columns, since eight sums in flight hide a multiply-add's latency.
template <int kRows, int kColumns = kRows == 1 ? 2 * kDotColumns : kDotColumns>
void multiply_rows(const PanelMatmul& p, std::int64_t row) {
  const float* lhs = p.lhs + row * p.lhs_stride;
  for (std::int64_t column = 0; column < p.columns; column += kColumns) {
    const std::int64_t width = std::min<std::int64_t>(kColumns, p.columns - column);
    if (row == 0 && p.depth <= kShortColumn) prefetch_columns(p, column + 2 * kColumns, kColumns);
    const float* rhs[kColumns];
    Floats sums[kRows][kColumns];
#pragma GCC unroll 8
    for (int c = 0; c < kColumns; ++c) {
      // Past the end, the last column is taken again and not stored.
      rhs[c] = p.rhs + (column + std::min<std::int64_t>(c, width - 1)) * p.rhs_stride;
      for (auto& of_row : sums) of_row[c] = splat(0);
    }
    const auto add_products = [&](std::int64_t k, std::int64_t count) HWY_ATTR {
      Floats factors[kRows];
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) factors[r] = load_first(lhs + r * p.lhs_stride + k, count);
#pragma GCC unroll 8
      for (int c = 0; c < kColumns; ++c) {
        const Floats weights = load_first(rhs[c] + k, count);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) sums[r][c] = hn::MulAdd(factors[r], weights, sums[r][c]);
      }
    };
    std::int64_t k = 0;
    for (; k + kLanes <= p.depth; k += kLanes) add_products(k, kLanes);
    if (k < p.depth) add_products(k, p.depth - k);

#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
      for (int c = 0; c < kColumns; ++c) {
        if (c >= width) break;
        const float start =
            p.start != nullptr ? p.start[(row + r) * p.start_stride + column + c] : 0;
        p.result[(row + r) * p.result_stride + column + c] =
            start + hn::GetLane(hn::SumOfLanes(kFloats, sums[r][c]));
      }
    }
  }
}

}  // namespace

HWY_FLATTEN void multiply_dots(const PanelMatmul& p) {
  std::int64_t row = 0;
  for (; row + kDotRows <= p.rows; row += kDotRows) multiply_rows<kDotRows>(p, row);
  if (p.rows - row == 2) multiply_rows<2>(p, row);
  if (p.rows - row == 1) multiply_rows<1>(p, row);
}

}  // namespace fuseline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fuseline::cpu {

HWY_EXPORT(multiply_dots);

void multiply_by_dots(const PanelMatmul& matmul) { HWY_DYNAMIC_DISPATCH(multiply_dots)(matmul); }

}  // namespace fuseline::cpu
#endif
