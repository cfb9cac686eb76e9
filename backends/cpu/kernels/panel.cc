#include "backends/cpu/kernels/panel.h"

#include <algorithm>
#include <array>

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/panel.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/cpu/kernels/math-inl.h"
#include "hwy/cache_control.h"

HWY_BEFORE_NAMESPACE();
namespace fuseline::cpu::HWY_NAMESPACE {
namespace {

// The block of sums that stays in registers: AVX2 has 16 of them, AVX-512 and NEON have 32.
constexpr int kMostRows = 6;
constexpr int kMostVectors = HWY_TARGET == HWY_AVX2 ? 2 : 4;
constexpr std::int64_t kWidth = kMostVectors * kLanes;
constexpr std::int64_t kRowsAhead = 16;
// The longest float32 sum.
constexpr std::int64_t kLongestRun = 1024;
// Several blocks take so much of a panel in turn, which keeps it in the nearest cache.
constexpr std::int64_t kCachedDepth = 384;

// Memory that a block prefetches as it goes: `step` more bytes with each term.
struct Upcoming {
  const char* bytes;
  std::int64_t step;
};

template <int kRows, int kVectors>
using Sums = Floats[kRows][kVectors];

// Adds one column of `lhs` times one row of `rhs`.
template <int kRows, int kVectors>
HWY_INLINE void add_outer_product(Sums<kRows, kVectors>& sums, const float* lhs,
                                  std::int64_t lhs_stride, const float* rhs) {
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    const Floats factor = splat(lhs[r * lhs_stride]);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = hn::MulAdd(factor, load(rhs + std::int64_t{v} * kLanes), sums[r][v]);
    }
  }
}

// One block at (row, column), whose last vector holds `tail` columns.
template <int kRows, int kVectors>
void multiply_block(const PanelMatmul& p, std::int64_t row, std::int64_t column, std::int64_t tail,
                    Upcoming upcoming) {
  // Eight sums in flight hide the latency of a multiply-add, so a thin block keeps several sets.
  constexpr int kSets = std::clamp(8 / (kRows * kVectors), 1, 4);
  Sums<kRows, kVectors> sets[kSets];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      for (auto& sums : sets) sums[r][v] = splat(0);
      if (p.start == nullptr) continue;
      const std::int64_t at = (row + r) * p.start_stride + column + std::int64_t{v} * kLanes;
      sets[0][r][v] = load_first(p.start + at, v == kVectors - 1 ? tail : kLanes);
    }
  }

  const float* lhs = p.lhs + row * p.lhs_stride;
  const float* rhs = p.rhs + column;
  std::int64_t k = 0;
#pragma GCC unroll 2
  for (; k + kSets <= p.depth; k += kSets) {
    if constexpr (kRows > kMostRows / 2) {
      __builtin_prefetch(upcoming.bytes, 0, 2);
      upcoming.bytes += upcoming.step;
    }
#pragma GCC unroll 4
    for (int set = 0; set < kSets; ++set, rhs += p.rhs_stride) {
      // Only a matrix in place is this wide, and its rows may lie pages apart.
      for (int v = 0; kVectors > kMostVectors && v < kVectors; v += 2) {
        hwy::Prefetch(rhs + kRowsAhead * p.rhs_stride + std::int64_t{v} * kLanes);
      }
      add_outer_product<kRows, kVectors>(sets[set], lhs + k + set, p.lhs_stride, rhs);
    }
  }
  for (; kSets > 1 && k < p.depth; ++k, rhs += p.rhs_stride) {
    add_outer_product<kRows, kVectors>(sets[0], lhs + k, p.lhs_stride, rhs);
  }

  float* result = p.result + row * p.result_stride + column;
  const std::int64_t stride = p.result_stride;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r, result += stride) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      for (int set = 1; set < kSets; ++set) sets[0][r][v] += sets[set][r][v];
      store_first(sets[0][r][v], result + std::int64_t{v} * kLanes,
                  v == kVectors - 1 ? tail : kLanes);
    }
  }
}

template <int... kIndex>
constexpr auto block_table(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array{&multiply_block<kIndex / kMostVectors + 1, kIndex % kMostVectors + 1>...};
}

// A matmul of so few rows has registers to spare, and so takes whole cache lines of `rhs` in fewer
// sweeps. Returns how many columns that left done.
template <int kRows>
std::int64_t multiply_wide_blocks(const PanelMatmul& p) {
  constexpr int kVectors = kRows == 1 ? 8 : 4;
  constexpr std::int64_t kColumns = kVectors * kLanes;
  std::int64_t column = 0;
  for (; kVectors > kMostVectors && column + kColumns <= p.columns; column += kColumns) {
    multiply_block<kRows, kVectors>(p, 0, column, kLanes, {});
  }
  return column;
}

