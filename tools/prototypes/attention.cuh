// The attention kernel for sm_90a: softmax(scale * q k + bias + mask) v, times an optional gate.
// All rows share the bias, and all queries and heads of a row share its mask of keys.
//
// Tiles.     A unit is 64 queries of one row and one head. An item is `kQueryTiles` by `kRows`
//            units, which share keys along one side and bias along the other. Keys go by in tiles
//            of 64, the last tile first: it is the one most often masked or short, and an item's
//            first tile needs careful steps anyway (see attention_softmax.cuh).
// Steps.     A step is one tile of keys for one unit, and a consumer's units take turns. It ends by
//            starting its product with the values, and the next step's scores. The bias starts
//            their accumulator, and a block of ones beside the values sums the weights.
// Warps.     Blocks are persistent. Each of 2 to 4 consumer warpgroups has an equal share of an
//            item's units. In a further warpgroup, each warp fills one slot of a ring.
// Memory.    An item's stages pass through that ring: its queries, which go on to registers; a
//            stage of keys, values and bias for each tile; and its gates, which the outputs
//            replace. Beside each slot lie notes: the masks, or the item's coordinates.
// Barriers.  full[slot]   the stage has arrived, and its notes are written.
//            empty[slot]  every consumer warp is done with it.
//
// `Config` is as in attention_variant.cu.
#pragma once

#include "tools/prototypes/attention_layout.cuh"
#include "tools/prototypes/attention_softmax.cuh"

namespace fuseline::cuda::attention {

FUSELINE_INLINE int lane() { return threadIdx.x % 32; }
FUSELINE_INLINE unsigned warp_uniform(unsigned value) { return __shfl_sync(~0U, value, 0); }
FUSELINE_INLINE unsigned tiles_of(unsigned count, unsigned tile) {
  return (count + tile - 1) / tile;
}

// The offset of a 16-byte piece in swizzled lines.
template <int kLineBytes>
FUSELINE_INLINE unsigned swizzled(unsigned line, unsigned piece) {
  return line * kLineBytes + (piece ^ line * kLineBytes / 128 % (kLineBytes / 16)) * 16;
}

template <class Config>
struct SharedMemory {
  using L = Layout<Config>;
  ptx::SharedAddress base;

  FUSELINE_INLINE ptx::SharedAddress slot(int index) const { return base + index * L::kSlotBytes; }
  FUSELINE_INLINE ptx::SharedAddress ones() const { return base + L::kOnesOffset; }
  FUSELINE_INLINE ptx::SharedAddress notes(int index) const {
    return base + L::kNotesOffset + index * L::kNotesBytes;
  }
  FUSELINE_INLINE ptx::SharedAddress full(int index) const {
    return base + L::kBarriersOffset + 8 * index;
  }
  FUSELINE_INLINE ptx::SharedAddress empty(int index) const { return full(Config::kSlots + index); }
};

template <class Config>
struct Item {
  int query, head, row, batch;

  FUSELINE_INLINE static unsigned count(const Work& work) {
    return tiles_of(work.queries, Layout<Config>::kItemQueries) *
           tiles_of(work.rows, Config::kRows) * work.heads * work.batches;
  }

  // Items that run at the same time share their keys and their bias in L2.
  FUSELINE_INLINE static Item at(const Work& work, unsigned index) {
    const auto digit = [&](unsigned radix) {
      const int low = index % radix;
      index /= radix;
      return low;
    };
    Item item;
    item.query =
        digit(tiles_of(work.queries, Layout<Config>::kItemQueries)) * Layout<Config>::kItemQueries;
    item.head = digit(work.heads_together);
    item.row = digit(tiles_of(work.rows, Config::kRows)) * Config::kRows;
    item.head += digit(unsigned(work.heads) / work.heads_together) * work.heads_together;
    item.batch = index;
    return item;
  }
};

// A warp of the producer, which fills one slot.
template <class Config>
class Producer {
 public:
  FUSELINE_INLINE Producer(SharedMemory<Config> shared, int slot, const Work& work)
      : shared_(shared), slot_(slot), work_(work) {}

