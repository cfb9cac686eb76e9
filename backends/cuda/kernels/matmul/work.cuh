// What the producer and the consumers of the matmul kernel share.
#pragma once

#include "backends/cuda/kernels/cluster.cuh"
#include "backends/cuda/kernels/element.cuh"
#include "backends/cuda/kernels/warpgroup.cuh"

namespace fuseline::cuda::matmul {

constexpr int kLineBytes = 128;
constexpr int kStepDepth = kLineBytes / sizeof(Element);
constexpr int kBlockRows = 64;  // A consumer has kBlocks of these.
constexpr int kConsumersOfTile = kTakesTurns ? 1 : kConsumers;
constexpr int kTileRows = kConsumersOfTile * kBlocks * kBlockRows;

// An epilogue goes through its sums a chunk at a time, in each warp on its own.
constexpr int kChunkRows = 16;
constexpr int kChunkColumns = 32;
constexpr int kOutputBytes = kChunkRows * kChunkColumns * 2;
constexpr int kWarpBytes = kOutputBytes + kColumnBytes + kSideDepth * kSideBytes;

// A size that the host passes as an int64, though it fits in 32 bits.
struct alignas(8) Size {
  int value;

  FUSELINE_INLINE operator int() const { return value; }
};

struct Section {
  Size first_tile;  // Along the columns, counted through all sections.
  Size width;
  Size matmuls;
  Size epilogue;
  Size first_map;     // That of the rows, and then one for each weight.
  Size first_tensor;  // Of those that the epilogue reads and writes.
};

// Row r of a result reads row r / run % count of a side that is broadcast along some axes.
struct Repeat {
  Size run, count;
};

struct Shape {
  Size rows;
  Size steps;
  Size tile_width;
  Size boxes;        // Of weights, in a stage.
  Size box_width;    // A box has as many lines.
  Size stage_bytes;  // Those that are loaded: a box of rows may be shorter than a tile.
  Size stages;
  Size whole_rounds;   // Of the ring, in a tile's steps,
  Size further_steps;  // and what is left over.
  Size cluster;
  Size row_tiles;  // Those of a cluster count as one.
  Size column_tiles;
  Size early_steps;  // Whose weights are loaded before the earlier kernels have finished.
  Size prefetched_steps;
  Size starts_next_early;
  Section sections[kSections];
  Repeat repeats[kTensors];
};

struct Maps {
  ptx::TensorMap at[kMaps];
};

struct Tensors {
  void* at[kTensors];
};

// The copy engine is slow past a tensor's end, so the last rows' tile starts early. It leaves the
// rows that are not its own alone.
struct Tile {
  const Section& section;
  int row;
  int own_row;
  unsigned own_rows;
  int column;
  int width;  // Of each matmul, within the section.
};

struct Work {
  // Tiles that run at the same time come from a band of rows, and so share both operands in L2.
  static constexpr unsigned kBandTiles = 8;

  const Maps& maps;
  const Tensors& tensors;
  const Shape& shape;

  // The blocks of a cluster take the same indices.
  FUSELINE_INLINE unsigned first() const { return blockIdx.x >> (shape.cluster - 1); }
  FUSELINE_INLINE unsigned stride() const { return gridDim.x >> (shape.cluster - 1); }
  FUSELINE_INLINE unsigned end() const { return shape.row_tiles * shape.column_tiles; }

  FUSELINE_INLINE Tile tile(unsigned index) const {
    const unsigned band = index / (kBandTiles * shape.column_tiles) * kBandTiles;
    const unsigned height = min(kBandTiles, shape.row_tiles - band);
    index -= band * shape.column_tiles;
    const int column_tile = index / height;
    int which = 0;
#pragma unroll
    for (int i = 1; i < kSections; ++i) which += column_tile >= shape.sections[i].first_tile;
    const Section& section = shape.sections[which];
    const int row = ((band + index % height) * shape.cluster + ptx::cluster_rank()) * kTileRows;
    const int width = shape.tile_width >> (section.matmuls - 1);
    const int column = (column_tile - section.first_tile) * width;
    return {.section = section,
            .row = min(row, max(shape.rows - kTileRows, 0)),
            .own_row = row,
            .own_rows = unsigned(max(shape.rows - row, 0)),
            .column = column,
            .width = min(width, section.width - column)};
  }
};

// The stages, then each consumer warp's own bytes, then the barriers. A stage is a line for each
// row, and then the boxes of weights, all under the 128-byte swizzle.
class SharedMemory {
 public:
  static constexpr int kWeightsOffset = kTileRows * kLineBytes;

  FUSELINE_INLINE SharedMemory(ptx::SharedAddress start, const Shape& shape)
      : start_(start), shape_(shape) {}

  FUSELINE_INLINE ptx::SharedAddress stage(int slot) const {
    return start_ + slot * (kWeightsOffset + shape_.boxes * shape_.box_width * kLineBytes);
  }
  FUSELINE_INLINE ptx::SharedAddress of_warp(int warp) const {
    return stage(shape_.stages) + warp * kWarpBytes;
  }
  FUSELINE_INLINE ptx::SharedAddress full(int slot) const {
    return of_warp(4 * kConsumers) + 16 * slot;
  }
  FUSELINE_INLINE ptx::SharedAddress empty(int slot) const { return full(slot) + 8; }

 private:
  ptx::SharedAddress start_;
  const Shape& shape_;
};

struct RingPlace {
  unsigned slot = 0;
  unsigned parity = 0;

  // By no more steps than there are stages.
  FUSELINE_INLINE void advance(unsigned steps, unsigned stages) {
    slot += steps;
    if (slot < stages) return;
    slot -= stages;
    parity ^= 1;
  }
};

}  // namespace fuseline::cuda::matmul
