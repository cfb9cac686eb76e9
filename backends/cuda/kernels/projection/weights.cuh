// The projection kernel's shared memory, and the matmuls that read their weights from it.
#pragma once

#include "backends/cuda/kernels/projection/slab.cuh"
#include "backends/cuda/kernels/ring.cuh"

namespace fuseline::cuda::projection {

constexpr int kGroupThreads = 128;
// A line of shared memory: one channel of a tile of planes, or 64 values of k of a weight's column.
constexpr int kLineBytes = 128;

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
  FUSELINE_INLINE ptx::SharedAddress ticket(int consumer) const {
    return planes_full(Config::kConsumers + consumer);
  }
  FUSELINE_INLINE ptx::SharedAddress empty(int index) const {
    return ticket(Config::kConsumers + index);
  }

  FUSELINE_INLINE void fill(int index, const char* weights, int bytes = Config::kSlotBytes) const {
    ptx::arrive_expecting(full(index), bytes);
    ptx::bulk_load(slot(index), weights, bytes, full(index));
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

  // Sets every slab, for an operand that parks none.
  template <class Slabs>
  FUSELINE_INLINE void fill(Slabs slabs) {
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) set(s, StoredSlab<T>::of(slabs(s)));
#pragma unroll
    for (unsigned& word : words) word = ptx::opaque(word);  // Rounded before the next turn.
  }

  // Starts one step of a matmul, with the step's weights.
  template <int kSums>
  FUSELINE_INLINE void multiply(float (&sums)[kSums], int step, uint64_t weights) const {
    constexpr bool kBFloat16 = kIsSame<T, BFloat16>;
    if (step < 2 * kKept) {
      ptx::warpgroup_mma<kBFloat16>(sums, words + 4 * step, weights, step > 0);
    } else {
      const uint64_t rows = ptx::swizzled_operand(ptx::opaque(parked)) +
                            ptx::step_offset(step - 2 * kKept, kPanelBytes);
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
  FUSELINE_INLINE Weights(SharedMemory<Config> shared, int consumer)
      : shared_(shared), consumer_(consumer) {
    if (consumer == Config::kConsumers - 1) pass_turn();
  }

  // Comes before a tile's first matmul.
  FUSELINE_INLINE void rewind() {
    if constexpr (!Config::kStreams) ptx::wait_phase(shared_.full(0), 0);
    next_ = 0;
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
        operand.multiply(matmul.sums, first + step, panels + ptx::step_offset(step, kPanelBytes));
      }
      commit();
    }
  }

  // Starts `matmul` += `operand` x the next panel of weights, which has all of its columns.
  // After paired matmuls, k fills half of a line, and columns from 64 on have the other half.
  template <int kColumnSlabs, class T, int kDepthSlabs>
  FUSELINE_INLINE void accumulate(Accumulator<kColumnSlabs>& matmul,
                                  const Operand<T, kDepthSlabs, kDepthSlabs>& operand) {
    constexpr int kLines = Config::kIsPaired ? 64 : kColumnSlabs * kSlabChannels;
    constexpr int kPanelBytes = kLines * kLineBytes;
    static_assert(kDepthSlabs <= (Config::kIsPaired ? 1 : 2) && kPanelBytes <= Config::kSlotBytes);
    constexpr int kSlabsAtOnce = kColumnSlabs % 2 == 0 ? 2 : 1;
    const uint64_t panel = ptx::swizzled_operand(acquire(kPanelBytes));
    ptx::begin_mma();
#pragma unroll
    for (int step = 0; step < 2 * kDepthSlabs; ++step) {
#pragma unroll
      for (int s = 0; s < kColumnSlabs; s += kSlabsAtOnce) {
        const int column = s * kSlabChannels;
        ptx::warpgroup_mma<kIsSame<T, BFloat16>>(
            reinterpret_cast<float (&)[16 * kSlabsAtOnce]>(matmul.sums[16 * s]),
            operand.words + 4 * step,
            panel + ptx::step_offset(step + column / kLines * 2, 0) +
                column % kLines * kLineBytes / 16,
            true);
      }
    }
    commit();
  }

  // Comes after a chunk's last matmul has started.
  FUSELINE_INLINE void pass_turn() const {
    if constexpr (Config::kTakesTurns) {
      ptx::signal_threads(kFirstTurn + (consumer_ + 1) % Config::kConsumers, 2 * kGroupThreads);
    }
  }

  // Waits for all matmuls in flight.
  template <class... Accumulators>
  FUSELINE_INLINE void finish(Accumulators&... matmuls) {
    leave_after<0>();
    (pin(matmuls), ...);
  }

 private:
  static constexpr int kFirstTurn = 8;  // A barrier's number.

  // The next so many bytes of weights. In a stream they fill a slot, unless the matmuls are paired.
  FUSELINE_INLINE ptx::SharedAddress acquire(int bytes) {
    if (Config::kStreams && next_ == 0) ptx::wait_phase(shared_.full(ring_.slot), ring_.parity);
    const ptx::SharedAddress start = shared_.slot(Config::kStreams ? ring_.slot : 0) + next_;
    next_ += Config::kStreams && !Config::kIsPaired ? Config::kSlotBytes : bytes;
    return start;
  }

  // Ends the matmuls on the weights last acquired. If they end a slot, leaves the one before it.
  FUSELINE_INLINE void commit() {
    ptx::commit_mma();
    if (!Config::kStreams || next_ < Config::kSlotBytes) return;
    if (in_use_ >= 0) leave_after<1>();
    in_use_ = ring_.slot;
    ring_.advance();
    next_ = 0;
  }

  template <int kPending>
  FUSELINE_INLINE void leave_after() {
    ptx::wait_for_mma<kPending>();
    if (Config::kStreams && in_use_ >= 0 && lane() == 0) ptx::arrive(shared_.empty(in_use_));
    in_use_ = -1;
  }

  template <int kSlabs>
  FUSELINE_INLINE static void pin(Accumulator<kSlabs>& matmul) {
#pragma unroll
    for (float& sum : matmul.sums) ptx::pin(sum);
  }

  SharedMemory<Config> shared_;
  int consumer_;
  unsigned next_;  // The offset of the weights to use next, in their slot.
  RingPosition<Config::kSlots> ring_;
  int in_use_ = -1;  // A slot behind `ring_` that matmuls in flight are reading.
};

// The producer's one thread: passes so many bytes of weights through the ring, `rounds` times.
template <class Config>
FUSELINE_INLINE void stream_weights(SharedMemory<Config> shared, const char* packed, int bytes,
                                    int rounds) {
  RingPosition<Config::kSlots> ring;
#pragma unroll 1
  for (; rounds > 0; --rounds) {
#pragma unroll 1
    for (int offset = 0; offset < bytes; offset += Config::kSlotBytes) {
      ptx::wait_phase(shared.empty(ring.slot), ring.parity ^ 1);
      shared.fill(ring.slot, packed + offset);
      ring.advance();
    }
  }
}

}  // namespace fuseline::cuda::projection