  template <class Mask>
  FUSELINE_INLINE void run(Mask mask) {
    const int tiles = tiles_of(work_.keys, kTile);
    int stage = slot_ - 1;  // The queries are stage -1, and the gates come after the tiles.
    unsigned parity = 1;
    for (unsigned i = blockIdx.x; i < Item<Config>::count(work_); i += gridDim.x) {
      const auto item = Item<Config>::at(work_, i);
      for (; stage <= tiles; stage += Config::kSlots, parity ^= 1) {
        ptx::wait_phase(shared_.empty(slot_), parity);
        if (stage < 0) {
          load_item(work_.query, item);
        } else if (stage < tiles) {
          const int key = (tiles - 1 - stage) * kTile;
          load_keys(item, key);
          note_mask(mask, item, key);
        } else {
          if constexpr (Config::kGate != Gate::kNone) load_item(work_.gate, item);
          if (Config::kGate == Gate::kNone && ptx::is_elected()) ptx::arrive(shared_.full(slot_));
          note_item(item);
        }
        __syncwarp();
        if (ptx::is_elected()) ptx::arrive(shared_.full(slot_));
      }
      stage -= tiles + 2;
    }
  }

 private:
  using L = Layout<Config>;

  FUSELINE_INLINE void load(ptx::SharedAddress to, int panel_bytes, const ptx::TensorMap& map,
                            Item<Config> item, int position) const {
#pragma unroll
    for (int panel = 0; panel < L::kPanels; ++panel) {
      ptx::load_box(to + panel * panel_bytes, map,
                    {64 * panel, position, item.head, item.row, item.batch}, shared_.full(slot_));
    }
  }

  FUSELINE_INLINE void load_item(const ptx::TensorMap& map, Item<Config> item) const {
    if (!ptx::is_elected()) return;
    ptx::arrive_expecting(shared_.full(slot_), L::kItemBytes);
    load(shared_.slot(slot_), L::kItemPanelBytes, map, item, item.query);
  }

  FUSELINE_INLINE void load_keys(Item<Config> item, int key) const {
    if (!ptx::is_elected()) return;
    const ptx::SharedAddress slot = shared_.slot(slot_);
    const ptx::SharedAddress full = shared_.full(slot_);
    ptx::arrive_expecting(full, L::kKeyStageBytes);
    load(slot, L::kKeyPanelBytes, work_.key, item, key);
    load(slot + L::kValuesOffset, L::kKeyPanelBytes, work_.value, item, key);
    if constexpr (Config::kBias != Bias::kNone) {
      constexpr bool kAlongKeys = Config::kBias == Bias::kAlongKeys;
#pragma unroll
      for (int tile = 0; tile < Config::kQueryTiles; ++tile) {
        const int query = item.query + tile * kTile;
        ptx::load_box(
            slot + L::kBiasOffset + tile * L::kBiasTileBytes, work_.bias,
            {kAlongKeys ? key : query, kAlongKeys ? query : key, item.head, 0, item.batch}, full);
      }
    }
  }

  template <class Mask>
  FUSELINE_INLINE void note_mask(Mask mask, Item<Config> item, int first_key) const {
    float added[Config::kRows][2];
#pragma unroll
    for (int i = 0; i < 2 * Config::kRows; ++i) {
      const int row = min(item.row + i / 2, work_.rows - 1);
      const int key = first_key + i % 2 * 32 + lane();
      added[i / 2][i % 2] = key < work_.keys ? mask(item.batch, row, key) : -infinity();
    }
    unsigned flags = 0;
#pragma unroll
    for (int row = 0; row < Config::kRows; ++row) {
      const ptx::SharedAddress words = shared_.notes(slot_) + (row * kTile + lane()) * 4;
      ptx::store_shared(words, __float_as_uint(added[row][0]));
      ptx::store_shared(words + 32 * 4, __float_as_uint(added[row][1]));
      if (__any_sync(~0U, added[row][0] != 0 || added[row][1] != 0)) flags |= 1 << row;
    }
    if (ptx::is_elected()) ptx::store_shared(shared_.notes(slot_) + L::kFlagsOffset, flags);
  }

  FUSELINE_INLINE void note_item(Item<Config> item) const {
    if (!ptx::is_elected()) return;
    const int words[] = {item.query, item.head, item.row, item.batch};
#pragma unroll
    for (int w = 0; w < 4; ++w) ptx::store_shared(shared_.notes(slot_) + 4 * w, words[w]);
  }

  SharedMemory<Config> shared_;
  int slot_;
  const Work& work_;
};

template <class Config>
class Consumer {
 public:
  FUSELINE_INLINE Consumer(SharedMemory<Config> shared, unsigned warp, const Work& work)
      : shared_(shared),
        work_(work),
        warp_(warp % 4),
        query_tile_(kUnits == Config::kRows ? warp / 4 : warp / 4 % Config::kQueryTiles),
        first_row_(kUnits == Config::kRows ? 0 : warp / 4 / Config::kQueryTiles * kUnits) {}

