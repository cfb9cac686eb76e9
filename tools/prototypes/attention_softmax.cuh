// The attention kernel's softmax: from a warp's scores to its weights, both in wgmma's registers.
//
// Lane 4g + q holds queries g and g + 8 of the warp's 16. Scores 2w and 2w + 1 are neighbouring
// keys of query w % 2, and become word w of the weights.
//
// A weight is e^(score - peak) * 2^kPeakExponent, where the peak is the largest score of the last
// careful step. A quick step does not look for a maximum: it computes the weights and then asks
// whether one is too large, which costs a quarter of an instruction for each score.
#pragma once

#include "backends/cuda/kernels/element.cuh"
#include "tools/prototypes/more_ptx.cuh"

#define FUSELINE_INLINE __device__ __forceinline__

namespace fuseline::cuda::attention {

constexpr float kLog2E = 1.44269504F;

FUSELINE_INLINE float infinity() { return __uint_as_float(0x7F800000); }
FUSELINE_INLINE constexpr unsigned twice(unsigned half) { return half << 16 | half; }

template <class T>
struct Format;

template <>
struct Format<BFloat16> {
  static constexpr unsigned kOne = 0x3F80;
  static constexpr unsigned kInfinity = 0x7F80;
  static constexpr unsigned kBinade = 0x80;
  // Weights stay under 2, so scores may pass the peak by 28.
  static constexpr float kPeakExponent = -40;

  FUSELINE_INLINE static unsigned pack(float low, float high) {
    return ptx::pack_bfloat16(low, high);
  }
  FUSELINE_INLINE static float2 unpack(unsigned word) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000)};
  }

  FUSELINE_INLINE static unsigned merge(unsigned a, unsigned b, unsigned c) { return a | b | c; }
  FUSELINE_INLINE static bool is_too_large(unsigned merged) { return merged & twice(0x4000); }

  // Turns each mantissa f into 2^f - 1, to 0.2% rms. The mantissa, read as a subnormal float16, is
  // a fixed-point number, so the last product rounds to the bits that are wanted.
  FUSELINE_INLINE static unsigned bend(unsigned word) {
    const unsigned f = word & twice(kBinade - 1);
    const unsigned slope = ptx::fma_halves(f, twice(0x7943), twice(0x3956));  // f * 0.329 + 0.667
    return ptx::select_bits(twice(kBinade - 1), ptx::multiply_halves(f, slope), word);
  }
};

template <>
struct Format<Half> {
  static constexpr unsigned kOne = 0x3C00;
  static constexpr unsigned kInfinity = 0x7C00;
  static constexpr unsigned kBinade = 0x400;
  // Weights stay finite, so scores may pass the peak by 6.9; they are normal down to 14 below it.
  static constexpr float kPeakExponent = 6;

  FUSELINE_INLINE static unsigned pack(float low, float high) { return ptx::pack_half(low, high); }
  FUSELINE_INLINE static float2 unpack(unsigned word) { return ptx::unpack_half(word); }

  FUSELINE_INLINE static unsigned merge(unsigned a, unsigned b, unsigned c) {
    return __vimax3_u16x2(a, b, c);
  }
  FUSELINE_INLINE static bool is_too_large(unsigned merged) {
    return (merged + twice(0x8000 - kInfinity) | merged) & twice(0x8000);
  }

  // Turns each significand m into 2^(m - 1), to 0.025% rms. The cubic maps [1, 2) into itself, and
  // 1 to 1.
  FUSELINE_INLINE static unsigned bend(unsigned word) {
    const unsigned m = ptx::select_bits(twice(kBinade - 1), word, twice(kOne));
    unsigned y = ptx::fma_halves(m, twice(0x2CF4), twice(0x9DD7));  // m * 0.0774 - 0.0057
    y = ptx::fma_halves(y, m, twice(0x379A));                       // 0.4751
    y = ptx::fma_halves(y, m, twice(0x3740));                       // 0.4531
    return ptx::select_bits(twice(kBinade - 1), y, word);
  }
};

// One lane's share of the softmax of 16 queries. Of each 16 words of weights, `kPolynomial` come
// from a polynomial, and the rest from the exponential unit. A score is `scale` times its sum.
template <class T, int kPolynomial>
class Softmax {
 public:
  FUSELINE_INLINE void reset() { peak_[0] = peak_[1] = -infinity(); }

