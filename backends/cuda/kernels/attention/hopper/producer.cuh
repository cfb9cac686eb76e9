// A warp of the Hopper attention kernel's producer, which fills every fourth stage. It may wait for
// a slot's phase by parity alone, because consumers release the slots in order.
#pragma once

#include "backends/cuda/kernels/attention/hopper/work.cuh"

namespace fuseline::cuda::hopper_attention {

class Producer {
 public:
  FUSELINE_INLINE Producer(SharedMemory shared, int warp, const Work& work)
      : shared_(shared), slot_(warp), work_(work) {}

  template <class Mask>
  FUSELINE_INLINE void run(Mask mask) {
    const int tiles = tiles_of(work_.keys, kTile);
    int stage = slot_ - 1;  // The queries are stage -1, and the gates come after the tiles.
    start_first_stages(stage, (tiles - 1) * kTile);
    for (unsigned i = blockIdx.x; i < Item::count(work_); i += gridDim.x) {
      const Item item = Item::at(work_, i);
      for (; stage <= tiles; stage += kProducerWarps) {
        if (stage < 0) {
          wait_for_slot();
          if (i != blockIdx.x) load_item(work_.query, item);
        } else if (stage < tiles) {
          const int key = (tiles - 1 - stage) * kTile;
          const TileMask tile_mask = read_mask(mask, item, key);
          wait_for_slot();
          if (i != blockIdx.x || stage > 0) load_keys(item, key);
          note_mask(tile_mask);
        } else {
          wait_for_slot();
          if constexpr (kHasGate) load_item(work_.gate, item);
          if (!kHasGate && ptx::is_elected()) ptx::arrive(shared_.full(slot_));
          note_item(item);
        }
        pass_on_slot();
      }
      stage -= tiles + 2;
    }
  }

 private:
  // Of a lane's two keys in each row.
  struct TileMask {
    float added[2 * kLayout.rows];
    bool replaces[2 * kLayout.rows];
  };

  // The block's first step needs two stages. Later ones would hold them up, and so would a mask.
  FUSELINE_INLINE void start_first_stages(int stage, int key) const {
    constexpr int kStartBarrier = 1 + kLayout.consumers;
    if (stage > 0) return ptx::sync_threads(kStartBarrier, kGroupThreads);
    const Item item = Item::at(work_, blockIdx.x);
    if (stage < 0) {
      load_item(work_.query, item);
    } else {
      load_keys(item, key);
    }
    __syncwarp();
    ptx::signal_threads(kStartBarrier, kGroupThreads);
  }

  FUSELINE_INLINE void wait_for_slot() const { ptx::wait_phase(shared_.empty(slot_), parity_); }

  FUSELINE_INLINE void pass_on_slot() {
    ptx::arrive(shared_.full(slot_));
    if constexpr (kLayout.slots > kProducerWarps) {
      slot_ += kProducerWarps;
      if (slot_ < kLayout.slots) return;
      slot_ -= kLayout.slots;
    }
    parity_ ^= 1;
  }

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
  FUSELINE_INLINE TileMask read_mask(Mask mask, Item item, int first_key) const {
    const int first_row = ptx::opaque(item.row);  // Each row's addresses would wait in registers.
    TileMask tile;
#pragma unroll
    for (int i = 0; i < 2 * kLayout.rows; ++i) {
      item.row = min(first_row + i / 2, work_.rows - 1);
      const int key = first_key + i % 2 * 32 + lane();
      const bool exists = key < work_.keys;
      tile.added[i] = exists ? mask(item, key, 0.0F) : -infinity();
      tile.replaces[i] = kMaskReplaces && exists && !isnan(mask(item, key, nanf("")));
    }
    return tile;
  }

  FUSELINE_INLINE void note_mask(const TileMask& tile) const {
    unsigned flags = 0;
#pragma unroll
    for (int i = 0; i < 2 * kLayout.rows; ++i) {
      const int row = i / 2, half = i % 2;
      const ptx::SharedAddress notes = shared_.notes(slot_) + row * kLayout.row_notes_bytes;
      ptx::store_shared(notes + (32 * half + lane()) * 4, __float_as_uint(tile.added[i]));
      if constexpr (kMaskReplaces) {
        const unsigned bits = __ballot_sync(~0U, tile.replaces[i]);
        if (ptx::is_elected()) ptx::store_shared(notes + kLayout.replaced_offset + 4 * half, bits);
      }
      if (__any_sync(~0U, tile.added[i] != 0 || tile.replaces[i])) flags |= 1 << row;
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
  unsigned parity_ = 1;
  const Work& work_;
};

}  // namespace fuseline::cuda::hopper_attention
