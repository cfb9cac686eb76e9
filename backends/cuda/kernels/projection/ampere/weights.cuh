// The projection kernel's matmuls on mma.sync, and the copies that feed them their weights.
#pragma once

#include "backends/cuda/kernels/projection/consumer.cuh"
#include "backends/cuda/kernels/ring.cuh"

namespace fuseline::cuda::projection {

// Starts this thread's share of a copy that the whole block makes.
template <class Config>
FUSELINE_INLINE void copy_share(ptx::SharedAddress to, const char* from, int bytes) {
#pragma unroll 4
  for (int at = 16 * thread_anew(); at < bytes; at += 16 * Config::kConsumers * kGroupThreads) {
    ptx::start_copy(to + at, from + at);
  }
}

// A warp's way through the packed weights, which lie in the order that a tile uses them. A matmul
// is complete when it returns, so there are no turns to take and nothing to wait for.
template <class Config>
class Weights {
 public:
  FUSELINE_INLINE Weights(SharedMemory<Config> shared, int /*consumer*/, const Work& work)
      : shared_(shared),
        work_(work),
        rounds_left_(rounds_of<Config>(work)),
        to_copy_(work.first.byte) {
    if constexpr (Config::kStreams) {
      for (int slot = 0; slot < (Config::kSlots + 1) / 2; ++slot) copy_ahead();
    }
  }

  FUSELINE_INLINE void rewind() { next_ = 0; }
  FUSELINE_INLINE static void take_turn(const auto&... /*started*/) {}
  FUSELINE_INLINE static void pass_turn() {}
  FUSELINE_INLINE static void finish(const auto&... /*matmuls*/) {}

  // `matmul` = `operand` x the next chunk of weights, plus itself if it `is_started`.
  template <int kColumnSlabs, class T, int kDepthSlabs>
  FUSELINE_INLINE void multiply(Accumulator<kColumnSlabs>& matmul,
                                const Operand<T, kDepthSlabs, kDepthSlabs>& operand,
                                bool is_started) {
    if (!is_started) matmul = {};
    accumulate(matmul, operand);
  }

  // `matmul` += `operand` x the next weights, which are panels with all of its columns.
  template <int kColumnSlabs, class T, int kDepthSlabs>
  FUSELINE_INLINE void accumulate(Accumulator<kColumnSlabs>& matmul,
                                  const Operand<T, kDepthSlabs, kDepthSlabs>& operand) {
    constexpr int kPanelBytes = kColumnSlabs * kSlabChannels * kLineBytes;
    constexpr int kSteps = 2 * kDepthSlabs;
    constexpr int kBatch = Config::kStreams ? 4 * (Config::kSlotBytes / kPanelBytes) : kSteps;
#pragma unroll
    for (int first = 0; first < kSteps; first += kBatch) {
      // Lanes point at both halves of a step of k, for 8 columns and then for 8 more.
      const unsigned thread = thread_anew();
      const ptx::SharedAddress lines = acquire((kSteps + 3) / 4 * kPanelBytes) +
                                       (lane(thread) / 16 * 8 + thread % 8) * kLineBytes +
                                       (thread / 8 % 2 ^ thread % 8) * 16;
#pragma unroll
      for (int step = 0; step < kBatch && first + step < kSteps; ++step) {
        multiply_step<T>(matmul.sums, operand.words + 4 * (first + step),
                         (lines ^ step % 4 * 32) + step / 4 * kPanelBytes);
      }
      release();
    }
  }

 private:
  template <class T, int kSums>
  FUSELINE_INLINE static void multiply_step(float (&sums)[kSums], const unsigned* rows,
                                            ptx::SharedAddress lines) {
    const uint4 a = {rows[0], rows[1], rows[2], rows[3]};
#pragma unroll
    for (int column = 0; column < 2 * kSums; column += 16) {
      unsigned b[4];
      ptx::load_matrices(b, lines + column * kLineBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        auto& four = reinterpret_cast<float (&)[4]>(sums[column / 2 + 4 * half]);
        if constexpr (kIsSame<T, BFloat16>) {
          ptx::warp_mma_bfloat16(four, a, b + 2 * half);
        } else {
          ptx::warp_mma(four, a, b + 2 * half);
        }
      }
    }
  }

  // The next so many bytes of weights, or in a stream the next slot.
  FUSELINE_INLINE ptx::SharedAddress acquire(int bytes) {
    if constexpr (Config::kStreams) {
      copy_ahead();
      ptx::wait_phase(shared_.full(reading_.slot), reading_.parity);
      return shared_.slot(reading_.slot);
    } else {
      next_ += bytes;
      return shared_.slot(0) + next_ - bytes;
    }
  }

  FUSELINE_INLINE void release() {
    if constexpr (Config::kStreams) {
      __syncwarp();
      if (lane() == 0) ptx::arrive(shared_.empty(reading_.slot));
      reading_.advance();
    }
  }

  FUSELINE_INLINE void copy_ahead() {
    if (rounds_left_ == 0) return;
    ptx::wait_phase(shared_.empty(filling_.slot), filling_.parity ^ 1);
    copy_share<Config>(shared_.slot(filling_.slot), work_.weights + to_copy_, Config::kSlotBytes);
    ptx::arrive_after_copies(shared_.full(filling_.slot));
    filling_.advance();
    to_copy_ += Config::kSlotBytes;
    if (to_copy_ < work_.end.byte) return;
    to_copy_ = work_.first.byte;
    --rounds_left_;
  }

  SharedMemory<Config> shared_;
  const Work& work_;
  unsigned next_;  // The offset of the resident weights to use next.
  int rounds_left_;
  int to_copy_;
  RingPosition<Config::kSlots> reading_;
  RingPosition<Config::kSlots> filling_;
};

}  // namespace fuseline::cuda::projection
