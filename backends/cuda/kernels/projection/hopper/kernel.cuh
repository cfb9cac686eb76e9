// The fused projection kernel for sm_90a. ../consumer.cuh describes its tiles.
//
// Warps.     Blocks are persistent. Each of 2 to 4 consumer warpgroups works through its own tiles,
//            so while one multiplies, the others load, normalise and store. What the registers do
//            not hold of an operand is parked in shared memory.
// Weights.   If they fit, they stay in shared memory, and consumers take their tiles by ticket,
//            since SMs differ in the bandwidth that they get. If not, they stream round a ring of
//            slots. One thread of a further warpgroup refills them, and that gives up its
//            registers. The ring would keep consumers in step, all multiplying at once and then all
//            storing, so they take turns at the tensor cores.
// Memory.    Row-major tensors go straight between registers and global memory; beside a stream,
//            the next tile's are prefetched to L2, if that can keep them. A chain copies the next
//            tile's to shared memory instead, where there is room. Planes go through shared memory
//            by TMA, and are transposed there.
// Barriers.  full[slot]        the slot, or all resident weights, has arrived.
//            empty[slot]       every consumer warp has left it.
//            planes[consumer]  the consumer's next tile of input planes has arrived.
//            bar 1 + consumer  the warpgroup has read its planes, parked an operand, staged a
//                              chunk, or been told its ticket.
//            bar 8 + consumer  it is the consumer's turn to start a chunk's matmuls.
#pragma once

#include "backends/cuda/kernels/projection/consumer.cuh"
#include "backends/cuda/kernels/projection/hopper/planes.cuh"
#include "backends/cuda/kernels/projection/hopper/weights.cuh"

namespace fuseline::cuda::projection {

// One thread's share of the start of a block.
template <class Config>
FUSELINE_INLINE void set_up(SharedMemory<Config> shared, const char* weights, int bytes) {
  for (int slot = 0; slot < Config::kSlots; ++slot) {
    ptx::init_barrier(shared.full(slot), 1);
    ptx::init_barrier(shared.empty(slot), 4 * Config::kConsumers);
  }
  for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
    ptx::init_barrier(shared.planes_full(consumer), 1);
  }
  ptx::publish_barriers();
  ptx::fence_for_async_reads();
  if constexpr (!Config::kStreams) fill_slot(shared, 0, weights, bytes);
}

// The whole kernel, around the generated `fetch` and `body`; see Consumer::run.
template <class Config, class Fetch, class Body>
FUSELINE_INLINE void run(Work work, Fetch fetch, Body body) {
  extern __shared__ __align__(1024) char memory[];
  const SharedMemory<Config> shared = {ptx::shared_address(memory)};
  if constexpr (Config::kHasLiveWeights) ptx::wait_for_earlier_kernels();
  share_channel_weights<Config>(work, memory);
  const char* weights = work.weights + work.first.byte;
  const int bytes = work.end.byte - work.first.byte;
  if (threadIdx.x == 0) set_up(shared, weights, bytes);
  ptx::wait_for_copies();
  __syncthreads();

  constexpr bool kMovesRegisters = Config::kStreams && Config::kConsumers > 1;
  const int index = ptx::warp_uniform(threadIdx.x / kGroupThreads);
  if (Config::kStreams && index == Config::kConsumers) {
    if constexpr (kMovesRegisters) ptx::lower_registers<24>();
    if (threadIdx.x % kGroupThreads == 0)
      stream_weights(shared, weights, bytes, rounds_of<Config>(work));
  } else {
    if constexpr (kMovesRegisters) ptx::raise_registers<Config::kConsumers == 2 ? 240 : 160>();
    if constexpr (!Config::kHasLiveWeights) ptx::wait_for_earlier_kernels();
    ptx::let_next_kernel_start();
    Consumer<Config>(shared, index, work).run(fetch, body);
  }
}

}  // namespace fuseline::cuda::projection
