// The projection kernel's shared memory, and the matmuls that read their weights from it.
#pragma once

#include "backends/cuda/kernels/projection/slab.cuh"

namespace fuseline::cuda::projection {

constexpr int kGroupThreads = 128;
// A line of shared memory: one channel of a tile of planes, or 64 values of k of a weight's column.
constexpr int kLineBytes = 128;

// What a step of 16 values of k adds to an operand's descriptor. A panel holds four steps.
FUSELINE_INLINE constexpr int step_offset(int step, int panel_bytes) {
  return (step / 4 * panel_bytes + step % 4 * 32) / 16;
}

template <class Config>
struct SharedMemory {
  ptx::SharedAddress base;

  FUSELINE_INLINE ptx::SharedAddress slot(int index) const {
    return base + index * Config::kSlotBytes;
  }
  FUSELINE_INLINE ptx::SharedAddress planes(int consumer) const {
    return base + Config::kPlanesOffset + consumer * Config::kPlaneChannels * kLineBytes;
  }
  FUSELINE_INLINE ptx::SharedAddress parking(int consumer) const {
    return base + Config::kParkingOffset + consumer * Config::kParkedChannels * kLineBytes;
  }
  FUSELINE_INLINE ptx::SharedAddress staging(int consumer, int buffer) const {
    return base + Config::kStagingOffset +
           (consumer * Config::kStagingBuffers + buffer) * Config::kStagingBytes;
  }
  FUSELINE_INLINE ptx::SharedAddress full(int index) const {
    return base + Config::kBarriersOffset + 8 * index;
  }
  FUSELINE_INLINE ptx::SharedAddress planes_full(int consumer) const {
    return full(Config::kSlots + consumer);
  }
  FUSELINE_INLINE ptx::SharedAddress ticket(int consumer, int parity) const {
    return planes_full(Config::kConsumers + consumer) + 4 * parity;
  }
  // Counts the warps that are done with a slot.
  FUSELINE_INLINE ptx::SharedAddress departures(int index) const {
    return ticket(Config::kConsumers, 0) + 4 * index;
  }

  FUSELINE_INLINE void fill(int index, const char* weights) const {
    ptx::arrive_expecting(full(index), Config::kSlotBytes);
    ptx::bulk_load(slot(index), weights, Config::kSlotBytes, full(index));
  }
};

template <int kSlots>
struct RingPosition {
  int slot = 0;
  unsigned parity = 0;

  FUSELINE_INLINE void advance() {
    if (++slot < kSlots) return;
    slot = 0;
    parity ^= 1;
  }
};

// The left operand of matmuls. Its first `kKept` slabs are in registers, four words for each step
// of 16 channels. Any others are parked in shared memory, in panels like those of the weights.
template <class T, int kSlabs, int kKept>
struct Operand {
  static constexpr int kPanelBytes = kTileRows * kLineBytes;
  unsigned words[kKept > 0 ? 8 * kKept : 1];
  ptx::SharedAddress parked;

  FUSELINE_INLINE void set(int s, const StoredSlab<T>& slab) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned step[] = {slab.words[0][2 * half], slab.words[1][2 * half],
                               slab.words[0][2 * half + 1], slab.words[1][2 * half + 1]};
      if (s < kKept) {
#pragma unroll
        for (int w = 0; w < 4; ++w) words[8 * s + 4 * half + w] = step[w];
      } else {
        const int row = warp_in_group() * kWarpRows + lane() % 16;
        const int piece = (s - kKept) % 2 * 4 + 2 * half + lane() / 16;
        ptx::store_matrices(
            parked + (s - kKept) / 2 * kPanelBytes + row * kLineBytes + (piece ^ row % 8) * 16,
            step);
      }
    }
  }

  // Starts one step of a matmul, with the step's weights.
  template <int kSums>
  FUSELINE_INLINE void multiply(float (&sums)[kSums], int step, uint64_t weights) const {
    constexpr bool kBFloat16 = kIsSame<T, BFloat16>;
    if (step < 2 * kKept) {
      ptx::warpgroup_mma<kBFloat16>(sums, words + 4 * step, weights, step > 0);
    } else {
      const uint64_t rows =
          ptx::swizzled_operand(ptx::opaque(parked)) + step_offset(step - 2 * kKept, kPanelBytes);
      ptx::warpgroup_mma<kBFloat16>(sums, rows, weights, step > 0);
    }
  }
};

template <int kSlabs>
struct Accumulator {
  float sums[16 * kSlabs];

