// The two products of a step of the streaming attention kernel, for one warp.
//
// Float32 goes through TF32. Under kIsStrict each operand is the sum of two TF32 numbers, and each
// step's sums start at zero, since the tensor cores round their sums toward zero.
#pragma once

#include "backends/cuda/kernels/attention/tiles.cuh"

namespace fuseline::cuda {

constexpr int kFragmentDepth = kFragmentBytes / kElementBytes;
constexpr int kQueryDepths = (kKeyWidth + kFragmentDepth - 1) / kFragmentDepth;
constexpr int kValueFragments = kSliceWidth / 8;

using WeightedValues = Sums<kValueFragments>;

// An operand of mma: 4 words on the left, and 2 on the right.
template <int kWords>
struct Fragment {
  Fragment() = default;
  FUSELINE_INLINE explicit Fragment(const unsigned* elements, bool rounds = kIsFloat32) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const float element = __uint_as_float(elements[i]);
      words[i] = rounds ? ptx::round_to_tf32(element) : elements[i];
      if constexpr (kIsStrict) rests[i] = __float_as_uint(element - __uint_as_float(words[i]));
    }
  }

  unsigned words[kWords];
  unsigned rests[kWords];  // Under kIsStrict.
};

FUSELINE_INLINE void mma(float (&sums)[4], const unsigned (&a)[4], const unsigned* b) {
  const uint4 left = {a[0], a[1], a[2], a[3]};
  if constexpr (kIsFloat32) {
    ptx::warp_mma_tf32(sums, left, b);
  } else if constexpr (kIsSame<Element, Half>) {
    ptx::warp_mma(sums, left, b);
  } else {
    ptx::warp_mma_bfloat16(sums, left, b);
  }
}

FUSELINE_INLINE void multiply_add(float (&sums)[4], float (&corrections)[4], const Fragment<4>& a,
                                  const Fragment<2>& b) {
  mma(sums, a.words, b.words);
  if constexpr (kIsStrict) {
    mma(corrections, a.rests, b.words);
    mma(corrections, a.words, b.rests);
  }
}

// An infinite operand makes the correction NaN, where the sum alone is right.
FUSELINE_INLINE float corrected(float sum, float correction) {
  return kIsStrict && isfinite(sum) ? sum + correction : sum;
}

// The warp's queries, which stay in registers.
class Queries {
 public:
  FUSELINE_INLINE Queries(const Element* first, int64_t stride, int count) {
#pragma unroll
    for (int query = 0; query < kThreadQueries; ++query) {
      const int row = thread_row() + 8 * query;
#pragma unroll
      for (int half = 0; half < 2 * kQueryDepths; ++half) {
        const int column = (half * kChunkBytes + lane_in_quad() * 4) / kElementBytes;
        words_[query / 2][half / 2][half % 2 * 2 + query % 2] =
            row < count && column < kKeyWidth ? load_word(first + row * stride, column) : 0;
      }
    }
  }

  // `keys` is the step's first row in shared memory.
  FUSELINE_INLINE Scores times(ptx::SharedAddress keys) const {
    const int column = lane() % 8;  // Of the scores.
    const int row = lane() / 16 * 8 + (kIsFloat32 ? column / 2 + column % 2 * 4 : column);
    const ptx::SharedAddress first = keys + row * kKeyPitch + lane() / 8 % 2 * kChunkBytes;
    Scores sums;
    Scores corrections;
#pragma unroll
    for (int depth = 0; depth < kQueryDepths; ++depth) {
      Fragment<4> left[kQueryFragments];
#pragma unroll
      for (int m = 0; m < kQueryFragments; ++m) left[m] = fragment(m, depth);
#pragma unroll
      for (int pair = 0; pair < kKeyFragments; pair += 2) {
        unsigned words[4];
        ptx::load_matrices(words, first + 8 * pair * kKeyPitch + depth * kFragmentBytes);
#pragma unroll
        for (int n = pair; n < pair + 2; ++n) {
          const Fragment<2> right(words + n % 2 * 2);
#pragma unroll
          for (int m = 0; m < kQueryFragments; ++m) {
            multiply_add(sums.parts[m][n], corrections.parts[m][n], left[m], right);
          }
        }
      }
    }
#pragma unroll
    for (int query = 0; query < kThreadQueries; ++query) {
#pragma unroll
      for (int i = 0; i < kThreadKeys; ++i) {
        float& sum = sums.at(query, i);
        sum = corrected(sum, corrections.at(query, i));
      }
    }
    return sums;
  }

 private:
  static FUSELINE_INLINE unsigned load_word(const Element* row, int column) {
    if constexpr (kIsFloat32 || kRowsAreAligned) {
      return *reinterpret_cast<const unsigned*>(row + column);
    } else {
      const auto* halves = reinterpret_cast<const uint16_t*>(row + column);
      return halves[0] | (column + 1 < kKeyWidth ? unsigned{halves[1]} << 16 : 0);
    }
  }

