// Which rows of its tensors a warp of the projection kernel has in hand.
#pragma once

#include "backends/cuda/kernels/projection/slab.cuh"

namespace fuseline::cuda::projection {

// The host works out the reciprocal, which would otherwise wait in a register.
struct RowAxis {
  uint64_t size;
  uint64_t walked;      // With any padding.
  uint64_t reciprocal;  // floor(2^63 / walked) + 1

  // Exact below 2^31.
  FUSELINE_INLINE unsigned quotient(unsigned position) const {
    return __umul64hi(reciprocal, 2 * position);
  }
};

// The axes ahead of the channels. Where a kernel reads or writes planes, tiles walk the space with
// its last two axes padded as the planes are, so a warp's 16 rows never straddle a line.
template <int kRank, bool kPadded>
struct RowSpace {
  RowAxis axes[kRank];

  FUSELINE_INLINE unsigned size(int axis) const { return axes[axis].size; }

  FUSELINE_INLINE unsigned count() const {
    unsigned count = 1;
    for (int axis = 0; axis < kRank; ++axis) count *= size(axis);
    return count;
  }
};

// A lane's two rows of a tile.
template <int kRank, bool kPadded>
class Rows {
 public:
  static constexpr unsigned kAllAxes = (1U << kRank) - 1;

  FUSELINE_INLINE Rows(const RowSpace<kRank, kPadded>& space, int tile) : space_(space) {
    const unsigned thread = thread_anew();
    const unsigned first = tile * kTileRows + warp_in_group(thread) * kWarpRows + lane(thread) / 4;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      position_[row] = first + 8 * row;
      // Both rows of a padded space are on one line, so one set of divisions serves.
      unsigned rest = position_[kPadded ? 0 : row];
#pragma unroll
      for (int axis = kRank - 1; axis > 0; --axis) {
        const unsigned outer = space.axes[axis].quotient(rest);
        at_[row][axis] = rest - outer * static_cast<unsigned>(space.axes[axis].walked);
        rest = outer;
      }
      at_[row][0] = rest;
      if (kPadded) at_[row][kRank - 1] += 8 * row;
      exists[row] = kPadded || position_[row] < space.count();
#pragma unroll
      for (int axis = 0; axis < kRank && kPadded; ++axis) {
        exists[row] &= at_[row][axis] < space.size(axis);
      }
    }
  }

  // The rows' numbers in a tensor that has the axes in the mask and is broadcast along the rest. A
  // row that does not exist gets row 0, which is safe to read.
  template <unsigned kAxes = kAllAxes>
  FUSELINE_INLINE uint2 in_tensor() const {
    return {row_number<kAxes>(0), row_number<kAxes>(1)};
  }

  // Asks L2 for part `part` of `kParts` of the warp's rows in a tensor that has all axes.
  template <int kParts>
  FUSELINE_INLINE void prefetch(int part, const void* data, unsigned row_bytes) const {
    const unsigned ahead =
        kPadded ? space_.size(kRank - 1) - at_[0][kRank - 1] : space_.count() - position_[0];
    const unsigned first = kWarpRows * part / kParts;
    const unsigned end = min(kWarpRows * (part + 1) / kParts, ahead);
    if (lane() != 0 || !exists[0] || first >= end) return;
    const uint64_t offset = uint64_t{row_number<kAllAxes>(0) + first} * row_bytes;
    ptx::prefetch_to_l2(static_cast<const char*>(data) + offset, (end - first) * row_bytes);
  }

  // The same for a tensor with one value for each row.
  template <unsigned kAxes, class T>
  FUSELINE_INLINE void prefetch_values(const T* data) const {
    for (int row = 0; row < 2; ++row) ptx::prefetch_line(data + row_number<kAxes>(row));
  }

  bool exists[2];

 private:
  template <unsigned kAxes>
  FUSELINE_INLINE unsigned row_number(int row) const {
    unsigned number = 0;
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      if (kAxes >> axis & 1) number = number * space_.size(axis) + at_[row][axis];
    }
    if (!kPadded && kAxes == kAllAxes) number = position_[row];
    return exists[row] ? number : 0;
  }

  const RowSpace<kRank, kPadded>& space_;
  unsigned position_[2];
  unsigned at_[2][kRank];
};

}  // namespace fuseline::cuda::projection
