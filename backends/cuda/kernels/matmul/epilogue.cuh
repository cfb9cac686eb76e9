// How a warp of the matmul kernel takes its sums through an epilogue, a chunk at a time. Each
// chunk's sides are copied to shared memory kSideDepth chunks ahead.
//
// An epilogue is a struct with these members, which call those of a Chunk:
//   kMatmuls                   1 or 2;
//   fetch_columns(chunk)       for the sides that have one row;
//   fetch(chunk)               for those that have both rows and columns;
//   finish(chunk, sums...)     reads the sides, and stores each output.
#pragma once

#include "backends/cuda/kernels/matmul/chunk.cuh"

namespace fuseline::cuda::matmul {

using Sums = float[kBlocks][kMostWidth / 2];

// A warp's rows of a tile. Its chunks count through the blocks, and then along the columns.
struct WarpTile {
  const Work& work;
  const Tile& tile;
  ptx::SharedAddress memory;
  int row;

  // Comes before the matmuls, so that the first sides are there after them.
  template <class Epilogue>
  FUSELINE_INLINE void start(Epilogue) const {
    Epilogue::fetch_columns(chunk(0));
#pragma unroll
    for (int index = 0; index < kSideDepth; ++index) fetch<Epilogue>(index);
  }

  template <class Epilogue>
  FUSELINE_INLINE void finish(Epilogue, Sums& sums) const {
    if constexpr (Epilogue::kMatmuls == 2) move_second_half(sums);
#pragma unroll
    for (int index = 0; index < kChunks<Epilogue>; ++index) {
      if (index % kBlocks == 0 && chunk(index).columns_on >= tile.width) break;
      if (index == 0 || kSideBytes > 0) ptx::wait_for_copy_groups<kSideDepth - 1>();
      __syncwarp();
      const float* own = sums[index % kBlocks] + index / kBlocks * 16;
      Epilogue::finish(chunk(index), own, own + (Epilogue::kMatmuls - 1) * kMostWidth / 4);
      __syncwarp();
      if constexpr (kSideBytes > 0) fetch<Epilogue>(index + kSideDepth);
    }
  }

 private:
  template <class Epilogue>
  static constexpr int kChunks = kBlocks * kMostWidth / kChunkColumns / Epilogue::kMatmuls;

  FUSELINE_INLINE Chunk chunk(int index) const {
    return {work,
            tile,
            memory,
            row + index % kBlocks * kBlockRows,
            index / kBlocks * kChunkColumns,
            index % kSideDepth};
  }

  template <class Epilogue>
  FUSELINE_INLINE void fetch(int index) const {
    if (index < kChunks<Epilogue>) Epilogue::fetch(chunk(index));
    ptx::end_copy_group();
  }

  // Puts the second matmul's sums where the widest tile has them, as registers cannot be indexed.
  template <int kWidth = (kLeastWidth + 63) / 64 * 64>
  FUSELINE_INLINE void move_second_half(Sums& sums) const {
    if constexpr (kWidth < kMostWidth) {
      if (work.shape.tile_width != kWidth) {
        return move_second_half<kWidth + 2 * kChunkColumns>(sums);
      }
#pragma unroll
      for (int i = kBlocks * kWidth / 4 - 1; i >= 0; --i) {
        float* own = sums[i % kBlocks] + i / kBlocks;
        own[kMostWidth / 4] = own[kWidth / 4];
      }
    }
  }
};

}  // namespace fuseline::cuda::matmul
