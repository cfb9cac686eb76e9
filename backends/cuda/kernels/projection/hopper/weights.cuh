// The projection kernel's matmuls on wgmma, and the copy engine that feeds them their weights.
#pragma once

#include "backends/cuda/kernels/projection/consumer.cuh"
#include "backends/cuda/kernels/ring.cuh"

namespace fuseline::cuda::projection {

template <class Config>
FUSELINE_INLINE void fill_slot(SharedMemory<Config> shared, int slot, const char* weights,
                               int bytes) {
  ptx::arrive_expecting(shared.full(slot), bytes);
  ptx::bulk_load(shared.slot(slot), weights, bytes, shared.full(slot));
}

// Starts one step of a matmul, with the step's weights.
template <int kSums, class T, int kSlabs, int kKept>
FUSELINE_INLINE void multiply_step(float (&sums)[kSums], const Operand<T, kSlabs, kKept>& operand,
                                   int step, uint64_t weights, bool accumulates) {
  constexpr bool kBFloat16 = kIsSame<T, BFloat16>;
  if (step < 2 * kKept) {
    ptx::warpgroup_mma<kBFloat16>(sums, operand.words + 4 * step, weights, accumulates);
  } else {
    const uint64_t rows = ptx::swizzled_operand(ptx::opaque(operand.parked)) +
                          ptx::step_offset(step - 2 * kKept, operand.kPanelBytes);
    ptx::warpgroup_mma<kBFloat16>(sums, rows, weights, accumulates);
  }
}

// A consumer's way through the packed weights, which lie in the order that a tile uses them.
template <class Config>
class Weights {
 public:
  FUSELINE_INLINE Weights(SharedMemory<Config> shared, int consumer, const Work& /*work*/)
      : shared_(shared), consumer_(consumer) {
    if (consumer == Config::kConsumers - 1) pass_turn();
  }

  // Comes before a tile's first matmul.
  FUSELINE_INLINE void rewind() {
    if constexpr (!Config::kStreams) ptx::wait_phase(shared_.full(0), 0);
    next_ = 0;
  }

  // Comes before a chunk's first matmul, and after the loads that start any of its sums.
  template <class... Accumulators>
  FUSELINE_INLINE void take_turn(Accumulators&... started) const {
    (pin(started), ...);
    if constexpr (Config::kTakesTurns) ptx::sync_threads(kFirstTurn + consumer_, 2 * kGroupThreads);
  }

  // Starts `matmul` = `operand` x the next chunk of weights, plus itself if it `is_started`.
  template <int kColumnSlabs, class T, int kDepthSlabs, int kKept>
  FUSELINE_INLINE void multiply(Accumulator<kColumnSlabs>& matmul,
                                const Operand<T, kDepthSlabs, kKept>& operand, bool is_started) {
    constexpr int kPanelBytes = kColumnSlabs * kSlabChannels * kLineBytes;
    constexpr int kSteps = 2 * kDepthSlabs;
    constexpr int kBatch = Config::kStreams ? 4 * (Config::kSlotBytes / kPanelBytes) : kSteps;
#pragma unroll
    for (int first = 0; first < kSteps; first += kBatch) {
      const uint64_t panels = ptx::swizzled_operand(acquire((kSteps + 3) / 4 * kPanelBytes));
      ptx::begin_mma();
#pragma unroll
      for (int step = 0; step < kBatch && first + step < kSteps; ++step) {
        multiply_step(matmul.sums, operand, first + step,
                      panels + ptx::step_offset(step, kPanelBytes), is_started || first + step > 0);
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
      fill_slot(shared, ring.slot, packed + offset, Config::kSlotBytes);
      ring.advance();
    }
  }
}

}  // namespace fuseline::cuda::projection
