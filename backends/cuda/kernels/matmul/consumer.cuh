// A consumer warpgroup of the matmul kernel.
#pragma once

#include "backends/cuda/kernels/matmul/epilogue.cuh"
#include "backends/cuda/kernels/matmul/wide_mma.cuh"

namespace fuseline::cuda::matmul {

template <class Epilogues>
class Consumer {
 public:
  FUSELINE_INLINE Consumer(SharedMemory shared, const Work& work, int warp)
      : shared_(shared), work_(work), shape_(work.shape), warp_(warp) {}

  FUSELINE_INLINE void run() {
    const int turn = kTakesTurns ? warp_ / 4 : 0;
    if (turn > 0) skip_tile();
    ptx::wait_for_earlier_kernels();
    if (shape_.starts_next_early) ptx::let_next_kernel_start();
#pragma unroll 1
    for (unsigned index = work_.first() + turn * work_.stride(); index < work_.end();
         index += (kTakesTurns ? 2 : 1) * work_.stride()) {
      const Tile tile = work_.tile(index);
      const WarpTile part = {work_, tile, shared_.of_warp(warp_),
                             tile.row + first_row() + warp_ % 4 * kChunkRows};
      Epilogues::visit(tile.section.epilogue, [&](auto epilogue) { part.start(epilogue); });

#if __CUDACC_VER_MAJOR__ >= 13
      Sums sums;
#else
      Sums sums = {};  // The first step ignores them, but unset they make ptxas serialize wgmma.
      ptx::pin(sums);
#endif
      if (kTakesTurns && index != work_.first()) ptx::sync_threads(1 + turn, 256);
      const unsigned last_slot = multiply<kLeastWidth>(sums);
      if (kTakesTurns && index + work_.stride() < work_.end()) ptx::signal_threads(2 - turn, 256);
      ptx::wait_for_mma<0>();
      ptx::pin(sums);
      release(last_slot);
      if constexpr (kTakesTurns) skip_tile();

      Epilogues::visit(tile.section.epilogue, [&](auto epilogue) { part.finish(epilogue, sums); });
    }
  }

 private:
  FUSELINE_INLINE int first_row() const {
    return kTakesTurns ? 0 : warp_ / 4 * kBlocks * kBlockRows;
  }

  FUSELINE_INLINE void skip_tile() {
    ring_.parity ^= shape_.whole_rounds % 2;
    ring_.advance(shape_.further_steps, shape_.stages);
  }

  FUSELINE_INLINE void release(unsigned slot) const {
    if (lane() < shape_.cluster) ptx::arrive_in_cluster(ptx::in_block(shared_.empty(slot), lane()));
  }

  // Starts every step of a tile. Returns the slot of the last, which is still being read.
  template <int kWidth>
  FUSELINE_INLINE unsigned multiply(Sums& sums) {
    if constexpr (kWidth < kMostWidth) {
      if (shape_.tile_width > kWidth) return multiply<kWidth + kChunkColumns>(sums);
    }
    unsigned read_slot = 0;
    int step = 0;
#pragma unroll 1
    do {
      ptx::wait_phase(shared_.full(ring_.slot), ring_.parity);
      start_step<kWidth>(sums, shared_.stage(ring_.slot), step > 0);
      ptx::wait_for_mma<1>();
      if (step > 0) release(read_slot);
      read_slot = ring_.slot;
      ring_.advance(1, shape_.stages);
    } while (++step < shape_.steps);
    return read_slot;
  }

  template <int kWidth>
  FUSELINE_INLINE void start_step(Sums& sums, ptx::SharedAddress stage, bool accumulates) {
    // Descriptors count in 16 bytes. Weights that lie by rows come in panels of 64 lines.
    constexpr unsigned kNextPanel = kWeightsByRows ? 64 * kLineBytes / 16 << 16 : 1 << 16;
    constexpr unsigned kNextWeights = kWeightsByRows ? kLineBytes : 2;
    const unsigned place = (stage & 0x3FFFF) / 16;
    const unsigned rows = place + first_row() * (kLineBytes / 16) + (1 << 16);
    const unsigned weights = place + SharedMemory::kWeightsOffset / 16 + kNextPanel;
    ptx::begin_mma();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        ptx::wide_mma<Element, kWidth, kWeightsByRows>(
            sums[block],
            ptx::operand_in_lines<kLineBytes>(rows + block * kBlockRows * kLineBytes / 16 + 2 * k),
            ptx::operand_in_lines<kLineBytes>(weights + k * kNextWeights), accumulates || k > 0);
      }
    }
    ptx::commit_mma();
  }

  SharedMemory shared_;
  const Work& work_;
  const Shape& shape_;
  int warp_;
  RingPlace ring_;
};

}  // namespace fuseline::cuda::matmul
