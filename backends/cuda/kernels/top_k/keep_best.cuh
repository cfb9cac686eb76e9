// Keeps the `count` first candidates of each part of a row, in the order in which they lie.
//
// A block takes a part, and holds its keys in registers, 32 in each thread. It finds the key of the
// last one to keep bit by bit, by counting those below a guess. Each count takes one barrier.
#pragma once

#include "backends/cuda/kernels/top_k/candidates.cuh"

namespace fuseline::cuda {

constexpr int kThreadKeys = 32;
constexpr int kMostWarps = 8;

// Adds up numbers over the warps of a block.
class WarpTally {
 public:
  // Over the warps below `end`. All threads call it.
  __device__ __forceinline__ unsigned sum(unsigned own, unsigned end) {
    __shared__ unsigned totals[2][kMostWarps];  // In turns, so that one barrier is enough.
    const unsigned lane = threadIdx.x % kWarpThreads;
    const unsigned total = __reduce_add_sync(kWholeWarp, own);
    if (blockDim.x == kWarpThreads) return end > 0 ? total : 0;
    turn_ ^= 1;
    if (lane == 0) totals[turn_][threadIdx.x / kWarpThreads] = total;
    __syncthreads();
    return __reduce_add_sync(kWholeWarp, lane < end ? totals[turn_][lane] : 0);
  }

 private:
  int turn_ = 0;
};

extern "C" __global__ void __launch_bounds__(kMostWarps* kWarpThreads)
    keep_best(Candidates from, Candidates to, RowSizes sizes, Divisor parts, int count) {
  int64_t row = blockIdx.x;
  const int64_t part = parts.split_off(row);
  const int part_length = blockDim.x * kThreadKeys;
  const int64_t start = part * part_length;
  const int length = min(sizes.length - start, int64_t{part_length});
  const unsigned wanted = min(count, length);
  const unsigned warp = threadIdx.x / kWarpThreads;
  const int first = warp * kWarpThreads * kThreadKeys + threadIdx.x % kWarpThreads;
  const Bits* values = from.values + row * sizes.length + start;
  take_turn();

  // What lies past the end comes last, even among equals.
  Key keys[kThreadKeys];
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) keys[i] = values[min(first + i * kWarpThreads, length - 1)];
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) {
    keys[i] = first + i * kWarpThreads < length ? key_of(keys[i]) : kLastKey;
  }

  WarpTally tally;
  Key bound = 0;
  unsigned below = 0;
#pragma unroll 1
  for (Key bit = Key{1} << (kKeyBits - 1); bit != 0 && below < wanted; bit >>= 1) {
    unsigned own = 0;
#pragma unroll
    for (const Key key : keys) own += key < (bound | bit);
    const unsigned total = tally.sum(own, blockDim.x / kWarpThreads);
    if (total > wanted) continue;
    bound |= bit;
    below = total;
  }

  // Of the keys that equal the bound, the earliest make up the count.
  const unsigned wanted_ties = wanted - below;
  unsigned own = 0;
#pragma unroll
  for (const Key key : keys) own += key < bound ? 1 : key == bound ? 1 << 16 : 0;
  const unsigned earlier = tally.sum(own, warp);
  unsigned ties = earlier >> 16;
  unsigned kept = (earlier & 0xFFFF) + min(ties, wanted_ties);
  extern __shared__ uint16_t places[];
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) {
    const unsigned tied = __ballot_sync(kWholeWarp, keys[i] == bound);
    const bool is_kept =
        keys[i] < bound || (keys[i] == bound && ties + __popc(tied & lanes_before()) < wanted_ties);
    const unsigned keeping = __ballot_sync(kWholeWarp, is_kept);
    if (is_kept) places[kept + __popc(keeping & lanes_before())] = first + i * kWarpThreads;
    ties += __popc(tied);
    kept += __popc(keeping);
  }
  __syncthreads();
  for (unsigned rank = threadIdx.x; rank < wanted; rank += blockDim.x) {
    keep(from, to, sizes, row, start + places[rank], part * count + rank);
  }
}

}  // namespace fuseline::cuda
