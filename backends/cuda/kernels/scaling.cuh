// The powers of two of ops/fused/scaled.h.
#pragma once

#include "backends/cuda/kernels/element.cuh"

namespace fuseline::cuda::scaling {

constexpr int kBias = 127;
constexpr int kTopExponent = 14;
constexpr int kMostShift = 100;
constexpr int kInfinite = 255;

__device__ __forceinline__ float power_of_two(int power) {
  return __int_as_float((power + kBias) << 23);
}

template <int kLeast>
__device__ __forceinline__ int block_shift(int exponent) {
  const int wanted = min(max(exponent, kBias + kLeast), kBias + kTopExponent);
  return exponent == kInfinite ? 0 : min(wanted - exponent, kMostShift);
}

// Of four biased exponents, the top bit of each that is neither zero nor within [kLow, kHigh].
template <int kLow, int kHigh>
__device__ __forceinline__ unsigned outliers(unsigned exponents) {
  const auto at_least = [&](unsigned bound) {
    const unsigned carries = (exponents & 0x7F7F7F7F) + (256 - bound) % 128 * 0x01010101;
    return bound > 128 ? carries & exponents : carries | exponents;
  };
  return ((at_least(1) & ~at_least(kBias + kLow)) | at_least(kBias + kHigh + 1)) & 0x80808080;
}

// The exponents of the blocks of one row.
template <int kBlocks>
struct RowExponents {
  unsigned words[(kBlocks + 3) / 4] = {};

  __device__ __forceinline__ void load(const uint8_t* all, uint64_t row) {
    all += row * kBlocks;
#pragma unroll
    for (int i = 0; i < kBlocks; i += kBlocks % 4 == 0 ? 4 : 1) {
      words[i / 4] |= kBlocks % 4 == 0 ? *reinterpret_cast<const unsigned*>(all + i)
                                       : unsigned{all[i]} << i % 4 * 8;
    }
  }

  __device__ __forceinline__ int operator[](int block) const {
    unsigned word = words[0];  // Only constants can index registers.
#pragma unroll
    for (int w = 1; w < (kBlocks + 3) / 4; ++w) word = block / 4 == w ? words[w] : word;
    return word >> block % 4 * 8 & 0xFF;
  }

  __device__ __forceinline__ int highest_finite() const {
    int highest = 0;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      highest = max(highest, ((*this)[block] + 1) & kInfinite);
    }
    return max(highest - 1, 0);
  }
};

}  // namespace fuseline::cuda::scaling