  FUSELINE_INLINE void run() {
    const int tiles = tiles_of(work_.keys, kTile);
    for (unsigned i = blockIdx.x; i < Item<Config>::count(work_); i += gridDim.x) {
      start_item();
      int left = tiles;
#pragma unroll 1
      do {
        attend_tile(left == 1);
      } while (--left > 0);
      finish_item();
    }
    ptx::wait_for_stores<0>();
  }

 private:
  using T = typename Config::Element;
  using F = Format<T>;
  using L = Layout<Config>;
  static constexpr bool kBFloat16 = kIsSame<T, BFloat16>;
  static constexpr int kUnits = L::kUnits;
  static constexpr int kDepthSteps = (Config::kWidth + 15) / 16;
  // The last four are sums of weights.
  static constexpr int kOutputs = L::kPanels * L::kLineBytes / 4 + 4;

  FUSELINE_INLINE void advance() {
    if (++slot_ < Config::kSlots) return;
    slot_ = 0;
    parity_ ^= 1;
  }
  FUSELINE_INLINE void acquire() const { ptx::wait_phase(shared_.full(slot_), parity_); }
  FUSELINE_INLINE void release(int slot) const {
    if (ptx::is_elected()) ptx::arrive(shared_.empty(slot));
  }

  // Where a unit lies among an item's queries, gates or outputs.
  FUSELINE_INLINE unsigned unit_offset(int unit) const {
    return ((first_row_ + unit) * Config::kQueryTiles + query_tile_) * L::kTileBytes;
  }

  // Where this lane points ldmatrix or stmatrix, for 16 columns of its warp's queries.
  template <int kLineBytes>
  FUSELINE_INLINE unsigned fragment_offset(int step) const {
    return swizzled<kLineBytes>(threadIdx.x / 32 % 4 * kWarpQueries + lane() % 16,
                                2 * step + lane() / 16);
  }

  // The same, for 16 channels of a unit in the current slot.
  FUSELINE_INLINE ptx::SharedAddress fragment_of(int unit, int k) const {
    return shared_.slot(slot_) + k / 4 * L::kItemPanelBytes + unit_offset(unit) +
           fragment_offset<L::kLineBytes>(k % 4);
  }

  FUSELINE_INLINE void start_item() {
    acquire();
#pragma unroll
    for (int i = 0; i < kUnits * kDepthSteps; ++i) {
      ptx::load_matrices(queries_[i / kDepthSteps][i % kDepthSteps],
                         fragment_of(i / kDepthSteps, i % kDepthSteps));
    }
    __syncwarp();
    release(slot_);
    advance();
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      softmax_[unit].reset();
#pragma unroll
      for (float& sum : outputs_[unit]) sum = 0;
    }
    unsettled_ = ~0U;
    ptx::pin(outputs_);
    acquire();
    load_bias();
    set_to_bias();
    ptx::begin_mma();
    start_scores(0);
    ptx::commit_mma();
  }

