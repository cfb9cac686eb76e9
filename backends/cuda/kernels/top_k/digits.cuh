// A radix sort of long rows, a byte of the key at a time, from the lowest. For each byte,
// count_digits.cuh counts the digits of each tile, a CumSum of the counts says where they go, and
// move_by_digit.cuh takes them there. A block takes a tile, and has a thread for each digit.
#pragma once

#include "backends/cuda/kernels/top_k/candidates.cuh"

namespace fuseline::cuda {

constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;
constexpr int kThreadValues = 16;
constexpr int kTileValues = kDigits * kThreadValues;

class DigitTile {
 public:
  __device__ DigitTile(const RowSizes& sizes, const Divisor& tiles, int shift)
      : row(blockIdx.x), tiles_(tiles.value), shift_(shift) {
    tile_ = tiles.split_off(row);
    start = tile_ * kTileValues;
    length = min(sizes.length - start, int64_t{kTileValues});
  }

  // Where this thread's value i lies. A warp has one run of the tile.
  static __device__ __forceinline__ int place(int i) {
    return (threadIdx.x / kWarpThreads * kThreadValues + i) * kWarpThreads +
           threadIdx.x % kWarpThreads;
  }

  __device__ __forceinline__ void load(Bits (&values)[kThreadValues], const Bits* row_start) const {
#pragma unroll
    for (int i = 0; i < kThreadValues; ++i)
      values[i] = row_start[start + min(place(i), length - 1)];
  }

  __device__ __forceinline__ unsigned digit_of(Bits value) const {
    return key_of(value) >> shift_ & (kDigits - 1);
  }

  // Of the count of this thread's digit, among those of its row: [digits, tiles].
  __device__ __forceinline__ int64_t count_in_row() const { return threadIdx.x * tiles_ + tile_; }
  __device__ __forceinline__ int64_t counts_before_row() const { return row * kDigits * tiles_; }

  int64_t row;
  int64_t start;
  int length;

 private:
  int64_t tiles_;
  int64_t tile_;
  int shift_;
};

}  // namespace fuseline::cuda
