// The fused projection kernel on mma.sync and cp.async, for sm_80 and all later cards.
// ../consumer.cuh describes its tiles.
//
// Warps.     Blocks are persistent. Each of 1 to 4 consumers has every so many tiles, and each of
// its
//            warps multiplies its own 16 rows.
// Weights.   If they fit, they stay in shared memory. If not, they stream round a ring of slots.
// These
//            cards cannot move registers between warps, so there is no producer: every thread
//            copies its share of each slot, half a ring ahead. Warps may be as far apart.
// Memory.    Row-major tensors go straight between registers and global memory, and the next tile's
//            are prefetched to L2. Planes go through shared memory, and are transposed on their way
//            out of it.
// Barriers.  full[slot]        every thread's share of the slot has arrived.
//            empty[slot]       every warp has left it.
//            planes[consumer]  the consumer's next tile of input planes has arrived.
//            bar 1 + consumer  the consumer has read its planes, or staged or read a chunk.
#pragma once

#include "backends/cuda/kernels/projection/ampere/planes.cuh"
#include "backends/cuda/kernels/projection/ampere/weights.cuh"
#include "backends/cuda/kernels/projection/consumer.cuh"
#include "backends/cuda/kernels/simple.cuh"

namespace fuseline::cuda::projection {

// The whole kernel, around the generated `fetch` and `body`; see Consumer::run.
template <class Config, class Fetch, class Body>
FUSELINE_INLINE void run(Work work, Fetch fetch, Body body) {
  extern __shared__ __align__(1024) char memory[];
  const SharedMemory<Config> shared = {ptx::shared_address(memory)};
  if (threadIdx.x < Config::kSlots) {
    ptx::init_barrier(shared.full(threadIdx.x), Config::kConsumers * kGroupThreads);
    ptx::init_barrier(shared.empty(threadIdx.x), 4 * Config::kConsumers);
  }
  if (threadIdx.x < Config::kConsumers) {
    ptx::init_barrier(shared.planes_full(threadIdx.x), kGroupThreads);
  }
  take_turn();
  share_channel_weights<Config>(work, memory);
  if constexpr (!Config::kStreams) {
    copy_share<Config>(shared.slot(0), work.weights + work.first.byte,
                       work.end.byte - work.first.byte);
  }
  ptx::wait_for_copies();
  __syncthreads();
  Consumer<Config>(shared, ptx::warp_uniform(threadIdx.x / kGroupThreads), work).run(fetch, body);
}

}  // namespace fuseline::cuda::projection
