// A thread of the matmul kernel that loads every kProducers-th step. One alone takes longer to
// start a small tile's loads than the consumers take to use them. It may wait for a slot's phase by
// parity alone, because consumers release the slots in order.
#pragma once

#include "backends/cuda/kernels/matmul/work.cuh"

namespace fuseline::cuda::matmul {

constexpr int kProducers = 3;  // No more than the stages.

class Producer {
 public:
  FUSELINE_INLINE Producer(SharedMemory shared, const Work& work)
      : shared_(shared), work_(work), shape_(work.shape) {}

  FUSELINE_INLINE void run(int step) {
    ring_.slot = step;
    load_early_weights(step);
#pragma unroll 1
    for (unsigned index = work_.first(); index < work_.end(); index += work_.stride()) {
      const Tile tile = work_.tile(index);
      ptx::wait_for_earlier_kernels();
#pragma unroll 1
      for (; step < shape_.steps; step += kProducers) {
        const unsigned slot = take_slot();
        if (index != work_.first() || step >= shape_.early_steps) load_weights(tile, step, slot);
        ptx::load_box(shared_.stage(slot), work_.maps.at[tile.section.first_map], step * kStepDepth,
                      tile.row, shared_.full(slot));
      }
      step -= shape_.steps;
    }
    // The other block's consumers arrive on this block's barriers, which must still be there.
#pragma unroll 1
    for (; shape_.cluster > 1 && step < shape_.stages; step += kProducers) take_slot();
  }

  // While the kernel before this one runs, the first tile's other weights come to L2. That is
  // safe even if it writes them. The blocks that will read them share out the steps.
  FUSELINE_INLINE void prefetch() const {
    const Tile tile = work_.tile(work_.first());
    for (int i = 0; i <= tile.section.matmuls; ++i) {
      ptx::prefetch_map(work_.maps.at[tile.section.first_map + i]);
    }
    const int sharers = min(int{Work::kBandTiles}, shape_.row_tiles);
#pragma unroll 1
    for (int step = shape_.early_steps + tile.own_row / (kTileRows * shape_.cluster);
         step < shape_.prefetched_steps; step += sharers) {
      for_each_box(tile, step, [](int, const ptx::TensorMap& map, int x, int y) {
        ptx::prefetch_box(map, x, y);
      });
    }
  }

 private:
  FUSELINE_INLINE unsigned take_slot() {
    const unsigned slot = ring_.slot;
    ptx::wait_phase(shared_.empty(slot), ring_.parity ^ 1);
    ring_.advance(kProducers, shape_.stages);
    return slot;
  }

  // Calls `visit(box, map, x, y)` for this block's share of the weights.
  template <class Visit>
  FUSELINE_INLINE void for_each_box(const Tile& tile, int step, Visit visit) const {
    const int boxes_of_matmul = shape_.boxes >> (tile.section.matmuls - 1);
#pragma unroll 1
    for (int box = ptx::cluster_rank(); box < shape_.boxes; box += shape_.cluster) {
      const int matmul = box >= boxes_of_matmul;
      const int column = tile.column + (box - matmul * boxes_of_matmul) * shape_.box_width;
      const int k = step * kStepDepth;
      visit(box, work_.maps.at[tile.section.first_map + 1 + matmul], kWeightsByRows ? column : k,
            kWeightsByRows ? k : column);
    }
  }

  // Weights that no kernel writes need not wait for the one before.
  FUSELINE_INLINE void load_early_weights(int step) const {
    const Tile tile = work_.tile(work_.first());
#pragma unroll 1
    for (; step < shape_.early_steps; step += kProducers) load_weights(tile, step, step);
  }

  // The barrier then expects the rows too.
  FUSELINE_INLINE void load_weights(const Tile& tile, int step, unsigned slot) const {
    const ptx::SharedAddress stage = shared_.stage(slot);
    const ptx::SharedAddress full = shared_.full(slot);
    ptx::arrive_expecting(full, shape_.stage_bytes);
    for_each_box(tile, step, [&](int box, const ptx::TensorMap& map, int x, int y) {
      const ptx::SharedAddress to =
          stage + SharedMemory::kWeightsOffset + box * shape_.box_width * kLineBytes;
      if (shape_.cluster > 1) {
        ptx::load_box_for_pair(to, map, x, y, full);
      } else {
        ptx::load_box(to, map, x, y, full);
      }
    });
  }

  SharedMemory shared_;
  const Work& work_;
  const Shape& shape_;
  RingPlace ring_;
};

}  // namespace fuseline::cuda::matmul
