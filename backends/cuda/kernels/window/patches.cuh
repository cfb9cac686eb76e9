// Copies the operands of implicit_matmul.cuh to shared memory. A pixel's patch is the channels of
// each of its taps in turn, as a filter's weights are, and never exists in global memory.
#pragma once

#include "backends/cuda/kernels/tile_sums.cuh"
#include "backends/cuda/kernels/window/epilogue.cuh"

namespace fuseline::cuda {

// Whether the patches are the input's own rows.
constexpr bool reads_each_pixel() {
  for (int axis = 0; axis < kRank; ++axis) {
    if (window(axis).stride != 1) return false;
  }
  return kTaps == 1 && !kIsPadded;
}

// Lines past the last pixel or filter are zeros.
class PatchCopier {
 public:
  __device__ __forceinline__ PatchCopier(const Element* input, const Element* weights,
                                         const Spatial& input_size,
                                         const SpatialDivisors& result_size, int64_t first_pixel,
                                         int rows, int first_filter)
      : filters_(ptx::opaque(weights + first_filter * kDepth)),
        columns_(kFilters - first_filter),
        rows_(rows) {
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) extents_[axis] = input_size.along[axis];
#pragma unroll
    for (int turn = 0; turn < kPixelTurns; ++turn) {
      int64_t place = first_pixel + copied_line(turn);
      if constexpr (!reads_each_pixel()) {
#pragma unroll
        for (int axis = kRank - 1; axis >= 0; --axis) {
          const Window w = window(axis);
          corners_[turn][axis] = result_size.along[axis].split_off(place) * w.stride - w.pad_before;
        }
#pragma unroll
        for (int axis = 0; axis < kRank; ++axis) {
          place = place * extents_[axis] + corners_[turn][axis];
        }
      }
      patches_[turn] = ptx::opaque(input + place * kChannels);
    }
  }

  __device__ __forceinline__ void start(int step, ptx::SharedAddress stage) const {
    const unsigned chunk = threadIdx.x % kChunks;
    if (chunk * kChunkBytes >= kSlices * kSliceBytes) return;
#pragma unroll
    for (int byte = 0; byte < kChunkBytes; byte += kPieceBytes) {
      const unsigned k = (step * kLineBytes + chunk * kChunkBytes + byte) / int{sizeof(Element)};
      const ptx::SharedAddress to = stage + swizzled_chunk(copied_line(0), chunk) + byte;
      const bool exists = kDepthBytes % kLineBytes == 0 || k < kDepth;
      copy_pixels(to, k, exists);
#pragma unroll
      for (int turn = 0; turn < kColumns / kLinesPerTurn; ++turn) {
        ptx::start_copy_or_zeros<kPieceBytes, kCachesWeights>(
            to + (kRows + turn * kLinesPerTurn) * kLineBytes,
            filters_ + copied_line(turn) * kDepth + k, exists && has_filter(copied_line(turn)));
      }
    }
  }

  // Has L2 fetch the weights of these steps. That is safe while earlier kernels still run.
  __device__ __forceinline__ void prefetch_weights(int first_step, int steps) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < steps * kColumns; i += kThreads) {
      if (!has_filter(i % kColumns)) continue;
      ptx::prefetch_line(filters_ + i % kColumns * kDepth +
                         (first_step + i / kColumns) * int{kLineBytes / sizeof(Element)});
    }
  }

 private:
  static constexpr int kPixelTurns = kRows / kLinesPerTurn;
  // One copy stays within a tap.
  static constexpr int kTapBytes = kChannels * sizeof(Element);
  static constexpr int kPieceBytes = kTapBytes % 16 == 0 ? 16 : kTapBytes % 8 == 0 ? 8 : 4;
  static_assert(kTapBytes % 4 == 0 && kColumns % kLinesPerTurn == 0);

  __device__ __forceinline__ bool has_filter(int column) const {
    return kFilters % kColumns == 0 || column < columns_;
  }

  __device__ __forceinline__ void copy_pixels(ptx::SharedAddress to, unsigned k,
                                              bool exists) const {
    unsigned tap = kTaps == 1 ? 0 : k / kChannels;
    const unsigned channel = k - tap * kChannels;
    int shifts[kRank];
#pragma unroll
    for (int axis = kRank - 1; axis >= 0; --axis) {
      const unsigned size = window(axis).size;
      shifts[axis] = (axis == 0 ? tap : tap % size) * static_cast<unsigned>(window(axis).dilation);
      tap /= size;
    }
    int64_t distance = shifts[0];
#pragma unroll
    for (int axis = 1; axis < kRank; ++axis) distance = distance * extents_[axis] + shifts[axis];
    const int64_t offset = distance * kChannels + channel;
#pragma unroll
    for (int turn = 0; turn < kPixelTurns; ++turn) {
      bool is_inside = exists && copied_line(turn) < rows_;
#pragma unroll
      for (int axis = 0; kIsPadded && axis < kRank; ++axis) {
        is_inside &= static_cast<unsigned>(corners_[turn][axis]) + shifts[axis] < extents_[axis];
      }
      ptx::start_copy_or_zeros<kPieceBytes, false>(to + turn * kLinesPerTurn * kLineBytes,
                                                   patches_[turn] + offset, is_inside);
    }
  }

  const Element* filters_;  // From the tile's first on.
  int columns_;
  int rows_;
  int extents_[kRank];
  const Element* patches_[kPixelTurns];  // At the first tap, which may lie in the padding.
  int corners_[kPixelTurns][kRank];      // Its coordinates.
};

}  // namespace fuseline::cuda