  // Split once and for all, strict queries would take twice the registers.
  FUSELINE_INLINE Fragment<4> fragment(int m, int depth) const {
    unsigned words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = kIsStrict ? ptx::opaque(words_[m][depth][i]) : words_[m][depth][i];
    }
    return Fragment<4>(words);
  }

  unsigned words_[kQueryFragments][kQueryDepths][4];
};

// A step's weights, as left operands.
class Weights {
 public:
  Weights() = default;
  FUSELINE_INLINE explicit Weights(const Scores& weights) {
#pragma unroll
    for (int m = 0; m < kQueryFragments; ++m) {
#pragma unroll
      for (int depth = 0; depth < kDepths; ++depth) {
        unsigned words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if constexpr (kIsFloat32) {
            words[i] = __float_as_uint(weights.parts[m][depth][i % 2 * 2 + i / 2]);
          } else {
            const float* two = weights.parts[m][2 * depth + i / 2] + i % 2 * 2;
            words[i] = pack_pair<Element>(two[0], two[1]);
          }
        }
        // The tensor cores truncate float32 weights, but then in their sum too.
        parts_[m][depth] = Fragment<4>(words, kIsStrict);
      }
    }
  }

  // Each query's sum of the weights as they were rounded, in every column.
  FUSELINE_INLINE Sums<1> sums() const {
    constexpr unsigned kOnes = kIsFloat32               ? 0x3F800000
                               : kIsSame<Element, Half> ? 0x3C003C00
                                                        : 0x3F803F80;
    const unsigned ones[2] = {kOnes, kOnes};
    Sums<1> sums;
#pragma unroll
    for (int depth = 0; depth < kDepths; ++depth) {
#pragma unroll
      for (int m = 0; m < kQueryFragments; ++m) {
        mma(sums.parts[m][0], parts_[m][depth].words, ones);
        if constexpr (kIsStrict) mma(sums.parts[m][0], parts_[m][depth].rests, ones);
      }
    }
    return sums;
  }

  // `values` is the step's first row in shared memory.
  FUSELINE_INLINE void add_times(ptx::SharedAddress values, WeightedValues& sums) const {
    if constexpr (kIsFloat32) {
      add_times_floats(values, sums);
    } else {
      add_times_halves(values, sums);
    }
  }

 private:
  static constexpr int kDepths = kStepKeys / kFragmentDepth;

  FUSELINE_INLINE void add_times_halves(ptx::SharedAddress values, WeightedValues& sums) const {
    const ptx::SharedAddress first = values + lane() % 16 * kValuePitch + lane() / 16 * kChunkBytes;
#pragma unroll
    for (int depth = 0; depth < kDepths; ++depth) {
#pragma unroll
      for (int n = 0; n + 1 < kValueFragments; n += 2) {
        unsigned right[4];
        ptx::load_matrices_transposed(right, first + 16 * depth * kValuePitch + n * kChunkBytes);
#pragma unroll
        for (int m = 0; m < kQueryFragments; ++m) {
          mma(sums.parts[m][n], parts_[m][depth].words, right);
          mma(sums.parts[m][n + 1], parts_[m][depth].words, right + 2);
        }
      }
    }
  }

  FUSELINE_INLINE void add_times_floats(ptx::SharedAddress values, WeightedValues& sums) const {
    constexpr int kPitch = kValuePitch / 4;
    const unsigned* first = in_shared<unsigned>(values) + first_thread_key() * kPitch + quad();
#pragma unroll
    for (int n = 0; n < kValueFragments; ++n) {
      Sums<2> own;  // Under kIsStrict: the step's sums, and their corrections.
#pragma unroll
      for (int depth = 0; depth < kDepths; ++depth) {
        const unsigned* value = first + 8 * depth * kPitch + 8 * n;
        const unsigned words[2] = {value[0], value[kPairedKeyDistance * kPitch]};
        const Fragment<2> right(words);
#pragma unroll
        for (int m = 0; m < kQueryFragments; ++m) {
          multiply_add(kIsStrict ? own.parts[m][0] : sums.parts[m][n], own.parts[m][1],
                       parts_[m][depth], right);
        }
      }
#pragma unroll
      for (int i = 0; kIsStrict && i < 2 * kThreadQueries; ++i) {
        sums.at(i / 2, 2 * n + i % 2) += corrected(own.at(i / 2, i % 2), own.at(i / 2, 2 + i % 2));
      }
    }
  }

  Fragment<4> parts_[kQueryFragments][kDepths];
};

}  // namespace fuseline::cuda