  FUSELINE_INLINE Slab slab(int s) const {
    return make_slab([&](int i) { return sums[16 * s + i]; });
  }
};

// A consumer's way through the packed weights, which lie in the order that a tile uses them.
template <class Config>
class Weights {
 public:
  FUSELINE_INLINE Weights(SharedMemory<Config> shared, int consumer, const char* packed)
      : shared_(shared), consumer_(consumer), packed_(packed) {
    if (consumer == Config::kConsumers - 1) pass_turn();
  }

  // Comes before a tile's first matmul.
  FUSELINE_INLINE void rewind(bool is_last_tile) {
    if constexpr (Config::kStreams) {
      next_ = Config::kSlots * Config::kSlotBytes;
      is_last_tile_ = is_last_tile;
    } else {
      ptx::wait_phase(shared_.full(0), 0);
      next_ = 0;
    }
  }

  // Comes before a chunk's first matmul.
  FUSELINE_INLINE void take_turn() const {
    if constexpr (Config::kTakesTurns) ptx::sync_threads(kFirstTurn + consumer_, 2 * kGroupThreads);
  }

  // Starts `matmul` = `operand` x the next chunk of weights.
  template <int kColumnSlabs, class T, int kDepthSlabs, int kKept>
  FUSELINE_INLINE void multiply(Accumulator<kColumnSlabs>& matmul,
                                const Operand<T, kDepthSlabs, kKept>& operand) {
    constexpr int kPanelBytes = kColumnSlabs * kSlabChannels * kLineBytes;
    constexpr int kSteps = 2 * kDepthSlabs;
    constexpr int kBatch = Config::kStreams ? 4 * (Config::kSlotBytes / kPanelBytes) : kSteps;
#pragma unroll
    for (int first = 0; first < kSteps; first += kBatch) {
      const uint64_t panels = ptx::swizzled_operand(acquire((kSteps + 3) / 4 * kPanelBytes));
      ptx::begin_mma();
#pragma unroll
      for (int step = 0; step < kBatch && first + step < kSteps; ++step) {
        operand.multiply(matmul.sums, first + step, panels + step_offset(step, kPanelBytes));
      }
      ptx::commit_mma();
      if constexpr (Config::kStreams) {
        if (in_use_ >= 0) release_after<1>();
        in_use_ = ring_.slot;
        ring_.advance();
      }
    }
  }

  // Waits for all matmuls in flight.
  template <class... Accumulators>
  FUSELINE_INLINE void finish(Accumulators&... matmuls) {
    pass_turn();
    release_after<0>();
    (pin(matmuls), ...);
  }

 private:
  static constexpr int kFirstTurn = 8;  // A barrier's number.

  FUSELINE_INLINE void pass_turn() const {
    if constexpr (Config::kTakesTurns) {
      ptx::signal_threads(kFirstTurn + (consumer_ + 1) % Config::kConsumers, 2 * kGroupThreads);
    }
  }

  FUSELINE_INLINE ptx::SharedAddress acquire(int resident_bytes) {
    if constexpr (Config::kStreams) {
      ptx::wait_phase(shared_.full(ring_.slot), ring_.parity);
      return shared_.slot(ring_.slot);
    } else {
      next_ += resident_bytes;
      return shared_.slot(0) + next_ - resident_bytes;
    }
  }

  template <int kPending>
  FUSELINE_INLINE void release_after() {
    ptx::wait_for_mma<kPending>();
    if constexpr (Config::kStreams) {
      constexpr unsigned kLastWarp = 4 * Config::kConsumers - 1;
      const bool is_for_next_tile = next_ >= Config::kWeightBytes;
      if (lane() == 0 && ptx::count_shared(shared_.departures(in_use_), kLastWarp) == kLastWarp &&
          !(is_for_next_tile && is_last_tile_)) {
        shared_.fill(in_use_, packed_ + next_ - (is_for_next_tile ? Config::kWeightBytes : 0));
      }
      __syncwarp();
      next_ += Config::kSlotBytes;
      in_use_ = -1;
    }
  }

  template <int kSlabs>
  FUSELINE_INLINE static void pin(Accumulator<kSlabs>& matmul) {
#pragma unroll
    for (float& sum : matmul.sums) ptx::pin(sum);
  }

  SharedMemory<Config> shared_;
  int consumer_;
  const char* packed_;
  unsigned next_;  // The offset of the resident weights to use next, or of those to stream next.
  bool is_last_tile_;
  RingPosition<Config::kSlots> ring_;
  int in_use_ = -1;  // The slot that matmuls in flight are reading.
};

}  // namespace fuseline::cuda::projection
