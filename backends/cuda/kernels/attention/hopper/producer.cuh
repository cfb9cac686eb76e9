// A warp of the Hopper attention kernel's producer, which fills one slot of the ring.
#pragma once

#include "backends/cuda/kernels/attention/hopper/work.cuh"

namespace fuseline::cuda::hopper_attention {

class Producer {
 public:
  FUSELINE_INLINE Producer(SharedMemory shared, int slot, const Work& work)
      : shared_(shared), slot_(slot), work_(work) {}

  template <class Mask>
  FUSELINE_INLINE void run(Mask mask) {
    const int tiles = tiles_of(work_.keys, kTile);
    int stage = slot_ - 1;  // The queries are stage -1, and the gates come after the tiles.
    unsigned parity = 1;
    for (unsigned i = blockIdx.x; i < Item::count(work_); i += gridDim.x) {
      const Item item = Item::at(work_, i);
      for (; stage <= tiles; stage += kSlots, parity ^= 1) {
        ptx::wait_phase(shared_.empty(slot_), parity);
        if (stage < 0) {
          load_item(work_.query, item);
        } else if (stage < tiles) {
          const int key = (tiles - 1 - stage) * kTile;
          load_keys(item, key);
          note_mask(mask, item, key);
        } else {
          if constexpr (kHasGate) load_item(work_.gate, item);
          if (!kHasGate && ptx::is_elected()) ptx::arrive(shared_.full(slot_));
          note_item(item);
        }
        __syncwarp();
        if (ptx::is_elected()) ptx::arrive(shared_.full(slot_));
      }
      stage -= tiles + 2;
    }
  }

 private:
  FUSELINE_INLINE void load(ptx::SharedAddress to, int panel_bytes, const ptx::TensorMap& map,
                            Item item, int position) const {
#pragma unroll
    for (int panel = 0; panel < kLayout.panels; ++panel) {
      ptx::load_box(to + panel * panel_bytes, map,
                    {64 * panel, position, item.head, item.row, item.batch}, shared_.full(slot_));
    }
  }

  FUSELINE_INLINE void load_item(const ptx::TensorMap& map, Item item) const {
    if (!ptx::is_elected()) return;
    ptx::arrive_expecting(shared_.full(slot_), kLayout.item_bytes);
    load(shared_.slot(slot_), kLayout.item_panel_bytes, map, item, item.query);
  }

  FUSELINE_INLINE void load_keys(Item item, int key) const {
    if (!ptx::is_elected()) return;
    const ptx::SharedAddress slot = shared_.slot(slot_);
    const ptx::SharedAddress full = shared_.full(slot_);
    ptx::arrive_expecting(full, kLayout.key_stage_bytes);
    load(slot, kLayout.key_panel_bytes, work_.key, item, key);
    load(slot + kLayout.values_offset, kLayout.key_panel_bytes, work_.value, item, key);
    if constexpr (kLayout.bias != Bias::kNone) {
      constexpr bool kAlongKeys = kLayout.bias == Bias::kAlongKeys;
#pragma unroll
      for (int tile = 0; tile < kLayout.query_tiles; ++tile) {
        const int query = item.query + tile * kTile;
        ptx::load_box(
            slot + kLayout.bias_offset + tile * kLayout.bias_tile_bytes, work_.bias,
            {kAlongKeys ? key : query, kAlongKeys ? query : key, item.head, item.row, item.batch},
            full);
      }
    }
  }

  // A mask adds to a key's scores or replaces them, so what it makes of 0 and of NaN says all.
  template <class Mask>
  FUSELINE_INLINE void note_mask(Mask mask, Item item, int first_key) const {
    float added[kLayout.rows][2];
    bool replaces[kLayout.rows][2];
#pragma unroll
    for (int i = 0; i < 2 * kLayout.rows; ++i) {
      Item line = item;
      line.row = min(item.row + i / 2, work_.rows - 1);
      const int key = first_key + i % 2 * 32 + lane();
      const bool exists = key < work_.keys;
      added[i / 2][i % 2] = exists ? mask(line, key, 0.0F) : -infinity();
      replaces[i / 2][i % 2] = kMaskReplaces && exists && !isnan(mask(line, key, nanf("")));
    }
    unsigned flags = 0;
#pragma unroll
    for (int i = 0; i < 2 * kLayout.rows; ++i) {
      const int row = i / 2, half = i % 2;
      const ptx::SharedAddress notes = shared_.notes(slot_) + row * kLayout.row_notes_bytes;
      ptx::store_shared(notes + (32 * half + lane()) * 4, __float_as_uint(added[row][half]));
      if constexpr (kMaskReplaces) {
        const unsigned bits = __ballot_sync(~0U, replaces[row][half]);
        if (ptx::is_elected()) ptx::store_shared(notes + kLayout.replaced_offset + 4 * half, bits);
      }
      if (__any_sync(~0U, added[row][half] != 0 || replaces[row][half])) flags |= 1 << row;
    }
    if (ptx::is_elected()) ptx::store_shared(shared_.notes(slot_) + kLayout.flags_offset, flags);
  }

  FUSELINE_INLINE void note_item(Item item) const {
    if (!ptx::is_elected()) return;
    const int words[] = {item.query, item.head, item.row, item.batch};
#pragma unroll
    for (int w = 0; w < 4; ++w) ptx::store_shared(shared_.notes(slot_) + 4 * w, words[w]);
  }

  SharedMemory shared_;
  int slot_;
  const Work& work_;
};

}  // namespace fuseline::cuda::hopper_attention
