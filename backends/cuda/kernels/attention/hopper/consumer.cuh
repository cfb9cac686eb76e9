// A consumer warpgroup of the Hopper attention kernel.
#pragma once

#include "backends/cuda/kernels/attention/hopper/softmax.cuh"

namespace fuseline::cuda::hopper_attention {

// The offset of a 16-byte piece in swizzled lines.
template <int kLineBytes>
FUSELINE_INLINE unsigned swizzled(unsigned line, unsigned piece) {
  return line * kLineBytes + (piece ^ line * kLineBytes / 128 % (kLineBytes / 16)) * 16;
}

class Consumer {
 public:
  FUSELINE_INLINE Consumer(SharedMemory shared, unsigned warp, const Work& work)
      : shared_(shared),
        work_(work),
        warp_(warp % 4),
        query_tile_(kUnits == kLayout.rows ? warp / 4 : warp / 4 % kLayout.query_tiles),
        first_row_(kUnits == kLayout.rows ? 0 : warp / 4 / kLayout.query_tiles * kUnits) {}

  FUSELINE_INLINE void run() {
    const int tiles = tiles_of(work_.keys, kTile);
    for (unsigned i = blockIdx.x; i < Item::count(work_); i += gridDim.x) {
      start_item();
      int left = tiles;
#pragma unroll 1
      do {
        attend_tile(state_ & kIsFirstTile, left == 1);
        state_ &= ~kIsFirstTile;
      } while (--left > 0);
      finish_item();
    }
    ptx::wait_for_stores<0>();
  }

 private:
  static constexpr int kUnits = kLayout.units;
  // Three consumers gain from starting the product with the values before they unpack the bias.
  static constexpr bool kValuesFirst = kLayout.consumers == 3;
  static constexpr unsigned kIsFirstTile = 1U << 31;
  static constexpr int kDepthSteps = (kLayout.width + 15) / 16;
  // The last four are sums of weights.
  static constexpr int kOutputs = kLayout.panels * kLayout.line_bytes / 4 + 4;

  FUSELINE_INLINE void advance() {
    if (++slot_ < kLayout.slots) return;
    slot_ = 0;
    parity_ ^= 1;
  }
  FUSELINE_INLINE void acquire() const { ptx::wait_phase(shared_.full(slot_), parity_); }
  FUSELINE_INLINE void release(int slot) const {
    __syncwarp();
    if (ptx::is_elected()) ptx::arrive(shared_.empty(slot));
  }

  // Where a unit lies among an item's queries, gates or outputs.
  FUSELINE_INLINE unsigned unit_offset(int unit) const {
    return ((first_row_ + unit) * kLayout.query_tiles + query_tile_) * kLayout.tile_bytes;
  }

  // Where this lane points ldmatrix or stmatrix, for 16 columns of its warp's queries.
  template <int kLineBytes>
  FUSELINE_INLINE unsigned fragment_offset(int step) const {
    return swizzled<kLineBytes>(threadIdx.x / 32 % 4 * kWarpQueries + lane() % 16,
                                2 * step + lane() / 16);
  }

  // The same, for 16 channels of a unit in the current slot.
  FUSELINE_INLINE ptx::SharedAddress fragment_of(int unit, int k) const {
    return shared_.slot(slot_) + k / 4 * kLayout.item_panel_bytes + unit_offset(unit) +
           fragment_offset<kLayout.line_bytes>(k % 4);
  }

  FUSELINE_INLINE ptx::SharedAddress parked_queries(int k) const {
    static_assert(!kLayout.parks_queries || kLayout.rows == 1);
    return shared_.base + kLayout.parked_offset + query_tile_ * kLayout.parked_bytes +
           k * kLayout.parked_panel_bytes;
  }

  FUSELINE_INLINE void start_item() {
    acquire();
#pragma unroll
    for (int i = 0; i < kUnits * kDepthSteps; ++i) {
      unsigned (&words)[4] = queries_[i / kDepthSteps][i % kDepthSteps];
      ptx::load_matrices(words, fragment_of(i / kDepthSteps, i % kDepthSteps));
      if constexpr (kScalesQueries) {
        const unsigned factors = ptx::pack_bfloat16(work_.query_factor, work_.query_factor);
#pragma unroll
        for (unsigned& word : words) word = ptx::multiply_bfloat16s(word, factors);
        ptx::pin(words);
      }
      if constexpr (kLayout.parks_queries) {
        ptx::store_matrices(parked_queries(i) + fragment_offset<32>(0), words);
      }
    }
    if constexpr (kLayout.parks_queries) {
      ptx::fence_for_async_reads();
      ptx::sync_threads(1 + query_tile_, kGroupThreads);
    }
    advance();
#pragma unroll
    for (int i = 0; i < kUnits * kOutputs; ++i) outputs_[i / kOutputs][i % kOutputs] = 0;
    state_ = kIsFirstTile;
    ptx::pin(outputs_);
    acquire();
    load_bias();
    set_to_bias();
    ptx::begin_mma();
    start_scores(0);
    ptx::commit_mma();
  }

