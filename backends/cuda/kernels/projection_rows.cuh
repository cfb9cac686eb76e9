// Which rows of its tensors a warp of the projection kernel has in hand.
#pragma once

#include "backends/cuda/kernels/projection_slab.cuh"

namespace fuseline::cuda::projection {

// The axes ahead of the channels. Where a kernel reads or writes planes, tiles walk the space with
// its last two axes padded as the planes are, so a warp's 16 rows never straddle a line.
template <int kRank, bool kPadded>
struct RowSpace {
  unsigned sizes[kRank];

  FUSELINE_INLINE unsigned walked_size(int axis) const {
    return kPadded && axis >= kRank - 2 ? (sizes[axis] + 15) / 16 * 16 : sizes[axis];
  }

  FUSELINE_INLINE unsigned count() const {
    unsigned count = 1;
    for (const unsigned size : sizes) count *= size;
    return count;
  }
};

// A lane's two rows of a tile.
template <int kRank, bool kPadded>
class Rows {
 public:
  static constexpr unsigned kAllAxes = (1U << kRank) - 1;

  FUSELINE_INLINE Rows(const RowSpace<kRank, kPadded>& space, int tile) : space_(space) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      position_[row] = tile * kTileRows + warp_in_group() * kWarpRows + lane() / 4 + 8 * row;
      // Both rows of a padded space are on one line, so one set of divisions serves.
      unsigned rest = position_[kPadded ? 0 : row];
#pragma unroll
      for (int axis = kRank - 1; axis > 0; --axis) {
        at_[row][axis] = rest % space.walked_size(axis);
        rest /= space.walked_size(axis);
      }
      at_[row][0] = rest;
      if (kPadded) at_[row][kRank - 1] += 8 * row;
      exists[row] = kPadded || position_[row] < space.count();
#pragma unroll
      for (int axis = 0; axis < kRank && kPadded; ++axis) {
        exists[row] &= at_[row][axis] < space.sizes[axis];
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
        kPadded ? space_.sizes[kRank - 1] - at_[0][kRank - 1] : space_.count() - position_[0];
    const unsigned first = kWarpRows * part / kParts;
    const unsigned end = min(kWarpRows * (part + 1) / kParts, ahead);
    if (lane() != 0 || !exists[0] || part < 0 || part >= kParts || first >= end) return;
    const uint64_t offset = uint64_t{row_number<kAllAxes>(0) + first} * row_bytes;
    ptx::prefetch_to_l2(static_cast<const char*>(data) + offset, (end - first) * row_bytes);
  }

  bool exists[2];

 private:
  template <unsigned kAxes>
  FUSELINE_INLINE unsigned row_number(int row) const {
    unsigned number = 0;
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      if (kAxes >> axis & 1) number = number * space_.sizes[axis] + at_[row][axis];
    }
    if (!kPadded && kAxes == kAllAxes) number = position_[row];
    return exists[row] ? number : 0;
  }

  const RowSpace<kRank, kPadded>& space_;
  unsigned position_[2];
  unsigned at_[2][kRank];
};

}  // namespace fuseline::cuda::projection
