// Takes the boxes of one round. Those of earlier rounds have already struck out what they overlap.
//
// Tiles.     A block has a row, and walks the round in tiles of one candidate for each thread.
// Warps.     Each first notes which of its candidates overlap. Then they take turns, in order: a
//            warp settles its own candidates, and the later ones test theirs against those it took.
// Barriers.  One after each turn, and one before a tile overwrites the last one's boxes.
#pragma once

#include "backends/cuda/kernels/suppression/boxes.cuh"

namespace fuseline::cuda {

constexpr int kMostThreads = 1024;

// The earlier lanes whose boxes would suppress this one's, if they were taken.
__device__ __forceinline__ unsigned rival_lanes(const Box& box, bool is_alive, float most_overlap) {
  unsigned rivals = 0;
  for (unsigned rest = __ballot_sync(kWholeWarp, is_alive); rest != 0; rest &= rest - 1) {
    const int lane = __ffs(rest) - 1;
    const auto of_lane = [&](float side) { return __shfl_sync(kWholeWarp, side, lane); };
    const Box other = {of_lane(box.left), of_lane(box.right), of_lane(box.top),
                       of_lane(box.bottom)};
    const bool is_later = threadIdx.x % kWarpThreads > lane;
    if (is_alive && is_later && box.overlaps(other, most_overlap)) rivals |= 1U << lane;
  }
  return rivals;
}

// The lanes that are alive and have no rival that is taken. Each guess is right for at least one
// more lane than the last.
__device__ __forceinline__ unsigned taken_lanes(bool is_alive, unsigned rivals) {
  for (unsigned guess = 0;;) {
    const unsigned better = __ballot_sync(kWholeWarp, is_alive && (rivals & guess) == 0);
    if (better == guess) return guess;
    guess = better;
  }
}

extern "C" __global__ void __launch_bounds__(kMostThreads)
    take_boxes(SuppressionMemory memory, SuppressionSizes sizes) {
  __shared__ Box taken_in_tile[kMostThreads];
  __shared__ int counts_after[kMostThreads / kWarpThreads];  // Of those, after each turn.
  const int64_t index = blockIdx.x;
  const SuppressionRow row(memory, sizes, index);
  const int warp = threadIdx.x / kWarpThreads;
  const int lane = threadIdx.x % kWarpThreads;
  take_turn();
  const float most_overlap = *memory.most_overlap;
  const float least_score = *memory.least_score;
  const int64_t earlier = sizes.begin > 0 ? memory.counts[index] : 0;

  int64_t count = earlier;
  for (int64_t start = sizes.begin; start < sizes.end && count < sizes.most; start += blockDim.x) {
    if (row.scores[start] <= least_score) break;  // A NaN says nothing of those after it.
    const int64_t place = start + threadIdx.x;
    bool is_alive = place < sizes.end && row.scores[place] > least_score;
    const Box box = is_alive ? row.box_at(place) : Box{};
    is_alive = is_alive && !box.overlaps_any(row.taken + earlier, row.taken + count, most_overlap);
    const unsigned rivals = rival_lanes(box, is_alive, most_overlap);
    if (!__syncthreads_or(is_alive)) continue;

    const int room = min(sizes.most - count, int64_t{kMostThreads});
    int in_tile = 0;
    for (int turn = 0; turn < blockDim.x / kWarpThreads && in_tile < room; ++turn) {
      if (warp == turn) {
        const unsigned lanes = taken_lanes(is_alive, rivals);
        const int rank = in_tile + __popc(lanes & ((1U << lane) - 1));
        if ((lanes >> lane & 1) != 0 && rank < room) {
          row.taken[count + rank] = taken_in_tile[rank] = box;
          memory.taken_offsets[index * sizes.most + count + rank] =
              index * sizes.length + row.order[place];
        }
        if (lane == 0) counts_after[turn] = min(in_tile + __popc(lanes), room);
      }
      __syncthreads();
      const Box* fresh = taken_in_tile + in_tile;
      in_tile = counts_after[turn];
      if (is_alive && warp > turn) {
        is_alive = !box.overlaps_any(fresh, taken_in_tile + in_tile, most_overlap);
      }
    }
    count += in_tile;
  }
  __syncthreads();  // Every thread has read the count.
  if (threadIdx.x == 0) {
    memory.earlier_counts[index] = earlier;
    memory.counts[index] = count;
  }
}

}  // namespace fuseline::cuda
