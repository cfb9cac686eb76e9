// Vectors of elements that lie a few places apart. Like Highway's own headers, this one is included
// once for each instruction set.
#if defined(FUSELINE_CPU_STRIDED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FUSELINE_CPU_STRIDED_INL_H
#undef FUSELINE_CPU_STRIDED_INL_H
#else
#define FUSELINE_CPU_STRIDED_INL_H
#endif

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace fuseline::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Lane i is from[i * kStep], for 0 or a power of two. It also reads any gaps, and one more: after
// the last element or, if that `kEndsRow`, before the first.
template <int kStep, bool kEndsRow, class Tag>
HWY_INLINE hn::Vec<Tag> load_every(Tag tag, const hn::TFromD<Tag>* from) {
  if constexpr (kStep == 0) {
    return hn::Set(tag, *from);
  } else if constexpr (kStep == 1 || hn::MaxLanes(Tag()) == 1) {
    return hn::LoadU(tag, from);
  } else {
    constexpr int kHalf = kStep / 2;
    if (kEndsRow) from -= kHalf;
    const auto low = load_every<kHalf, kEndsRow>(tag, from);
    const auto high = load_every<kHalf, kEndsRow>(tag, from + kHalf * hn::MaxLanes(tag));
    return kEndsRow ? ConcatOdd(tag, high, low) : ConcatEven(tag, high, low);
  }
}

}  // namespace fuseline::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
