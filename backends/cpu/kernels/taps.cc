#include "backends/cpu/kernels/taps.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/taps.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/cpu/kernels/math-inl.h"
#include "hwy/cache_control.h"

HWY_BEFORE_NAMESPACE();
namespace fuseline::cpu::HWY_NAMESPACE {
namespace {

// The block of sums that stays in registers. Loads of the signal are not aligned and cost more than
// those of weights, so it is taller than it is wide.
constexpr int kMostRows = 6;
constexpr int kMostVectors = HWY_TARGET == HWY_AVX2 ? 2 : 4;

template <int kRows, int kVectors>
void add_block(const TapSums& t, std::int64_t row, std::int64_t column) {
  Floats block[kRows][kVectors];
  const float* weights[kRows];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    weights[r] = t.weights + (row + r) * t.weight_stride;
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) block[r][v] = splat(0);
  }
  const float* signal = t.signal + column;
  const std::int32_t* offsets = t.offsets;
  const std::int64_t depth = t.depth;
#pragma GCC unroll 2
  for (std::int64_t k = 0; k < depth; ++k) {
    const float* line = signal + offsets[k];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Floats weight = splat(weights[r][k]);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        block[r][v] = hn::MulAdd(weight, load(line + std::int64_t{v} * kLanes), block[r][v]);
      }
    }
  }
  const bool is_first = t.is_first;
  const std::int64_t stride = t.sum_stride;
  float* sums = t.sums + row * stride + column;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r, sums += stride) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      float* at = sums + std::int64_t{v} * kLanes;
      store(is_first ? block[r][v] : block[r][v] + load(at), at);
    }
  }
}

template <int... kIndex>
constexpr auto block_table(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array{&add_block<kIndex / kMostVectors + 1, kIndex % kMostVectors + 1>...};
}

// Fetches rows in so many equal shares.
class Prefetcher {
 public:
  Prefetcher(const UpcomingRows& rows, std::int64_t shares)
      : rows_(rows), share_((rows.rows + shares - 1) / shares) {}

  void fetch_share() {
    constexpr std::int64_t kLineFloats = 16;
    for (const std::int64_t end = std::min(next_ + share_, rows_.rows); next_ < end; ++next_) {
      for (std::int64_t column = 0; column < rows_.columns; column += kLineFloats) {
        hwy::Prefetch(rows_.first + next_ * rows_.stride + column);
      }
    }
  }

 private:
  UpcomingRows rows_;
  std::int64_t share_;
  std::int64_t next_ = 0;
};

}  // namespace

void add_blocks(const TapSums& t) {
  static constexpr auto kBlocks =
      block_table(std::make_integer_sequence<int, kMostRows * kMostVectors>());
  constexpr std::int64_t kWidth = kMostVectors * kLanes;
  const std::int64_t across = (t.columns + kWidth - 1) / kWidth;
  const std::int64_t blocks = across * ((t.rows + kMostRows - 1) / kMostRows);
  std::array ahead = {Prefetcher(t.upcoming[0], blocks), Prefetcher(t.upcoming[1], blocks)};
  for (std::int64_t row = 0; row < t.rows;) {
    // The last two blocks share their rows evenly, since a thin one wastes loads.
    const std::int64_t left = t.rows - row;
    const std::int64_t rows =
        left <= kMostRows ? left : std::min<std::int64_t>(kMostRows, (left + 1) / 2);
    const std::int64_t next = std::min(row + rows, t.rows - 1);
    Prefetcher weights({t.weights + next * t.weight_stride, t.weight_stride,
                        std::min<std::int64_t>(kMostRows, t.rows - next), t.depth},
                       across);
    for (std::int64_t column = 0; column < t.columns; column += kWidth) {
      const std::int64_t vectors = std::min(kWidth, t.columns - column) / kLanes;
      weights.fetch_share();
      for (Prefetcher& prefetcher : ahead) prefetcher.fetch_share();
      kBlocks[(rows - 1) * kMostVectors + vectors - 1](t, row, column);
    }
    row += rows;
  }
}

}  // namespace fuseline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fuseline::cpu {

HWY_EXPORT(add_blocks);

void add_taps(const TapSums& taps) { HWY_DYNAMIC_DISPATCH(add_blocks)(taps); }

}  // namespace fuseline::cpu
#endif
