// A softmax in the making, for the queries of one warp.
//
// A weight is exp(score - reference), where the reference is the query's greatest score at some
// earlier time. A quick step keeps it and looks for no maximum: the sums of its weights show
// afterwards whether one grew too large. Only then is the step done again with care.
#pragma once

#include "backends/cuda/kernels/attention/matmuls.cuh"

namespace fuseline::cuda {

class RunningSoftmax {
 public:
  FUSELINE_INLINE RunningSoftmax() {
#pragma unroll
    for (float& reference : references) reference = kLowestScore;
  }

  // The same for the whole warp, as is the success of a quick step.
  FUSELINE_INLINE bool may_weigh_quickly() const { return references_are_small_; }

  // If it fails, it has changed nothing but `weights`.
  FUSELINE_INLINE bool weigh_quickly(Scores scores, Weights& weights) {
#pragma unroll
    for (int query = 0; query < kThreadQueries; ++query) {
      const float shift = -references[query] * approximate::kLog2E;
#pragma unroll
      for (int key = 0; key < kThreadKeys; ++key) {
        float& score = scores.at(query, key);
        score = kIsStrict ? weight_of(score, references[query])
                          : ptx::approximate_power_of_two(fmaf(score, approximate::kLog2E, shift));
      }
    }
    weights = Weights(scores);
    Sums<1> sums = weights.sums();
    bool fits = true;
#pragma unroll
    for (int query = 0; query < kThreadQueries; ++query) fits &= sums.at(query, 0) < kMostStepSum;
    if (!__all_sync(kWholeWarp, fits)) return false;
#pragma unroll
    for (int query = 0; query < kThreadQueries; ++query) weight_sums[query] += sums.at(query, 0);
    return true;
  }

  FUSELINE_INLINE Weights weigh_with_care(Scores scores) {
    bool are_small = true;
#pragma unroll
    for (int query = 0; query < kThreadQueries; ++query) {
      raise_reference(query, greatest_score(query, scores));
      are_small &= fabsf(references[query]) < kMostQuickReference;
#pragma unroll
      for (int key = 0; key < kThreadKeys; ++key) {
        scores.at(query, key) = weight_of(scores.at(query, key), references[query]);
      }
    }
    references_are_small_ = __all_sync(kWholeWarp, are_small);
    const Weights weights(scores);
    Sums<1> sums = weights.sums();
#pragma unroll
    for (int query = 0; query < kThreadQueries; ++query) weight_sums[query] += sums.at(query, 0);
    return weights;
  }

  float references[kThreadQueries];
  float weight_sums[kThreadQueries] = {};
  WeightedValues weighted_values;

 private:
  static constexpr float kMostStepSum = kIsSame<Element, Half> ? 0x1p16F : 0x1p24F;
  // Up to this, rounding the product of a reference and log2(e) moves a weight by under 2^-14.
  static constexpr float kMostQuickReference = 1024;

  // Under kZeroIfNan, a NaN or plus infinity hides the query's keys instead. Only the sum of its
  // weights becomes NaN, so that zero times its other sums is zero.
  FUSELINE_INLINE float greatest_score(int query, Scores& scores) {
    float greatest = scores.at(query, 0);
#pragma unroll
    for (int key = 1; key < kThreadKeys; ++key) {
      greatest = ptx::maximum(greatest, scores.at(query, key));
    }
    greatest = ptx::maximum(greatest, __shfl_xor_sync(kWholeWarp, greatest, 1));
    greatest = ptx::maximum(greatest, __shfl_xor_sync(kWholeWarp, greatest, 2));
    if (!kZeroIfNan || greatest < infinity()) return greatest;
    weight_sums[query] = greatest - greatest;
#pragma unroll
    for (int key = 0; key < kThreadKeys; ++key) scores.at(query, key) = -infinity();
    return kLowestScore;
  }

  FUSELINE_INLINE void raise_reference(int query, float score) {
    const float before = references[query];
    references[query] = fmaxf(before, score);
    const float factor = weight_of(before, references[query]);
    weight_sums[query] *= factor;
#pragma unroll
    for (int column = 0; column < 2 * kValueFragments; ++column) {
      weighted_values.at(query, column) *= factor;
    }
  }

  bool references_are_small_ = false;
};

}  // namespace fuseline::cuda