  FUSELINE_INLINE void attend_tile(bool is_first, bool is_last) {
    const int slot = slot_;
    const ptx::SharedAddress notes = shared_.notes(slot);
    const unsigned masked =
        __reduce_or_sync(~0U, ptx::load_shared(notes + kLayout.flags_offset)) >> first_row_;
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      wait_for_mma();
      if (unit == 0) {
        ptx::wait_for_stores<0>();
        if (spent_slot_ >= 0) release(spent_slot_);
        // Any sooner, the copy engine could overtake the loads of the queries.
        if (is_first) release((slot == 0 ? kLayout.slots : slot) - 1);
        spent_slot_ = slot;
      }

      weigh(unit, is_first, masked >> unit & 1, notes);

      // The last tile stands in for its successor, whose scores go unused.
      if (unit == kUnits - 1) {
        if (!is_last) advance();
        acquire();
      }
      load_bias();
      if constexpr (!kValuesFirst) set_to_bias();
      ptx::pin(weights_);
      ptx::pin(outputs_[unit]);
      ptx::begin_mma();
      if constexpr (kValuesFirst) {
        start_outputs(slot, unit);
        set_to_bias();
        ptx::begin_mma();
      }
      start_scores((unit + 1) % kUnits);
      if constexpr (!kValuesFirst) start_outputs(slot, unit);
      ptx::commit_mma();
    }
  }

  FUSELINE_INLINE void weigh(int unit, bool is_first, bool is_masked, ptx::SharedAddress notes) {
    Softmax& softmax = softmax_[unit];
    const auto note_peaks = [&] { state_ = state_ & ~(1 << unit) | !softmax.is_settled() << unit; };
    float scale = kScales ? work_.scale : 1;
    if (__builtin_expect(is_first || is_masked, 0)) {
      if (is_masked) {
        apply_mask(scores_, scale, notes + (first_row_ + unit) * kLayout.row_notes_bytes);
        scale = 1;
      }
      if (is_first) {
        softmax.start(scores_, scale);
        note_peaks();
      }
    }
    if (__builtin_expect(state_ >> unit & 1, 0) ? softmax.exact_step(weights_, scores_, scale)
                                                : softmax.quick_step(weights_, scores_, scale)) {
      return;
    }
    softmax.careful_step(weights_, scores_, scale, outputs_[unit]);
    note_peaks();
  }

  FUSELINE_INLINE void wait_for_mma() {
    ptx::wait_for_mma<0>();
    ptx::pin(scores_);
    ptx::pin(outputs_);
  }

