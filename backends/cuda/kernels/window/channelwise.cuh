// A depthwise convolution or a pool, over images whose channels are last.
//
// Threads.  Each computes kRows x kColumns pixels of kWidth channels, in registers, and loads each
//           input under its windows once. Neighbouring threads take neighbouring channels. There
//           are no barriers.
//
// Left open: Element, kKind, kChannels, kRows, kColumns, kThreads, and what epilogue.cuh leaves
// open. kRank is 2.
#pragma once

#include "backends/cuda/kernels/window/epilogue.cuh"

namespace fuseline::cuda {

// The places that kCount neighbouring windows read along an axis. Windows that overlap share them.
template <int kAxis, int kCount>
struct Slots {
  static constexpr int kSize = window(kAxis).size;
  static constexpr int kStride = window(kAxis).stride;
  static constexpr int kDilation = window(kAxis).dilation;
  static constexpr int kPad = window(kAxis).pad_before;
  static constexpr bool kShares = kDilation == 1 && kStride < kSize;
  static constexpr int kPitch = kShares ? kStride : kSize;  // From one window to the next.
  static constexpr int kAll = (kCount - 1) * kPitch + kSize;

  int first;
  int extent;

  __device__ Slots(int first_window, int64_t input_extent)
      : first(first_window * kStride - kPad), extent(input_extent) {}

  static __device__ constexpr int distance(int slot) {
    return kShares ? slot : slot / kSize * kStride + slot % kSize * kDilation;
  }
  __device__ __forceinline__ bool is_inside(int slot) const {
    return static_cast<unsigned>(first + distance(slot)) < extent;
  }
  __device__ __forceinline__ int count_inside(int window_index) const {
    int count = 0;
#pragma unroll
    for (int tap = 0; tap < kSize; ++tap) count += is_inside(window_index * kPitch + tap);
    return count;
  }
};

using RowSlots = Slots<0, kRows>;
using ColumnSlots = Slots<1, kColumns>;
using Channels = Run<Element, kWidth>;

// What padding holds.
__device__ __forceinline__ Channels neutral_channels() {
  Channels neutral = {};
  if constexpr (kKind == Channelwise::kMaximum) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      neutral.packs[i / Channels::kPerPack].set(i % Channels::kPerPack,
                                                -__int_as_float(0x7f800000));
    }
  }
  return neutral;
}

__device__ __forceinline__ float take_in(float total, float value, float weight) {
  if constexpr (kKind == Channelwise::kMaximum) return ptx::maximum(total, value);
  return kKind == Channelwise::kWeightedSum ? fmaf(value, weight, total) : total + value;
}

// `corner` is the first slot, at the thread's first channel.
__device__ __forceinline__ void slide_windows(float (&totals)[kRows][kColumns][kWidth],
                                              const Element* corner, const Element* weights,
                                              const RowSlots& rows, const ColumnSlots& columns) {
  Channels taps[RowSlots::kSize][ColumnSlots::kSize] = {};
#pragma unroll
  for (int row = 0; row < RowSlots::kAll; ++row) {
    const Element* line = corner + int64_t{RowSlots::distance(row)} * columns.extent * kChannels;
    Channels values[ColumnSlots::kAll];
#pragma unroll
    for (int column = 0; column < ColumnSlots::kAll; ++column) {
      values[column] = neutral_channels();
      if (rows.is_inside(row) & columns.is_inside(column)) {
        values[column].load(line + int64_t{ColumnSlots::distance(column)} * kChannels);
      }
    }
#pragma unroll
    for (int y = 0; y < kRows; ++y) {
      const int tap_row = row - y * RowSlots::kPitch;
      if (tap_row < 0 || tap_row >= RowSlots::kSize) continue;
#pragma unroll
      for (int tap = 0; tap < ColumnSlots::kSize; ++tap) {
        Channels& factors = taps[tap_row][tap];
        if (kKind == Channelwise::kWeightedSum && y == 0) {
          factors.load(weights + (tap_row * ColumnSlots::kSize + tap) * kChannels);
        }
#pragma unroll
        for (int x = 0; x < kColumns; ++x) {
#pragma unroll
          for (int i = 0; i < kWidth; ++i) {
            totals[y][x][i] =
                take_in(totals[y][x][i], values[x * ColumnSlots::kPitch + tap][i], factors[i]);
          }
        }
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    channelwise(const Element* input, const Element* weights, Tensors tensors, int64_t threads,
                Spatial input_size, Spatial result_size, SpatialDivisors tiles, int goes_backward) {
  const unsigned block = goes_backward ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const uint64_t thread = uint64_t{block} * kThreads + threadIdx.x;
  const int channel = thread % (kChannels / kWidth) * kWidth;
  int64_t sample = thread / (kChannels / kWidth);
  const int left = tiles.along[1].split_off(sample) * kColumns;
  const int top = tiles.along[0].split_off(sample) * kRows;
  const RowSlots rows(top, input_size.along[0]);
  const ColumnSlots columns(left, input_size.along[1]);
  const int64_t corner = (sample * rows.extent + rows.first) * columns.extent + columns.first;
  take_turn();
  if (thread >= threads) return;

  float totals[kRows][kColumns][kWidth];
#pragma unroll
  for (int i = 0; i < kRows * kColumns * kWidth; ++i) {
    totals[i / kWidth / kColumns][i / kWidth % kColumns][i % kWidth] = neutral_channels()[0];
  }
  ChannelOperands channels;
  channels.load(tensors, channel);
  slide_windows(totals, input + corner * kChannels + channel, weights + channel, rows, columns);

  const int height = result_size.along[0];
  const int width = result_size.along[1];
#pragma unroll
  for (int y = 0; y < kRows; ++y) {
    const int64_t line = ((sample * height + top + y) * width + left) * kChannels + channel;
#pragma unroll
    for (int x = 0; x < kColumns; ++x) {
      if (top + y >= height || left + x >= width) continue;
      if constexpr (kKind == Channelwise::kMean || kKind == Channelwise::kPaddedMean) {
        const float share =
            1.0F /
            (kKind == Channelwise::kMean ? rows.count_inside(y) * columns.count_inside(x) : kTaps);
#pragma unroll
        for (float& total : totals[y][x]) total *= share;
      }
      ElementOperands elements;
      elements.load(tensors, line + x * kChannels);
      finish_run(tensors, line + x * kChannels, totals[y][x], channels, elements);
    }
  }
}

}  // namespace fuseline::cuda
