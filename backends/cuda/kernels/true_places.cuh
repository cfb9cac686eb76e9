// The places of the true elements of a vector, in two launches of the same grid.
//
// Warps.  Each takes `part` neighbouring elements. In the first launch it counts the true ones. In
//         the second it adds up the counts before its own, and lists its places from there on.
//         There are no barriers.
#pragma once

namespace fuseline::cuda {

constexpr int kLoadsInFlight = 8;

extern "C" __global__ void true_places(const bool* truths, int64_t* places, int64_t* counts,
                                       int64_t length, int64_t part, int64_t room, int lists) {
  const int64_t warp = thread_in_grid() / kWarpThreads;
  const int lane = threadIdx.x % kWarpThreads;
  const int64_t end = min((warp + 1) * part, length);
  take_turn();
  if (warp * part >= length) return;

  int64_t next = 0;
  if (lists) {
#pragma unroll 8
    for (int64_t earlier = lane; earlier < warp; earlier += kWarpThreads) next += counts[earlier];
    next = sum_over_lanes(next, kWarpThreads);
  }
  for (int64_t first = warp * part; first < end; first += kLoadsInFlight * kWarpThreads) {
    const auto place = [&](int i) { return first + i * kWarpThreads + lane; };
    bool is_true[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) is_true[i] = place(i) < end && truths[place(i)];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const unsigned found = __ballot_sync(kWholeWarp, is_true[i]);
      const int64_t rank = next + __popc(found & ((1U << lane) - 1));
      if (lists && is_true[i] && rank < room) places[rank] = place(i);
      next += __popc(found);
    }
  }
  if (!lists && lane == 0) counts[warp] = next;
}

}  // namespace fuseline::cuda
