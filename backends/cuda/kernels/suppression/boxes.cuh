// What the kernels of SuppressOverlaps share; simple/suppression.cc puts them together. A row is
// one class of one image, and its candidates come sorted by falling score.
//
// Left open: kCentered.
#pragma once

#include "backends/cuda/kernels/codegen/pack.cuh"

namespace fuseline::cuda {

// The arithmetic is that of ops/suppression.cc, bit for bit: no product is fused with a sum, and
// a NaN is kept or dropped by its side of each comparison.
struct alignas(16) Box {
  float left, right, top, bottom;

  static __device__ __forceinline__ Box from(const float* numbers) {
    const float a = numbers[0], b = numbers[1], c = numbers[2], d = numbers[3];
    if (!kCentered) return {lesser(b, d), greater(b, d), lesser(a, c), greater(a, c)};
    const float half_width = __fmul_rn(c, 0.5F);
    const float half_height = __fmul_rn(d, 0.5F);
    return {a - half_width, a + half_width, b - half_height, b + half_height};
  }

  __device__ __forceinline__ float area() const { return __fmul_rn(right - left, bottom - top); }

  __device__ __forceinline__ bool overlaps(const Box taken, float most) const {
    const float width = lesser(right, taken.right) - greater(left, taken.left);
    const float height = lesser(bottom, taken.bottom) - greater(top, taken.top);
    if (!(width > 0 && height > 0)) return false;
    const float common = __fmul_rn(width, height);
    return __fdiv_rn(common, area() + taken.area() - common) > most;
  }

  __device__ __forceinline__ bool overlaps_any(const Box* taken, const Box* end, float most) const {
    constexpr int kBatch = 4;  // Their loads are in flight together.
    bool found = false;
    for (; !found && end - taken >= kBatch; taken += kBatch) {
      Box batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = taken[i];
#pragma unroll
      for (const Box& box : batch) found |= overlaps(box, most);
    }
    for (; !found && taken < end; ++taken) found = overlaps(*taken, most);
    return found;
  }

  static __device__ __forceinline__ float lesser(float a, float b) { return b < a ? b : a; }
  static __device__ __forceinline__ float greater(float a, float b) { return a < b ? b : a; }
};

struct SuppressionMemory {
  const float* boxes;
  const float* most_overlap;
  const float* least_score;
  float* scores;           // [rows, length], sorted. That of a box which is struck out becomes NaN.
  const int64_t* order;    // [rows, length]: the box of each score.
  Box* taken;              // [rows, most]
  int64_t* taken_offsets;  // [rows, most]
  int64_t* counts;         // [rows]: of the boxes taken.
  int64_t* earlier_counts;  // [rows]: the same, before the latest round.
};

struct SuppressionSizes {
  int64_t classes;
  int64_t length;
  int64_t most;
  int64_t begin;  // The candidates of this round.
  int64_t end;
};

// One row's part of the memory.
struct SuppressionRow {
  __device__ SuppressionRow(const SuppressionMemory& all, const SuppressionSizes& sizes,
                            int64_t row)
      : boxes(all.boxes + row / sizes.classes * sizes.length * 4),
        scores(all.scores + row * sizes.length),
        order(all.order + row * sizes.length),
        taken(all.taken + row * sizes.most) {}

  __device__ __forceinline__ Box box_at(int64_t place) const {
    return Box::from(boxes + 4 * order[place]);
  }

  const float* boxes;
  float* scores;
  const int64_t* order;
  Box* taken;
};

}  // namespace fuseline::cuda
