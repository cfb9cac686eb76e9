// The attention kernel for sm_90a: softmax(mask(scale * q k + bias)) v, times any gate, in 16 bits.
// The batch has three axes: heads, rows and batches. All queries of a head share its mask of keys.
//
// Tiles.     A unit is 64 queries of one row and one head. An item is some tiles of queries by some
//            rows: units that share keys along one side and bias along the other. Keys go by in
//            tiles of 64, from the last.
// Steps.     A step is one tile of keys for one unit, and a consumer's units take turns. It ends by
//            starting its product with the values, and the next step's scores. The bias starts
//            their accumulator, and a block of ones beside the values sums the weights.
// Warps.     Blocks are persistent. Each of 2 to 4 consumer warpgroups has an equal share of an
//            item's units. The warps of a further warpgroup take turns to fill a ring of slots.
// Memory.    An item's stages pass through that ring: its queries, which go on to registers; a
//            stage of keys, values and bias for each tile; and its gates, which the outputs
//            replace. Beside each slot lie notes: the masks, or the item's coordinates.
// Barriers.  full[slot]     the stage has arrived, and each lane has written its notes.
//            empty[slot]    every consumer warp is done with it.
//            1 + consumer   it has parked its queries, where it has no registers for them.
//            kStartBarrier  the block's first two stages are on their way.
//
// Left open: Element, kLayout, kHasGate, kMaskReplaces, kZeroIfAllHidden, kZeroIfNan; kScales,
// without which the scale is 1, which saves an instruction for each score that has a bias; and
// kScalesQueries, without which their factor is 1.
#pragma once

#include "backends/cuda/kernels/attention/hopper/consumer.cuh"
#include "backends/cuda/kernels/attention/hopper/producer.cuh"
#include "ops/scalar_functions.h"

namespace fuseline::cuda::hopper_attention {

// `mask(item, key, score)` gives what becomes of that key's score, in the item's first row.
template <class Mask>
FUSELINE_INLINE void run(const Work& work, Mask mask) {
  extern __shared__ __align__(1024) char memory[];
  const SharedMemory shared = {ptx::shared_address(memory)};
  if (threadIdx.x < kLayout.slots) {
    ptx::init_barrier(shared.full(threadIdx.x), 1 + 32);
    ptx::init_barrier(shared.empty(threadIdx.x), 4 * kLayout.consumers);
    ptx::publish_barriers();
  }
  for (int offset = 4 * threadIdx.x; offset < kLayout.ones_bytes; offset += 4 * kLayout.threads) {
    ptx::store_shared(shared.ones() + offset, pack_pair<Element>(1, 1));
  }
  ptx::fence_for_async_reads();
  __syncthreads();
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();

  constexpr int kPool = 65536 / kLayout.threads / 8 * 8 * (kLayout.consumers + 1);
  constexpr int kProducerRegisters = kLayout.consumers == 2 ? 40 : 32;
  const unsigned warp = ptx::warp_uniform(threadIdx.x / 32);
  if (warp >= 4 * kLayout.consumers) {
    ptx::lower_registers<kProducerRegisters>();
    Producer(shared, warp % 4, work).run(mask);
  } else {
    ptx::raise_registers<(kPool - kProducerRegisters) / kLayout.consumers / 8 * 8>();
    Consumer(shared, warp, work).run();
  }
}

}  // namespace fuseline::cuda::hopper_attention