  FUSELINE_INLINE void load_bias() {
    if (kLayout.bias == Bias::kNone) return;
    const unsigned slot = slot_ * kLayout.slot_bytes;
#pragma unroll
    for (int i = 0; i < kTile / 16; ++i) {
      if constexpr (kLayout.bias == Bias::kAlongKeys) {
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
        kLayout.bias == Bias::kAlongKeys
            ? fragment_offset<128>(0)
            : swizzled<128>(lane() / 16 * 8 + lane() % 8, warp_ * 2 + lane() / 8 % 2);
    return __shfl_xor_sync(
        ~0U, shared_.slot(0) + kLayout.bias_offset + query_tile_ * kLayout.bias_tile_bytes + offset,
        0);
  }

  FUSELINE_INLINE void set_to_bias() {
    if constexpr (kLayout.bias != Bias::kNone) {
      const float factor = kScales ? inverse_scale_ : 1;
      ptx::pin(bias_);
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        const float2 pair = unpack(bias_[w / 4][w % 4]);
        scores_[2 * w] = pair.x * factor;
        scores_[2 * w + 1] = pair.y * factor;
      }
      ptx::pin(scores_);
    }
  }

  FUSELINE_INLINE void start_scores(int unit) {
    const unsigned line = (first_row_ + unit) * kTile;
    const unsigned keys =
        shared_.base / 16 + slot_ * (kLayout.slot_bytes / 16) + line * (kLayout.line_bytes / 16);
#pragma unroll
    for (int k = 0; k < kDepthSteps; ++k) {
      const auto b = ptx::operand_in_lines<kLayout.line_bytes>(
          keys + k / 4 * kLayout.key_panel_bytes / 16 + k % 4 * 2);
      const bool accumulates = k > 0 || kLayout.bias != Bias::kNone;
      if constexpr (kLayout.parks_queries) {
        const auto a = ptx::operand_in_lines<32>(parked_queries(k) / 16);
        ptx::warpgroup_mma<kBFloat16>(scores_, a, b, accumulates);
      } else {
        ptx::warpgroup_mma<kBFloat16>(scores_, queries_[unit][k], b, accumulates);
      }
    }
  }

  // The values' panel after the last is the block of ones, whose first 8 columns sum the weights.
  FUSELINE_INLINE void start_outputs(int slot, int unit) {
    constexpr unsigned kOnward = 1U - (1U << 16);  // Further on, and nearer to the ones.
    const unsigned line = (first_row_ + unit) * kTile;
    const unsigned values = shared_.base / 16 + (kLayout.ones_offset / 16 << 16) +
                            (slot * (kLayout.slot_bytes / 16) + kLayout.values_offset / 16 +
                             line * (kLayout.line_bytes / 16)) *
                                kOnward;
#pragma unroll
    for (int k = 0; k < kTile / 16; ++k) {
      const unsigned* a = weights_ + 4 * k;
      const auto b = [&](int panel) {
        return ptx::operand_in_lines<kLayout.line_bytes>(
            values + (panel * kLayout.key_panel_bytes / 16 + k * kLayout.line_bytes) * kOnward);
      };
      constexpr int kLast = kLayout.panels - 1;
      if constexpr (kLast > 0) {
        ptx::warpgroup_mma_by_rows<kBFloat16, 32>(outputs_[unit], a, b(0));
      }
      ptx::warpgroup_mma_by_rows<kBFloat16, kOutputs - 32 * kLast>(outputs_[unit] + 32 * kLast, a,
                                                                   b(kLast));
    }
  }

  // The outputs take the gates' place in their slot, and leave from there.
  FUSELINE_INLINE void finish_item() {
    advance();
    acquire();
    int item[4];
#pragma unroll
    for (int w = 0; w < 4; ++w)
      item[w] = ptx::warp_uniform(ptx::load_shared(shared_.notes(slot_) + 4 * w));
    wait_for_mma();
    release(spent_slot_);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const float (&sums)[kOutputs] = outputs_[unit];
      const float factor[] = {normalizer(sums[kOutputs - 4]), normalizer(sums[kOutputs - 2])};
#pragma unroll
      for (int k = 0; k < kDepthSteps; ++k) {
        const ptx::SharedAddress place = fragment_of(unit, k);
        unsigned words[4] = {};
        if constexpr (kHasGate) ptx::load_matrices(words, place);
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          const float2 gate = kHasGate ? unpack(words[w]) : float2{1, 1};
          const auto mean = [&](float sum) {
            return kZeroIfNan && factor[w % 2] == 0 ? 0 : sum * factor[w % 2];
          };
          words[w] = pack_pair<Element>(mean(sums[8 * k + 2 * w]) * gate.x,
                                        mean(sums[8 * k + 2 * w + 1]) * gate.y);
        }
        ptx::store_matrices(place, words);
      }
    }
    ptx::fence_for_async_reads();
    __syncwarp();
    if (ptx::is_elected()) {
      const int query = item[0] + query_tile_ * kTile + warp_ * kWarpQueries;
#pragma unroll
      for (int i = 0; i < kUnits * kLayout.panels; ++i) {
        const int unit = i / kLayout.panels, panel = i % kLayout.panels;
        ptx::store_box(work_.output,
                       {64 * panel, query, item[1], item[2] + first_row_ + unit, item[3]},
                       shared_.slot(slot_) + panel * kLayout.item_panel_bytes + unit_offset(unit) +
                           warp_ * kWarpQueries * kLayout.line_bytes);
      }
    }
    spent_slot_ = slot_;
    advance();
  }

  FUSELINE_INLINE static float normalizer(float sum_of_weights) {
    const bool is_blind =
        kZeroIfNan ? !(sum_of_weights > 0) : kZeroIfAllHidden && sum_of_weights == 0;
    return is_blind ? 0 : ptx::approximate_reciprocal(sum_of_weights);
  }

  SharedMemory shared_;
  const Work& work_;
  int warp_, query_tile_, first_row_;
  ptx::SharedAddress bias_place_ = find_bias();
  float inverse_scale_ = 1 / work_.scale;
  int slot_ = 0;
  unsigned parity_ = 0;
  int spent_slot_ = -1;  // To be released once the products or stores in flight have read it.
  unsigned state_;       // kIsFirstTile, and a bit for each unit whose peaks are not settled.

  Softmax softmax_[kUnits];
  float outputs_[kUnits][kOutputs];
  unsigned queries_[kUnits][kDepthSteps][4];
  unsigned bias_[kTile / 16][4];
  Sums scores_ = {};
  Weights weights_ = {};
};

}  // namespace fuseline::cuda::hopper_attention
