// See digits.cuh. The tile is first sorted by its digits in shared memory, so that neighbouring
// threads store to neighbouring places.
#pragma once

#include "backends/cuda/kernels/top_k/digits.cuh"

namespace fuseline::cuda {

constexpr int kTileWarps = kDigits / kWarpThreads;

__device__ __forceinline__ unsigned lanes_with_digit(unsigned digit) {
  unsigned lanes = kWholeWarp;
#pragma unroll
  for (int bit = 0; bit < kDigitBits; ++bit) {
    const bool is_set = digit >> bit & 1;
    const unsigned set = __ballot_sync(kWholeWarp, is_set);
    lanes &= is_set ? set : ~set;
  }
  return lanes;
}

// The sum of `own` over the block's earlier threads.
__device__ __forceinline__ unsigned sum_before(unsigned own) {
  __shared__ unsigned totals[kTileWarps];
  const unsigned lane = threadIdx.x % kWarpThreads;
  const unsigned warp = threadIdx.x / kWarpThreads;
  const unsigned through = scan_over_lanes(own, kWarpThreads);
  if (lane == kWarpThreads - 1) totals[warp] = through;
  __syncthreads();
  return through - own + __reduce_add_sync(kWholeWarp, lane < warp ? totals[lane] : 0);
}

// `ends` is the CumSum of the counts.
extern "C" __global__ void __launch_bounds__(kDigits)
    move_by_digit(Candidates from, Candidates to, RowSizes sizes, Divisor tiles, int shift,
                  const int64_t* ends) {
  // First how often each warp has met each digit, and then where in the tile those go.
  __shared__ uint16_t tallies[kTileWarps][kDigits];
  __shared__ int64_t distances[kDigits];  // From a digit's places in the tile to those in the row.
  __shared__ Bits sorted[kTileValues];
  __shared__ uint16_t origins[kTileValues];
  const DigitTile tile(sizes, tiles, shift);
  uint16_t* own_tallies = tallies[threadIdx.x / kWarpThreads];
#pragma unroll
  for (auto& of_warp : tallies) of_warp[threadIdx.x] = 0;
  take_turn();
  Bits values[kThreadValues];
  tile.load(values, from.values + tile.row * sizes.length);
  const int64_t count = tile.count_in_row();
  const int64_t start_in_row = count > 0 ? ends[tile.counts_before_row() + count - 1] : 0;
  __syncthreads();

  // What lies past the end takes the last digit, and so stays there.
  const auto digit_at = [&](int i) {
    return tile.place(i) < tile.length ? tile.digit_of(values[i]) : kDigits - 1;
  };
  unsigned ranks[kThreadValues];
#pragma unroll
  for (int i = 0; i < kThreadValues; ++i) {
    const unsigned digit = digit_at(i);
    const unsigned peers = lanes_with_digit(digit);
    ranks[i] = own_tallies[digit] + __popc(peers & lanes_before());
    __syncwarp();
    if (peers >> threadIdx.x % kWarpThreads == 1) own_tallies[digit] = ranks[i] + 1;
    __syncwarp();
  }
  __syncthreads();

  unsigned total = 0;
#pragma unroll
  for (const auto& of_warp : tallies) total += of_warp[threadIdx.x];
  unsigned next = sum_before(total);
  distances[threadIdx.x] = start_in_row - next;
#pragma unroll
  for (auto& of_warp : tallies) {
    const unsigned tally = of_warp[threadIdx.x];
    of_warp[threadIdx.x] = next;
    next += tally;
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kThreadValues; ++i) {
    const unsigned slot = own_tallies[digit_at(i)] + ranks[i];
    sorted[slot] = values[i];
    if (kHasPositions) origins[slot] = tile.place(i);
  }
  __syncthreads();

  int64_t positions[kThreadValues];
#pragma unroll
  for (int i = 0; i < kThreadValues; ++i) {
    const int slot = min(i * kDigits + static_cast<int>(threadIdx.x), tile.length - 1);
    positions[i] = position_of(from, sizes, tile.row, tile.start + origins[slot]);
  }
#pragma unroll
  for (int i = 0; i < kThreadValues; ++i) {
    const int slot = i * kDigits + threadIdx.x;
    const int64_t rank = distances[tile.digit_of(sorted[slot])] + slot;
    if (slot >= tile.length || rank >= sizes.kept) continue;
    to.values[tile.row * sizes.kept + rank] = sorted[slot];
    if (kHasPositions) to.positions[tile.row * sizes.kept + rank] = positions[i];
  }
}

}  // namespace fuseline::cuda
