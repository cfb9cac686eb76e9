// The projection kernel's shared memory, and the products that read their weights from it.
#pragma once

#include "backends/cuda/kernels/projection_slab.cuh"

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
  FUSELINE_INLINE ptx::SharedAddress empty(int index) const { return full(Config::kSlots + index); }
  FUSELINE_INLINE ptx::SharedAddress planes_full(int consumer) const {
    return empty(Config::kSlots + consumer);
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

// The left operand of products. Its first `kKept` slabs are in registers, four words for each step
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

  // Starts one step of a product, with the step's weights.
  template <int kSums>
  FUSELINE_INLINE void multiply(float (&sums)[kSums], int step, uint64_t weights) const {
    constexpr bool kBFloat16 = kIsSame<T, BFloat16>;
    if (step < 2 * kKept) {
      ptx::warpgroup_product<kBFloat16>(sums, words + 4 * step, weights, step > 0);
    } else {
      const uint64_t rows =
          ptx::swizzled_operand(ptx::opaque(parked)) + step_offset(step - 2 * kKept, kPanelBytes);
      ptx::warpgroup_product<kBFloat16>(sums, rows, weights, step > 0);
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
  FUSELINE_INLINE explicit Weights(SharedMemory<Config> shared) : shared_(shared) {}

  // Comes before a tile's first product.
  FUSELINE_INLINE void rewind() {
    if constexpr (!Config::kStreams) {
      ptx::wait_phase(shared_.full(0), 0);
      next_ = shared_.slot(0);
    }
  }

  // Starts `product` = `operand` x the next chunk of weights.
  template <int kColumnSlabs, class T, int kDepthSlabs, int kKept>
  FUSELINE_INLINE void multiply(Accumulator<kColumnSlabs>& product,
                                const Operand<T, kDepthSlabs, kKept>& operand) {
    constexpr int kPanelBytes = kColumnSlabs * kSlabChannels * kLineBytes;
    constexpr int kSteps = 2 * kDepthSlabs;
    constexpr int kBatch = Config::kStreams ? 4 * (Config::kSlotBytes / kPanelBytes) : kSteps;
#pragma unroll
    for (int first = 0; first < kSteps; first += kBatch) {
      const uint64_t panels = ptx::swizzled_operand(acquire((kSteps + 3) / 4 * kPanelBytes));
      ptx::begin_products();
#pragma unroll
      for (int step = 0; step < kBatch && first + step < kSteps; ++step) {
        operand.multiply(product.sums, first + step, panels + step_offset(step, kPanelBytes));
      }
      ptx::commit_products();
      if constexpr (Config::kStreams) {
        if (in_use_ >= 0) release_after<1>();
        in_use_ = ring_.slot;
        ring_.advance();
      }
    }
  }

  // Waits for all products in flight.
  template <class... Accumulators>
  FUSELINE_INLINE void finish(Accumulators&... products) {
    release_after<0>();
    (pin(products), ...);
  }

 private:
  FUSELINE_INLINE ptx::SharedAddress acquire(int resident_bytes) {
    if constexpr (Config::kStreams) {
      ptx::wait_phase(shared_.full(ring_.slot), ring_.parity);
      return shared_.slot(ring_.slot);
    } else {
      next_ += resident_bytes;
      return next_ - resident_bytes;
    }
  }

  template <int kPending>
  FUSELINE_INLINE void release_after() {
    ptx::wait_for_products<kPending>();
    if constexpr (Config::kStreams && Config::kCluster > 1) {
      if (lane() < Config::kCluster)
        ptx::arrive_in_cluster(ptx::in_block(shared_.empty(in_use_), lane()));
    } else if constexpr (Config::kStreams) {
      if (lane() == 0) ptx::arrive(shared_.empty(in_use_));
    }
    in_use_ = -1;
  }

  template <int kSlabs>
  FUSELINE_INLINE static void pin(Accumulator<kSlabs>& product) {
#pragma unroll
    for (float& sum : product.sums) ptx::pin(sum);
  }

  SharedMemory<Config> shared_;
  ptx::SharedAddress next_;
  RingPosition<Config::kSlots> ring_;
  int in_use_ = -1;  // The slot that products in flight are reading.
};

// The producer: passes all of the weights through the ring, once for each round of tiles.
template <class Config>
FUSELINE_INLINE void stream_weights(SharedMemory<Config> shared, const char* weights, int rounds) {
  constexpr int kShare = Config::kSlotBytes / Config::kCluster;
  const int mine = Config::kCluster > 1 ? ptx::cluster_rank() * kShare : 0;
  RingPosition<Config::kSlots> ring;
  for (int round = 0; round < rounds; ++round) {
#pragma unroll 1
    for (int offset = mine; offset < Config::kWeightBytes; offset += Config::kSlotBytes) {
      const ptx::SharedAddress full = shared.full(ring.slot);
      ptx::wait_phase(shared.empty(ring.slot), ring.parity ^ 1);
      ptx::arrive_expecting(full, Config::kSlotBytes);
      if constexpr (Config::kCluster > 1) {
        ptx::bulk_multicast(shared.slot(ring.slot) + mine, weights + offset, kShare, full,
                            (1 << Config::kCluster) - 1);
      } else {
        ptx::bulk_load(shared.slot(ring.slot), weights + offset, kShare, full);
      }
      ring.advance();
    }
  }
}

}  // namespace fuseline::cuda::projection
