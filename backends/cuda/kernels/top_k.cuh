// TopK: a block for each row. A few results are selected one after another, each by a reduction
// over the row. For more, the row's positions are sorted by a bitonic network in scratch memory,
// with a block-wide barrier after each stage.
//
// Left open: Element, kLargest.
#pragma once

namespace fuseline::cuda {

constexpr int64_t kNoPosition = -1;

// A strict total order on the positions of a row. kNoPosition comes last.
__device__ __forceinline__ bool comes_before(const Element* row, int64_t i, int64_t j) {
  if (i == kNoPosition || j == kNoPosition) return i != kNoPosition;
  const auto is_less = [](auto a, auto b) { return a < b || (a == a && b != b); };
  const auto a = widen(row[i]);
  const auto b = widen(row[j]);
  if (is_less(a, b)) return !kLargest;
  return is_less(b, a) ? kLargest : i < j;
}

__device__ __forceinline__ int64_t first_in_warp(const Element* row, int64_t position) {
  for (int distance = 16; distance > 0; distance /= 2) {
    const int64_t other = __shfl_xor_sync(kWholeWarp, position, distance);
    if (comes_before(row, other, position)) position = other;
  }
  return position;
}

// The position that follows `previous` in the order, for every thread of the block.
__device__ int64_t select_next(const Element* row, int64_t length, int64_t previous) {
  __shared__ int64_t first_of_warp[32];
  int64_t first = kNoPosition;
  for (int64_t i = threadIdx.x; i < length; i += blockDim.x) {
    const bool is_left = previous == kNoPosition || comes_before(row, previous, i);
    if (is_left && comes_before(row, i, first)) first = i;
  }
  first = first_in_warp(row, first);
  const unsigned lane = threadIdx.x % 32;
  __syncthreads();  // The last selection has been read.
  if (lane == 0) first_of_warp[threadIdx.x / 32] = first;
  __syncthreads();
  return first_in_warp(row, lane < blockDim.x / 32 ? first_of_warp[lane] : kNoPosition);
}

// Every comparator of this network points the same way, so any length can be sorted: those that
// reach past the end are left out.
__device__ void sort_positions(const Element* row, int64_t length, int64_t* order) {
  const auto stage = [&](int64_t partner_bits) {
    for (int64_t i = threadIdx.x; i < length; i += blockDim.x) {
      const int64_t j = i ^ partner_bits;
      if (j < i || j >= length || !comes_before(row, order[j], order[i])) continue;
      const int64_t later = order[i];
      order[i] = order[j];
      order[j] = later;
    }
    __syncthreads();
  };
  for (int64_t i = threadIdx.x; i < length; i += blockDim.x) order[i] = i;
  __syncthreads();
  for (int64_t run = 1; run < length; run *= 2) {
    stage(2 * run - 1);
    for (int64_t distance = run / 2; distance > 0; distance /= 2) stage(distance);
  }
}

extern "C" __global__ void __launch_bounds__(1024)
    top_k(const Element* input, Element* values, int64_t* positions, int64_t* scratch, int64_t rows,
          int64_t length, int64_t count, int sorts) {
  take_turn();
  for (int64_t r = blockIdx.x; r < rows; r += gridDim.x) {
    const Element* row = input + r * length;
    const auto store = [&](int64_t rank, int64_t position) {
      values[r * count + rank] = row[position];
      positions[r * count + rank] = position;
    };
    if (sorts) {
      int64_t* order = scratch + r * length;
      sort_positions(row, length, order);
      for (int64_t rank = threadIdx.x; rank < count; rank += blockDim.x) store(rank, order[rank]);
    } else {
      int64_t position = kNoPosition;
      for (int64_t rank = 0; rank < count; ++rank) {
        position = select_next(row, length, position);
        if (threadIdx.x == 0) store(rank, position);
      }
    }
  }
}

}  // namespace fuseline::cuda
