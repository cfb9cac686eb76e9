// What lies where in the projection kernel's shared memory.
#pragma once

#include "backends/cuda/kernels/projection/slab.cuh"

namespace fuseline::cuda::projection {

constexpr int kGroupThreads = 128;
// A line of shared memory: one channel of a tile of planes, or 64 values of k of a weight's column.
constexpr int kLineBytes = 128;

FUSELINE_INLINE bool is_leader() { return threadIdx.x % kGroupThreads == 0; }
FUSELINE_INLINE void sync_consumer(int index) { ptx::sync_threads(1 + index, kGroupThreads); }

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
  FUSELINE_INLINE ptx::SharedAddress waiting(int consumer) const {
    return base + Config::kWaitingOffset + consumer * Config::kWaitingBytes;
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
};

// A source of slabs of a row-major tensor that were copied to shared memory a tile ahead. Each
// thread copies the runs that it will read, so no barrier comes between the two.
template <class T, int kRun>
class WaitingRows {
 public:
  FUSELINE_INLINE WaitingRows(ptx::SharedAddress tile, int first_channel)
      : own_(tile + first_channel * kTileRows * int{sizeof(T)} +
             thread_anew() % kGroupThreads * kRunBytes) {}

  template <int kWidth>
  FUSELINE_INLINE void copy_from(const RowMajor<T, kRun, kWidth>& rows,
                                 const bool (&exists)[2]) const {
#pragma unroll
    for (int run = 0; run < kWidth / kSlabChannels * kRuns; ++run) {
      ptx::start_copy_or_zeros<kRunBytes, false>(
          address(run), rows.address(run / kRuns, run % kRuns), exists[run % 2]);
    }
  }

  FUSELINE_INLINE StoredSlab<T> slab(int s) const {
    StoredSlab<T> stored;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      using Run = unsigned[kRunBytes / 4];
      ptx::load_shared_words(reinterpret_cast<Run*>(stored.words[run % 2])[run / 2],
                             address(s * kRuns + run));
    }
    return stored;
  }

 private:
  static constexpr int kRunBytes = kRun * sizeof(T);
  static constexpr int kRuns = 16 / kRun;  // Of a slab.

  FUSELINE_INLINE ptx::SharedAddress address(int run) const {
    return own_ + run * kGroupThreads * kRunBytes;
  }

  ptx::SharedAddress own_;
};

// Where this lane points ldmatrix or stmatrix, for half of a slab of a swizzled tile of planes.
template <int kRun>
FUSELINE_INLINE int plane_offset(int s, int half, unsigned thread) {
  const int channel =
      channel_of<kRun>(thread % 8 / 2, 4 * half + lane(thread) / 16 * 2 + thread % 2);
  const int piece = 2 * warp_in_group(thread) + thread / 8 % 2;  // Eight rows of the tile.
  return (s * kSlabChannels + channel) * kLineBytes + (piece ^ channel % 8) * 16;
}

// A source of slabs from a tile of planes in shared memory.
template <class T, int kRun>
struct PlaneTile {
  ptx::SharedAddress lines;
  unsigned thread = thread_anew();

  FUSELINE_INLINE StoredSlab<T> slab(int s) const {
    StoredSlab<T> stored;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      unsigned words[4];
      ptx::load_matrices_transposed(words, lines + plane_offset<kRun>(s, half, thread));
#pragma unroll
      for (int w = 0; w < 4; ++w) stored.words[w % 2][2 * half + w / 2] = words[w];
    }
    return stored;
  }
};

}  // namespace fuseline::cuda::projection