  FUSELINE_INLINE void attend_tile(bool is_last) {
    const int slot = slot_;
    const ptx::SharedAddress notes = shared_.notes(slot);
    const unsigned masked =
        __reduce_or_sync(~0U, ptx::load_shared(notes + L::kFlagsOffset)) >> first_row_;
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      wait_for_mma();
      if (unit == 0) {
        ptx::wait_for_stores<0>();
        if (spent_slot_ >= 0) release(spent_slot_);
        spent_slot_ = slot;
      }

      const float scale = Config::kScales ? work_.scale : 1;
      const bool is_quick = ((masked | unsettled_) >> unit & 1) == 0;
      if (__builtin_expect(!is_quick || !softmax_[unit].quick_step(weights_, scores_, scale), 0)) {
        const ptx::SharedAddress mask = notes + (first_row_ + unit) * kTile * 4;
        softmax_[unit].careful_step(weights_, scores_, scale, mask, outputs_[unit]);
        unsettled_ = unsettled_ & ~(1 << unit) | !softmax_[unit].is_settled() << unit;
      }

      // The last tile stands in for its successor, whose scores go unused.
      if (unit == kUnits - 1) {
        if (!is_last) advance();
        acquire();
      }
      load_bias();
      if constexpr (!Config::kValuesFirst) set_to_bias();
      ptx::pin(weights_);
      ptx::pin(outputs_[unit]);
      ptx::begin_mma();
      if constexpr (Config::kValuesFirst) {
        start_outputs(slot, unit);
        set_to_bias();
        ptx::begin_mma();
      }
      start_scores((unit + 1) % kUnits);
      if constexpr (!Config::kValuesFirst) start_outputs(slot, unit);
      ptx::commit_mma();
    }
  }

  FUSELINE_INLINE void wait_for_mma() {
    ptx::wait_for_mma<0>();
    ptx::pin(scores_);
    ptx::pin(outputs_);
  }

  FUSELINE_INLINE void load_bias() {
    if (Config::kBias == Bias::kNone) return;
    const unsigned slot = slot_ * L::kSlotBytes;
#pragma unroll
    for (int i = 0; i < kTile / 16; ++i) {
      if constexpr (Config::kBias == Bias::kAlongKeys) {
        ptx::load_matrices(bias_[i], (bias_place_ ^ 32 * i) + slot);
      } else {
        ptx::load_matrices_transposed(bias_[i], bias_place_ + slot + i * 16 * 128);
      }
    }
  }

  // Where this lane points ldmatrix for the first 16 keys in slot 0. The shuffle keeps the compiler
  // from working it out anew in each step.
  FUSELINE_INLINE ptx::SharedAddress find_bias() const {
    const unsigned offset =
        Config::kBias == Bias::kAlongKeys
            ? fragment_offset<128>(0)
            : swizzled<128>(lane() / 16 * 8 + lane() % 8, warp_ * 2 + lane() / 8 % 2);
    return __shfl_xor_sync(
        ~0U, shared_.slot(0) + L::kBiasOffset + query_tile_ * L::kBiasTileBytes + offset, 0);
  }

  FUSELINE_INLINE void set_to_bias() {
    if constexpr (Config::kBias != Bias::kNone) {
      const float factor = Config::kScales ? inverse_scale_ : 1;
      ptx::pin(bias_);
#pragma unroll
      for (int w = 0; w < kTile / 4; ++w) {
        const float2 pair = F::unpack(bias_[w / 4][w % 4]);
        scores_[2 * w] = pair.x * factor;
        scores_[2 * w + 1] = pair.y * factor;
      }
      ptx::pin(scores_);
    }
  }

  FUSELINE_INLINE void start_scores(int unit) {
    const unsigned line = (first_row_ + unit) * kTile;
    const unsigned keys =
        shared_.base / 16 + slot_ * (L::kSlotBytes / 16) + line * (L::kLineBytes / 16);
#pragma unroll
    for (int k = 0; k < kDepthSteps; ++k) {
      const auto b =
          ptx::operand_in_lines<L::kLineBytes>(keys + k / 4 * L::kKeyPanelBytes / 16 + k % 4 * 2);
      const bool accumulates = k > 0 || Config::kBias != Bias::kNone;
      ptx::warpgroup_mma<kBFloat16>(scores_, queries_[unit][k], b, accumulates);
    }
  }

  // The values' panel after the last is the block of ones, whose first 8 columns sum the weights.
  FUSELINE_INLINE void start_outputs(int slot, int unit) {
    constexpr unsigned kOnward = 1U - (1U << 16);  // Further on, and nearer to the ones.
    const unsigned line = (first_row_ + unit) * kTile;
    const unsigned values =
        shared_.base / 16 + (L::kOnesOffset / 16 << 16) +
        (slot * (L::kSlotBytes / 16) + L::kValuesOffset / 16 + line * (L::kLineBytes / 16)) *
            kOnward;
#pragma unroll
    for (int k = 0; k < kTile / 16; ++k) {
      const unsigned* a = weights_ + 4 * k;
      const auto b = [&](int panel) {
        return ptx::operand_in_lines<L::kLineBytes>(
            values + (panel * L::kKeyPanelBytes / 16 + k * L::kLineBytes) * kOnward);
      };
      constexpr int kLast = L::kPanels - 1;
      if constexpr (kLast > 0) {
        ptx::warpgroup_product_by_rows<kBFloat16, 32>(outputs_[unit], a, b(0));
      }
      ptx::warpgroup_product_by_rows<kBFloat16, kOutputs - 32 * kLast>(outputs_[unit] + 32 * kLast,
                                                                       a, b(kLast));
    }
  }

  // The outputs take the gates' place in their slot, and leave from there.
  FUSELINE_INLINE void finish_item() {
    advance();
    acquire();
    int item[4];
#pragma unroll
    for (int w = 0; w < 4; ++w)
      item[w] = warp_uniform(ptx::load_shared(shared_.notes(slot_) + 4 * w));
    wait_for_mma();
    release(spent_slot_);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const float(&sums)[kOutputs] = outputs_[unit];
      const float factor[] = {ptx::approximate_reciprocal(sums[kOutputs - 4]),
                              ptx::approximate_reciprocal(sums[kOutputs - 2])};
#pragma unroll
      for (int k = 0; k < kDepthSteps; ++k) {
        const ptx::SharedAddress place = fragment_of(unit, k);
        unsigned words[4] = {};
        if constexpr (Config::kGate != Gate::kNone) ptx::load_matrices(words, place);
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          const float2 gate = F::unpack(words[w]);
          words[w] = F::pack(gated(sums[8 * k + 2 * w] * factor[w % 2], gate.x),
                             gated(sums[8 * k + 2 * w + 1] * factor[w % 2], gate.y));
        }
        ptx::store_matrices(place, words);
      }
    }
    ptx::fence_for_async_reads();
    __syncwarp();
    if (ptx::is_elected()) {
      const int query = item[0] + query_tile_ * kTile + warp_ * kWarpQueries;
#pragma unroll
      for (int i = 0; i < kUnits * L::kPanels; ++i) {
        const int unit = i / L::kPanels, panel = i % L::kPanels;
        ptx::store_box(work_.output,
                       {64 * panel, query, item[1], item[2] + first_row_ + unit, item[3]},
                       shared_.slot(slot_) + panel * L::kItemPanelBytes + unit_offset(unit) +
                           warp_ * kWarpQueries * L::kLineBytes);
      }
    }
    spent_slot_ = slot_;
    advance();
  }

  FUSELINE_INLINE static float gated(float value, float gate) {
    if constexpr (Config::kGate == Gate::kSigmoid) {
      return value * ptx::approximate_reciprocal(1 + ptx::approximate_power_of_two(gate * -kLog2E));
    }
    return Config::kGate == Gate::kFactor ? value * gate : value;
  }

  SharedMemory<Config> shared_;
  const Work& work_;
  int warp_, query_tile_, first_row_;
  ptx::SharedAddress bias_place_ = find_bias();
  float inverse_scale_ = 1 / work_.scale;
  int slot_ = 0;
  unsigned parity_ = 0;
  int spent_slot_ = -1;  // To be released once the products or stores in flight have read it.
  unsigned unsettled_;   // A bit for each unit whose next step must be careful.

  Softmax<T, Config::kPolynomial> softmax_[kUnits];
  float outputs_[kUnits][kOutputs];
  unsigned queries_[kUnits][kDepthSteps][4];
  unsigned bias_[kTile / 16][4];
  float scores_[kTile / 2] = {};
  unsigned weights_[kTile / 4] = {};
};

