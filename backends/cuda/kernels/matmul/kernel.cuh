// The matmul kernel for sm_90a: rows times weights that are read where they lie, and a generated
// epilogue on the sums. A launch has one or more sections, each with its own tensors and epilogue.
//
// Tiles.     A tile is kTileRows rows of one section, by a width that the launch chooses. Where two
//            matmuls meet in an epilogue, each has half of that width. A step is 128 bytes of
//            depth.
// Warps.     Blocks are persistent. The warps of a producer warpgroup fill a ring of stages with
//            the steps of the block's tiles. Under kTakesTurns two consumer warpgroups take
//            alternate tiles, so that one's epilogue runs under the other's matmuls. Otherwise they
//            share each tile.
// Clusters.  The two blocks of a cluster take neighbouring rows, and each loads half of the weights
//            for both.
// Barriers.  full[slot]   the stage has arrived.
//            empty[slot]  every warp of the cluster that reads it is done.
//            1 + consumer it is that consumer's turn.
//
// Left open: Element, kWeightsByRows, kConsumers, kTakesTurns, kBlocks, kLeastWidth, kMostWidth,
// kSections, kMaps, kTensors, kColumnBytes, kSideBytes and kSideDepth.
#pragma once

#include "backends/cuda/kernels/matmul/consumer.cuh"
#include "backends/cuda/kernels/matmul/producer.cuh"

namespace fuseline::cuda::matmul {

// `Epilogues::visit(index, f)` calls `f` with that epilogue; see epilogue.cuh.
template <class Epilogues>
FUSELINE_INLINE void run(const Work& work) {
  extern __shared__ __align__(1024) char memory[];
  const SharedMemory shared(ptx::shared_address(memory), work.shape);
  if (threadIdx.x < work.shape.stages) {
    ptx::init_barrier(shared.full(threadIdx.x), 1);
    ptx::init_barrier(shared.empty(threadIdx.x), 4 * kConsumersOfTile * work.shape.cluster);
    ptx::publish_barriers();
  }
  __syncthreads();
  if (work.shape.cluster > 1) {
    ptx::signal_cluster();
    ptx::wait_for_cluster();
  }

  const unsigned warp = ptx::warp_uniform(threadIdx.x / 32);
  if (warp >= 4 * kConsumers) {
    if constexpr (kConsumers > 1) ptx::lower_registers<24>();
    if (!ptx::is_elected()) return;
    Producer producer(shared, work);
    if (warp % 4 < kProducers) {
      producer.run(warp % 4);
    } else {
      producer.prefetch();
    }
  } else {
    if constexpr (kConsumers > 1) ptx::raise_registers<240>();
    Consumer<Epilogues>(shared, work, warp).run();
  }
}

}  // namespace fuseline::cuda::matmul
