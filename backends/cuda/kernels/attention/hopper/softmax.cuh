// The Hopper attention kernel's softmax: from a warp's sums to its weights, in wgmma's registers.
//
// Lane 4g + q holds queries g and g + 8 of the warp's 16. Sums 2w and 2w + 1 are neighbouring keys
// of query w % 2, and become word w of the weights. A score is `scale` times its sum.
//
// A weight is e^(score - peak) * 2^kPeakExponent, where the peak is some score of the query, and
// need not be its largest. A step does not look for a maximum: it computes the weights and then
// asks whether one is too large, which costs a quarter of an instruction for each score. If so, a
// careful step raises the peak and computes them again.
#pragma once

#include "backends/cuda/kernels/approximate.cuh"
#include "backends/cuda/kernels/attention/hopper/work.cuh"

namespace fuseline::cuda::hopper_attention {

constexpr bool kBFloat16 = kIsSame<Element, BFloat16>;
constexpr int kSums = kTile / 2;
constexpr int kWords = kTile / 4;
using Sums = float[kSums];
using Weights = unsigned[kWords];

FUSELINE_INLINE float2 unpack(unsigned word) {
  return kBFloat16 ? float2{__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000)}
                   : ptx::unpack_half(word);
}

// Turns the sums into scores, as float32 arithmetic would, under the mask that a row's notes give.
FUSELINE_INLINE void apply_mask(Sums& sums, float scale, ptx::SharedAddress notes) {
  const int first_key = lane() % 4 * 2;
#pragma unroll
  for (int i = 0; i < kSums; i += 4) {
    const float2 added = ptx::load_shared_pair(notes + (2 * i + first_key) * 4);
    unsigned replaced = 0;
    if constexpr (kMaskReplaces) {
      replaced = ptx::load_shared(notes + kLayout.replaced_offset + i / 16 * 4) >> first_key;
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float term = j % 2 == 0 ? added.x : added.y;
      sums[i + j] = replaced >> (2 * i % 32 + j % 2) & 1 ? term : fmaf(sums[i + j], scale, term);
    }
  }
}

// One lane's share of the softmax of 16 queries.
class Softmax {
 public:
  // Takes the peaks from an item's first tile. In bfloat16 its first 8 keys are sample enough.
  FUSELINE_INLINE void start(const Sums& sums, float scale) {
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      peak_[query] = __fmul_rn(largest<kSampledSums>(sums, query), scale);
    }
  }

  // Whether quick steps may follow. They round peak * log2(e), which a huge peak does not bear.
  FUSELINE_INLINE bool is_settled() const {
    return __all_sync(~0U, fabsf(peak_[0]) < 4096.0F && fabsf(peak_[1]) < 4096.0F);
  }

  // These two return false, in the whole warp, if a weight is too large or NaN.
  FUSELINE_INLINE bool quick_step(Weights& weights, const Sums& sums, float scale) const {
    return weigh(weights, sums, [&](float sum, int query) {
      return fmaf(sum, scale * kLog2E, fmaf(peak_[query], -kLog2E, kPeakExponent));
    });
  }
  FUSELINE_INLINE bool exact_step(Weights& weights, const Sums& sums, float scale) const {
    return weigh_from(peak_, weights, sums, scale);
  }

  // Rescales the `output` for the new peaks.
  template <int kOutputs>
  FUSELINE_INLINE void careful_step(Weights& weights, const Sums& sums, float scale,
                                    float (&output)[kOutputs]) {
    float origin[2], factor[2];
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const float before = fmaxf(peak_[query], -infinity());  // Without any NaN.
      peak_[query] = fmaxf(before, __fmul_rn(largest<kSums>(sums, query), scale));
      origin[query] = peak_[query] == -infinity() ? 0 : peak_[query];
      factor[query] = ptx::approximate_power_of_two((before - origin[query]) * kLog2E);
    }
    weigh_from(origin, weights, sums, scale);
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) output[i] *= factor[i / 2 % 2];
  }

 private:
  static constexpr float kLog2E = approximate::kLog2E;
  // In bfloat16, weights stay under 2^41, so scores may pass the peak by 50. In float16 they stay
  // finite, so by 6.9; they are normal down to 14 below it.
  static constexpr float kPeakExponent = kBFloat16 ? -32 : 6;
  static constexpr int kSampledSums = kBFloat16 ? 4 : kSums;
  static constexpr unsigned kTooLargeBits = kBFloat16 ? (127 + 41) << 7 : 0x7C00;

  template <class Exponent>
  FUSELINE_INLINE static bool weigh(Weights& weights, const Sums& sums, Exponent exponent) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      weights[w] =
          pack_pair<Element>(ptx::approximate_power_of_two(exponent(sums[2 * w], w % 2)),
                             ptx::approximate_power_of_two(exponent(sums[2 * w + 1], w % 2)));
    }
    unsigned most = weights[0];
#pragma unroll
    for (int w = 1; w < kWords; w += 2) {
      most = __vimax3_u16x2(most, weights[w], weights[w + 1 < kWords ? w + 1 : w]);
    }
    return !__any_sync(~0U, (most + (0x8000 - kTooLargeBits) * 0x10001 | most) & 0x80008000);
  }

  FUSELINE_INLINE static bool weigh_from(const float (&origin)[2], Weights& weights,
                                         const Sums& sums, float scale) {
    return weigh(weights, sums, [&](float sum, int query) {
      return fmaf(__fmul_rn(sum, scale) - origin[query], kLog2E, kPeakExponent);
    });
  }

  // Among the first `kCount` sums of each lane.
  template <int kCount>
  FUSELINE_INLINE static float largest(const Sums& sums, int query) {
    float chains[2] = {sums[2 * query], sums[2 * query + 1]};
#pragma unroll
    for (int i = 4 + 2 * query; i < kCount; i += 4) {
      chains[0] = fmaxf(chains[0], sums[i]);
      chains[1] = fmaxf(chains[1], sums[i + 1]);
    }
    float peak = fmaxf(chains[0], chains[1]);
    peak = fmaxf(peak, __shfl_xor_sync(~0U, peak, 1));
    return fmaxf(peak, __shfl_xor_sync(~0U, peak, 2));
  }

  float peak_[2];
};

}  // namespace fuseline::cuda::hopper_attention
