#include "backends/cpu/kernels/depthwise.h"

#include <algorithm>

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/depthwise.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/cpu/kernels/math-inl.h"
#include "backends/cpu/kernels/strided-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fuseline::cpu::HWY_NAMESPACE {
namespace {

// Goes down one vector of columns, so that each row of the input is loaded once for all its taps.
template <int kStride, bool kMeetsPadding, class Tag>
HWY_INLINE void walk_column(Tag tag, const Depthwise& work, std::int64_t channel,
                            std::int64_t column, bool starts_outside, bool ends_outside) {
  using Vector = hn::Vec<Tag>;
  Vector weights[9];
  for (int i = 0; i < 9; ++i) weights[i] = hn::Set(tag, work.weights[9 * channel + i]);
  const Vector bias = hn::Set(tag, work.bias[channel]);
  const Vector lowest = hn::Set(tag, work.bounds.lowest);
  const Vector highest = hn::Set(tag, work.bounds.highest);
  const auto left_padding = hn::FirstN(tag, starts_outside ? 1 : 0);
  const auto right_inside = hn::FirstN(tag, hn::MaxLanes(tag) - (ends_outside ? 1 : 0));

  std::int64_t row = work.top;
  const float* from = work.input + (channel * work.input_rows + row) * work.input_columns +
                      work.left + column * kStride;
  Vector left = bias;
  Vector middle = bias;
  Vector right = bias;
  const auto load_row = [&](bool may_be_padding) HWY_ATTR {
    if (may_be_padding && (row < 0 || row >= work.input_rows)) {
      left = middle = right = hn::Zero(tag);
    } else {
      left = load_every<kStride, false>(tag, from);
      middle = load_every<kStride, true>(tag, from + 1);
      right = load_every<kStride, false>(tag, from + 2);
      if constexpr (kMeetsPadding) {
        left = hn::IfThenZeroElse(left_padding, left);
        right = hn::IfThenElseZero(right_inside, right);
      }
    }
    ++row;
    from += work.input_columns;
  };
  const auto add_taps = [&](int first, Vector sum) HWY_ATTR {
    sum = hn::MulAdd(weights[first + 1], middle, hn::MulAdd(weights[first], left, sum));
    return hn::MulAdd(weights[first + 2], right, sum);
  };

  // These have the first row of taps, and the first two.
  load_row(true);
  Vector begun = add_taps(0, hn::Zero(tag));
  Vector nearly = begun;
  if constexpr (kStride == 1) {
    load_row(false);
    nearly = add_taps(3, begun);
    begun = add_taps(0, hn::Zero(tag));
  }
  float* to = work.result + channel * work.channel_stride + column;
  const auto finish_row = [&](bool may_meet_padding) HWY_ATTR {
    if constexpr (kStride == 2) {
      load_row(false);
      nearly = add_taps(3, begun);
    }
    load_row(may_meet_padding);
    hn::StoreU(bounded(add_taps(6, nearly) + bias, lowest, highest), tag, to);
    to += work.columns;
    if constexpr (kStride == 1) nearly = add_taps(3, begun);
    begun = add_taps(0, hn::Zero(tag));
  };
  for (std::int64_t i = 1; i < work.rows; ++i) finish_row(false);
  finish_row(true);
}

// Takes the widest vector that fits; the last one in a row overlaps the one before it.
template <int kStride, int kWidth = hn::MaxLanes(hn::ScalableTag<float>())>
void walk_columns(const Depthwise work) {
  if constexpr (kWidth > kFewestDepthwiseColumns) {
    if (work.columns < kWidth) {
      walk_columns<kStride, kWidth / 2>(work);
      return;
    }
  }
  for (Prefetch& memory : work.upcoming) {
    memory.spread_over(work.channels * ((work.columns - 1) / kWidth + 1));
  }
  for (std::int64_t channel = 0; channel < work.channels; ++channel) {
    for (std::int64_t next = 0; next < work.columns; next += kWidth) {
      for (Prefetch& memory : work.upcoming) memory.advance();
      const std::int64_t column = std::min(next, work.columns - kWidth);
      const std::int64_t first = work.left + column * kStride;
      const bool ends_outside =
          first + std::int64_t{kWidth - 1} * kStride + 2 >= work.input_columns;
      constexpr hn::CappedTag<float, kWidth> kTag;
      if (first < 0 || ends_outside) {
        walk_column<kStride, true>(kTag, work, channel, column, first < 0, ends_outside);
      } else {
        walk_column<kStride, false>(kTag, work, channel, column, false, false);
      }
    }
  }
}

}  // namespace

void walk_depthwise(const Depthwise& work) {
  (work.stride == 1 ? walk_columns<1> : walk_columns<2>)(work);
}

}  // namespace fuseline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fuseline::cpu {

HWY_EXPORT(walk_depthwise);

void convolve_depthwise(const Depthwise& work) { HWY_DYNAMIC_DISPATCH(walk_depthwise)(work); }

}  // namespace fuseline::cpu
#endif