  // Whether quick steps may follow. They round peak * log2(e), which a huge peak does not bear.
  FUSELINE_INLINE bool is_settled() const {
    return __all_sync(~0U, fmaxf(fabsf(peak_[0]), fabsf(peak_[1])) < 4096.0F);
  }

  // Returns false, in the whole warp, if a weight is too large or NaN.
  template <int kWords>
  FUSELINE_INLINE bool quick_step(unsigned (&weights)[kWords], const float (&sums)[2 * kWords],
                                  float scale) const {
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const float2 pair = {sums[2 * w], sums[2 * w + 1]};
      weights[w] = (w + 1) * kPolynomial / 16 > w * kPolynomial / 16
                       ? by_polynomial(pair, scale, peak_[w % 2])
                       : by_unit(pair, scale, peak_[w % 2]);
    }
    unsigned merged = weights[0];
#pragma unroll
    for (int w = 1; w < kWords; w += 2) {
      merged = F::merge(merged, weights[w], weights[w + 1 < kWords ? w + 1 : w]);
    }
    return !__any_sync(~0U, F::is_too_large(merged));
  }

  // Adds the keys' `mask` as float32 arithmetic would, raises the peak, and rescales the `output`.
  // Destroys the `sums`.
  template <int kWords, int kOutputs>
  FUSELINE_INLINE void careful_step(unsigned (&weights)[kWords], float (&sums)[2 * kWords],
                                    float scale, ptx::SharedAddress mask,
                                    float (&output)[kOutputs]) {
    float peak[2] = {peak_[0], peak_[1]};
#pragma unroll
    for (int i = 0; i < 2 * kWords; i += 4) {
      const float2 added = ptx::load_shared_pair(mask + 8 * i + threadIdx.x % 4 * 8);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums[i + j] = fmaf(sums[i + j], scale, j % 2 == 0 ? added.x : added.y);
        peak[j / 2] = fmaxf(peak[j / 2], sums[i + j]);
      }
    }
    float factor[2];
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      peak[query] = fmaxf(peak[query], __shfl_xor_sync(~0U, peak[query], 1));
      peak[query] = fmaxf(peak[query], __shfl_xor_sync(~0U, peak[query], 2));
      const float before = peak_[query];
      peak_[query] = peak[query];
      if (peak[query] == -infinity()) peak[query] = 0;
      factor[query] = ptx::approximate_power_of_two((before - peak[query]) * kLog2E);
    }
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const auto weight = [&](float score) {
        return ptx::approximate_power_of_two(fmaf(score - peak[w % 2], kLog2E, F::kPeakExponent));
      };
      weights[w] = F::pack(weight(sums[2 * w]), weight(sums[2 * w + 1]));
    }
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) output[i] *= factor[i / 2 % 2];
  }

 private:
  using F = Format<T>;

  FUSELINE_INLINE static unsigned by_unit(float2 sums, float scale, float peak) {
    const float offset = fmaf(peak, -kLog2E, F::kPeakExponent);
    return F::pack(ptx::approximate_power_of_two(fmaf(sums.x, scale * kLog2E, offset)),
                   ptx::approximate_power_of_two(fmaf(sums.y, scale * kLog2E, offset)));
  }

  // The exponent, as a fixed-point number, is nearly the weight's bits: only the mantissa is
  // straight where it should be bent. It is first found as a share of the way down from infinity to
  // zero, so that saturation clamps it at both ends and turns NaN into infinity.
  FUSELINE_INLINE static unsigned by_polynomial(float2 sums, float scale, float peak) {
    constexpr float kWay = F::kInfinity;
    constexpr float kSlope = kLog2E * F::kBinade / kWay;
    constexpr float kAtPeak = 1 - (F::kOne + F::kPeakExponent * F::kBinade) / kWay;
    const float offset = fmaf(peak, kSlope, kAtPeak);
    const auto bits = [&](float sum) {
      const float down = ptx::saturated_fma(sum, scale * -kSlope, offset);
      return __float_as_uint(fmaf(down, -kWay, 0x1p23F + kWay));
    };
    return F::bend(__byte_perm(bits(sums.x), bits(sums.y), 0x5410));
  }

  float peak_[2];
};

}  // namespace fuseline::cuda::attention
