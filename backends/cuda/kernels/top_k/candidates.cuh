// What the kernels of TopK share; simple/top_k.cc puts them together. Each takes rows of candidates
// and leaves fewer, or the same in a better order. Equal values always stay in order of position.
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

struct Candidates {
  Bits* values;
  int64_t* positions;
};

// The sizes of one launch.
struct RowSizes {
  int64_t rows;
  int64_t length;
  int64_t kept;      // The length of a row that it leaves.
  int64_t is_input;  // If so there are no positions yet, and each is its place in the row.
};

__device__ __forceinline__ int64_t position_of(const Candidates& from, const RowSizes& sizes,
                                               int64_t row, int64_t place) {
  return sizes.is_input ? place : from.positions[row * sizes.length + place];
}

__device__ __forceinline__ void keep(const Candidates& from, const Candidates& to,
                                     const RowSizes& sizes, int64_t row, int64_t place,
                                     int64_t rank) {
  const int64_t position = position_of(from, sizes, row, place);
  to.values[row * sizes.kept + rank] = from.values[row * sizes.length + place];
  to.positions[row * sizes.kept + rank] = position;
}

__device__ __forceinline__ unsigned lanes_before() {
  return (1U << threadIdx.x % kWarpThreads) - 1;
}

}  // namespace fuseline::cuda
