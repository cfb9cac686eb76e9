// The order of a sort, as that of unsigned integers. ops/sort_keys.h is the host's.
//
// Left open: Element, kLargest.
#pragma once

#include "backends/cuda/kernels/codegen/pack.cuh"

namespace fuseline::cuda {

using Bits = Unsigned<sizeof(Element)>;
using Key = Unsigned<(sizeof(Element) > 4 ? 8 : 4)>;
constexpr int kKeyBits = 8 * sizeof(Element);
constexpr Key kLastKey = kHighest<Bits>;

// The lower a value's key, the earlier it comes. Both zeros have one key, as have all NaNs.
__device__ __forceinline__ Key key_of(Bits value) {
  constexpr Key kSign = Key{1} << (kKeyBits - 1);
  Key key = value;
  if constexpr (kIsFloating<Compute<Element>>) {
    constexpr int kFractionBits = kIsSame<Element, Half>       ? 10
                                  : kIsSame<Element, BFloat16> ? 7
                                  : kIsSame<Element, float>    ? 23
                                                               : 52;
    constexpr Key kInfinity = kSign - (Key{1} << kFractionBits % kKeyBits);
    const Key magnitude = key & ~kSign;
    key = magnitude > kInfinity ? kLastKey : key < kSign ? kSign + magnitude : kSign - magnitude;
  } else if constexpr (kLowest<Compute<Element>> != 0) {
    key ^= kSign;
  }
  return kLargest ? key ^ kLastKey : key;
}

}  // namespace fuseline::cuda
