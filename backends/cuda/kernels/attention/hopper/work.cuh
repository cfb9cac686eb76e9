// What the producer and the consumers of the Hopper attention kernel share.
#pragma once

#include "backends/cuda/kernels/element.cuh"
#include "backends/cuda/kernels/warpgroup.cuh"

namespace fuseline::cuda::hopper_attention {

FUSELINE_INLINE int lane() { return threadIdx.x % 32; }
FUSELINE_INLINE float infinity() { return __uint_as_float(0x7F800000); }
FUSELINE_INLINE unsigned tiles_of(unsigned count, unsigned tile) {
  return (count + tile - 1) / tile;
}

struct Work {
  // The axes are channel, position, head, row and batch. A box is a line of one head; of an item's
  // queries and rows, of a stage's keys and an item's rows, or of a warp's queries in one row, for
  // `output`. The swizzle is a line's length.
  const ptx::TensorMap &query, &key, &value, &gate, &output;
  // The axes are key and query, in the order that `Bias` says, head, row and batch. A box is 64 by
  // 64, under the 128-byte swizzle.
  const ptx::TensorMap& bias;
  int batches, rows, heads, queries, keys;
  int heads_together;  // Divides `heads`: how many of them run at the same time.
  float scale;         // Of the products of queries and keys.
  float query_factor;  // A power of two, by which bfloat16 queries are multiplied first.
};

// Its first query and row.
struct Item {
  int query, head, row, batch;

  FUSELINE_INLINE static unsigned count(const Work& work) {
    return tiles_of(work.queries, kLayout.item_queries) * tiles_of(work.rows, kLayout.rows) *
           work.heads * work.batches;
  }

  // Items that run at the same time share their keys and their bias in L2.
  FUSELINE_INLINE static Item at(const Work& work, unsigned index) {
    const auto digit = [&](unsigned radix) {
      const int low = index % radix;
      index /= radix;
      return low;
    };
    Item item;
    item.query = digit(tiles_of(work.queries, kLayout.item_queries)) * kLayout.item_queries;
    item.head = digit(work.heads_together);
    item.row = digit(tiles_of(work.rows, kLayout.rows)) * kLayout.rows;
    item.head += digit(unsigned(work.heads) / work.heads_together) * work.heads_together;
    item.batch = index;
    return item;
  }
};

// Where a mask reads a tensor, in elements.
struct MaskStrides {
  int64_t head, row, batch, key;

  FUSELINE_INLINE int64_t at(Item item, int key_index) const {
    return item.head * head + item.row * row + item.batch * batch + key_index * key;
  }
};

struct SharedMemory {
  ptx::SharedAddress base;

  FUSELINE_INLINE ptx::SharedAddress slot(int index) const {
    return base + index * kLayout.slot_bytes;
  }
  FUSELINE_INLINE ptx::SharedAddress ones() const { return base + kLayout.ones_offset; }
  FUSELINE_INLINE ptx::SharedAddress notes(int index) const {
    return base + kLayout.notes_offset + index * kLayout.notes_bytes;
  }
  FUSELINE_INLINE ptx::SharedAddress full(int index) const {
    return base + kLayout.barriers_offset + 8 * index;
  }
  FUSELINE_INLINE ptx::SharedAddress empty(int index) const { return full(kLayout.slots + index); }
};

}  // namespace fuseline::cuda::hopper_attention