// The whole kernel. `mask(batch, row, key)` gives what is added to that key's scores.
template <class Config, class Mask>
FUSELINE_INLINE void run(const Work& work, Mask mask) {
  using L = Layout<Config>;
  extern __shared__ __align__(1024) char memory[];
  const SharedMemory<Config> shared = {ptx::shared_address(memory)};
  if (threadIdx.x < Config::kSlots) {
    ptx::init_barrier(shared.full(threadIdx.x), 2);
    ptx::init_barrier(shared.empty(threadIdx.x), 4 * Config::kConsumers);
    ptx::publish_barriers();
  }
  for (int offset = 4 * threadIdx.x; offset < L::kOnesBytes; offset += 4 * L::kThreads) {
    ptx::store_shared(shared.ones() + offset, twice(Format<typename Config::Element>::kOne));
  }
  ptx::fence_for_async_reads();
  __syncthreads();
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();

  constexpr int kPool = 65536 / L::kThreads / 8 * 8 * (Config::kConsumers + 1);
  constexpr int kProducerRegisters = Config::kConsumers == 2 ? 40 : 32;
  const unsigned warp = warp_uniform(threadIdx.x / 32);
  if (warp >= 4 * Config::kConsumers) {
    ptx::lower_registers<kProducerRegisters>();
    if (warp % 4 < Config::kSlots) Producer<Config>(shared, warp % 4, work).run(mask);
  } else {
    ptx::raise_registers<(kPool - kProducerRegisters) / Config::kConsumers / 8 * 8>();
    Consumer<Config>(shared, warp, work).run();
  }
}

}  // namespace fuseline::cuda::attention
