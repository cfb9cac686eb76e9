#include "backends/cpu/kernels/pool_taps.h"

#include <algorithm>
#include <utility>

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/pool_taps.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "backends/cpu/kernels/strided-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fuseline::cpu::HWY_NAMESPACE {
namespace {

template <class Vector>
HWY_INLINE Vector larger_or_nan(Vector a, Vector b) {
  return hn::IfThenElse(hn::Or(b > a, hn::IsNaN(b)), b, a);
}

template <bool kIsMax, int kStep, bool kEndsRow, class Tag>
HWY_INLINE void pool_vector(Tag tag, const PoolTaps& work, std::int64_t taps, const float* from,
                            float* to) {
  const auto share = hn::Set(tag, work.share);
  auto total = load_every<kStep, kEndsRow>(tag, from);
  if constexpr (!kIsMax) total = total * share;
  for (std::int64_t tap = 1; tap < taps; ++tap) {
    const auto values = load_every<kStep, kEndsRow>(tag, from + tap * work.tap_stride);
    if constexpr (kIsMax) {
      total = larger_or_nan(total, values);
    } else {
      total = hn::MulAdd(values, share, total);
    }
  }
  hn::StoreU(total, tag, to);
}

// Takes the widest vector that fits; the last one in a row overlaps the one before it. A width of 1
// takes any step.
template <bool kIsMax, int kStep, int kWidth = hn::MaxLanes(hn::ScalableTag<float>())>
void pool_rows(const PoolTaps work) {
  if constexpr (kWidth > 1) {
    if (work.columns < kWidth + (kStep > 1 ? 1 : 0)) {
      pool_rows<kIsMax, kStep, (kWidth > 4 ? kWidth / 2 : 1)>(work);
      return;
    }
  }
  constexpr hn::CappedTag<float, kWidth> kTag;
  constexpr int kLaneStep = kWidth > 1 ? kStep : 1;
  const std::int64_t last = work.columns - kWidth;
  for (std::int64_t row = 0; row < work.rows; ++row) {
    const float* from = work.from + row * work.from_stride;
    float* to = work.to + row * work.to_stride;
    // The commonest windows are spared a loop over their taps.
    std::int64_t i = 0;
    for (; work.taps == 2 && i < last; i += kWidth) {
      pool_vector<kIsMax, kLaneStep, false>(kTag, work, 2, from + i * work.step, to + i);
    }
    for (; i < last; i += kWidth) {
      pool_vector<kIsMax, kLaneStep, false>(kTag, work, work.taps, from + i * work.step, to + i);
    }
    pool_vector<kIsMax, kLaneStep, true>(kTag, work, work.taps, from + last * work.step, to + last);
  }
}

// Windows that lie end to end are halved in turn, so that each element is loaded once.
template <bool kIsMax, int kTaps, class Tag>
HWY_INLINE hn::Vec<Tag> pool_halves(Tag tag, hn::Vec<Tag> share, const float* from) {
  if constexpr (kTaps == 1) {
    return kIsMax ? hn::LoadU(tag, from) : hn::LoadU(tag, from) * share;
  } else {
    constexpr int kHalf = kTaps / 2;
    const auto low = pool_halves<kIsMax, kHalf>(tag, share, from);
    const auto high = pool_halves<kIsMax, kHalf>(tag, share, from + kHalf * hn::MaxLanes(tag));
    const auto even = ConcatEven(tag, high, low);
    const auto odd = ConcatOdd(tag, high, low);
    return kIsMax ? larger_or_nan(even, odd) : even + odd;
  }
}

// Takes the widest vector that fits, which for the fewest columns is none.
template <bool kIsMax, int kTaps, int kWidth = hn::MaxLanes(hn::ScalableTag<float>())>
void pool_abutting(PoolTaps work) {
  if (work.from_stride == work.columns * kTaps && work.to_stride == work.columns) {
    work.columns *= std::exchange(work.rows, 1);
  }
  if constexpr (kWidth < 4) {
    pool_rows<kIsMax, 1, 1>(work);
  } else if (work.columns < kWidth) {
    pool_abutting<kIsMax, kTaps, kWidth / 2>(work);
  } else {
    constexpr hn::CappedTag<float, kWidth> kTag;
    const auto share = hn::Set(kTag, work.share);
    const std::int64_t last = work.columns - kWidth;
    for (std::int64_t row = 0; row < work.rows; ++row) {
      const float* from = work.from + row * work.from_stride;
      float* to = work.to + row * work.to_stride;
      for (std::int64_t next = 0; next < work.columns; next += kWidth) {
        const std::int64_t i = std::min(next, last);
        hn::StoreU(pool_halves<kIsMax, kTaps>(kTag, share, from + i * kTaps), kTag, to + i);
      }
    }
  }
}

template <bool kIsMax>
void pool_by_step(const PoolTaps& work) {
  if (work.taps == work.step && work.tap_stride == 1) {
    if (work.taps == 2) return pool_abutting<kIsMax, 2>(work);
    if (work.taps == 4) return pool_abutting<kIsMax, 4>(work);
  }
  const auto kernel = work.step == 1   ? &pool_rows<kIsMax, 1>
                      : work.step == 2 ? &pool_rows<kIsMax, 2>
                      : work.step == 4 ? &pool_rows<kIsMax, 4>
                                       : &pool_rows<kIsMax, 1, 1>;
  kernel(work);
}

}  // namespace

void pool_any_taps(const PoolTaps& work) {
  (work.is_max ? pool_by_step<true> : pool_by_step<false>)(work);
}

}  // namespace fuseline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fuseline::cpu {

HWY_EXPORT(pool_any_taps);

void pool_taps(const PoolTaps& work) {
  if (work.columns > 0) HWY_DYNAMIC_DISPATCH(pool_any_taps)(work);
}

}  // namespace fuseline::cpu
#endif