void multiply_cached_blocks(const PanelMatmul& p) {
  static constexpr auto kBlocks =
      block_table(std::make_integer_sequence<int, kMostRows * kMostVectors>());
  const std::int64_t done = p.rows == 1   ? multiply_wide_blocks<1>(p)
                            : p.rows == 2 ? multiply_wide_blocks<2>(p)
                                          : 0;
  // What follows a packed panel is used next. The blocks each fetch a share of it from memory, for
  // which the first would otherwise wait alone.
  Upcoming upcoming = {reinterpret_cast<const char*>(p.rhs), 0};
  if (p.rhs_stride == kWidth && p.rows > kMostRows) {
    constexpr std::int64_t kRowBytes = kWidth * sizeof(float);
    upcoming = {upcoming.bytes + p.depth * kRowBytes, (kRowBytes * kMostRows - 1) / p.rows + 1};
  }
  for (std::int64_t column = done; column < p.columns; column += kWidth) {
    const std::int64_t last = std::min(kWidth, p.columns - column) - 1;
    for (std::int64_t row = 0; row < p.rows; upcoming.bytes += upcoming.step * p.depth) {
      // The last two blocks share their rows evenly, since a thin one wastes loads.
      const std::int64_t left = p.rows - row;
      const std::int64_t rows =
          left <= kMostRows ? left : std::min<std::int64_t>(kMostRows, (left + 1) / 2);
      kBlocks[(rows - 1) * kMostVectors + last / kLanes](p, row, column, last % kLanes + 1,
                                                         upcoming);
      row += rows;
    }
  }
}

void multiply_blocks(const PanelMatmul& p) {
  if (p.depth <= kCachedDepth || p.rows <= kMostRows) {
    multiply_cached_blocks(p);
    return;
  }
  const std::int64_t parts = (p.depth - 1) / kCachedDepth + 1;
  PanelMatmul part = p;
  for (std::int64_t i = 0; i < parts; ++i) {
    part.depth = p.depth * (i + 1) / parts - p.depth * i / parts;
    multiply_cached_blocks(part);
    part.lhs += part.depth;
    part.rhs += part.depth * p.rhs_stride;
    part.start = p.result;
    part.start_stride = p.result_stride;
  }
}

constexpr std::int64_t kBandRows = 120;

// Up to kBandRows by kWidth of a deep matmul. Its runs are added up in float64.
void multiply_deep_band(const PanelMatmul& p) {
  std::array<float, kBandRows * kWidth> sums;
  std::array<double, kBandRows * kWidth> totals;
  const std::int64_t count = p.rows * p.columns;
  std::fill_n(totals.begin(), count, 0);
  PanelMatmul run = p;
  run.result = sums.data();
  run.result_stride = p.columns;
  for (std::int64_t k = 0; k < p.depth; k += kLongestRun, run.start = nullptr) {
    run.lhs = p.lhs + k;
    run.rhs = p.rhs + k * p.rhs_stride;
    run.depth = std::min(kLongestRun, p.depth - k);
    multiply_blocks(run);
    for (std::int64_t i = 0; i < count; ++i) totals[i] += sums[i];
  }
  for (std::int64_t row = 0; row < p.rows; ++row) {
    std::copy_n(&totals[row * p.columns], p.columns, p.result + row * p.result_stride);
  }
}

}  // namespace

std::int64_t sweep_width() { return std::max(kWidth, kVectorFloats); }

void multiply_any_depth(const PanelMatmul& p) {
  if (p.depth <= kLongestRun) {
    multiply_blocks(p);
    return;
  }
  for (std::int64_t column = 0; column < p.columns; column += kWidth) {
    for (std::int64_t row = 0; row < p.rows; row += kBandRows) {
      PanelMatmul band = p;
      band.lhs += row * p.lhs_stride;
      band.rhs += column;
      if (p.start != nullptr) band.start += row * p.start_stride + column;
      band.result += row * p.result_stride + column;
      band.rows = std::min(kBandRows, p.rows - row);
      band.columns = std::min(kWidth, p.columns - column);
      multiply_deep_band(band);
    }
  }
}

}  // namespace fuseline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fuseline::cpu {

HWY_EXPORT(sweep_width);
HWY_EXPORT(multiply_any_depth);

std::int64_t panel_width() { return HWY_DYNAMIC_DISPATCH(sweep_width)(); }

void multiply_panel(const PanelMatmul& matmul) { HWY_DYNAMIC_DISPATCH(multiply_any_depth)(matmul); }

}  // namespace fuseline::cpu
#endif
