// The arguments of the streaming attention kernel and of its merge, and how both end a query.
//
// Left open: Element, kValueWidth, kBatchAxes, kSideCount, kHasGate, kZeroIfAllHidden, kZeroIfNan.
#pragma once

#include "backends/cuda/kernels/approximate.cuh"

namespace fuseline::cuda {

enum Operand { kQuery, kKey, kValue, kGate, kResult, kFirstSide };
constexpr int kOperands = kFirstSide + kSideCount;

struct BatchIndex {
  int along[kBatchAxes];
};

// In elements.
struct Strides {
  int64_t offset;
  int64_t batch[kBatchAxes];
  int64_t query;
  int64_t key;

  FUSELINE_INLINE int64_t at(const BatchIndex& index, int query_index) const {
    int64_t sum = offset + query_index * query;
#pragma unroll
    for (int axis = 0; axis < kBatchAxes; ++axis) sum += index.along[axis] * batch[axis];
    return sum;
  }
};

// No size, nor the product of the batch's, reaches 2^31.
struct Problem {
  int64_t batch[kBatchAxes];  // Innermost first.
  int64_t queries;
  int64_t keys;
  int64_t causal_offset;
  int64_t splits;  // The blocks that share a query's keys. Several leave their work to the merge.
  int64_t split_keys;
  Strides strides[kOperands];

  FUSELINE_INLINE BatchIndex batch_index(unsigned flat) const {
    BatchIndex index;
#pragma unroll
    for (int axis = 0; axis < kBatchAxes; ++axis) {
      const auto extent = static_cast<unsigned>(batch[axis]);
      index.along[axis] = axis + 1 < kBatchAxes ? flat % extent : flat;
      flat /= extent;
    }
    return index;
  }
};

struct Buffers {
  void* operands[kOperands];
  float* partials;                        // [batch, queries, splits, kPartialWidth]
  const void* side_ends[kSideCount + 1];  // Of their tensors. The last is spare.
};

// What a split leaves of a query: its weighted values, and then these two.
constexpr int kReferenceColumn = kValueWidth;
constexpr int kWeightSumColumn = kValueWidth + 1;
constexpr int kPartialWidth = kValueWidth + 2;

template <class S = Element>
FUSELINE_INLINE S* row_of(int operand, const Problem& problem, const Buffers& buffers,
                          const BatchIndex& batch, int query = 0) {
  return static_cast<S*>(buffers.operands[operand]) + problem.strides[operand].at(batch, query);
}

FUSELINE_INLINE float infinity() { return __int_as_float(0x7F800000); }

// The lowest finite float. As a first reference, it lets scores of minus infinity weigh zero.
constexpr float kLowestScore = -0x1.FFFFFEp127F;

// Scores of -1e9 keep their differences only if they are subtracted before anything multiplies
// them.
FUSELINE_INLINE float weight_of(float score, float reference) {
  return ptx::approximate_power_of_two((score - reference) * approximate::kLog2E);
}

// What multiplies a query's weighted values.
FUSELINE_INLINE float normalizer(float weight_sum, const Problem& problem) {
  const bool is_blind = problem.keys == 0 || (kZeroIfAllHidden && weight_sum == 0) ||
                        (kZeroIfNan && isnan(weight_sum));
  return is_blind ? 0 : __fdividef(1, weight_sum);
}

}  // namespace fuseline::cuda
