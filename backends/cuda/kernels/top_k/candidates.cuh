// What the kernels of TopK share; simple/top_k.cc puts them together. Each takes rows of candidates
// and leaves fewer, or the same in a better order. Equal values always stay in order of position.
//
// Left open: Element, kLargest, and kHasPositions, without which only values are kept.
#pragma once

#include "backends/cuda/kernels/top_k/keys.cuh"

namespace fuseline::cuda {

struct Candidates {
  Bits* values;
  int64_t* positions;
};

// The sizes of one launch.
struct RowSizes {
  int64_t rows;
  int64_t length;
  int64_t kept;      // The length of a row that it leaves.
  int64_t is_input;  // If so there are no positions yet, and each is its place in the row.
};

__device__ __forceinline__ int64_t position_of(const Candidates& from, const RowSizes& sizes,
                                               int64_t row, int64_t place) {
  return !kHasPositions || sizes.is_input ? place : from.positions[row * sizes.length + place];
}

__device__ __forceinline__ void keep(const Candidates& from, const Candidates& to,
                                     const RowSizes& sizes, int64_t row, int64_t place,
                                     int64_t rank) {
  const int64_t position = position_of(from, sizes, row, place);
  to.values[row * sizes.kept + rank] = from.values[row * sizes.length + place];
  if (kHasPositions) to.positions[row * sizes.kept + rank] = position;
}

__device__ __forceinline__ unsigned lanes_before() {
  return (1U << threadIdx.x % kWarpThreads) - 1;
}

}  // namespace fuseline::cuda
