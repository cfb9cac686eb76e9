// A consumer's tiles of planes, which its own threads move.
#pragma once

#include "backends/cuda/kernels/projection/shared_memory.cuh"
#include "backends/cuda/kernels/ring.cuh"

namespace fuseline::cuda::projection {

// Each channel has a line for each tile.
template <int kChannels>
struct Planes {
  char* data;
};

template <class Config>
class PlaneTraffic {
 public:
  FUSELINE_INLINE PlaneTraffic(SharedMemory<Config> shared, int index, int tiles)
      : shared_(shared), index_(index), tiles_(tiles) {}

  // `start_loads` calls `load` for each input.
  template <class StartLoads>
  FUSELINE_INLINE void request(bool is_wanted, StartLoads start_loads) const {
    if (!is_wanted) return;
    start_loads();
    ptx::arrive_after_copies(shared_.planes_full(index_));
  }

  template <int kChannels>
  FUSELINE_INLINE void load(Planes<kChannels> planes, int tile, int first_line,
                            int channels) const {
    if (tile >= tiles_) return;
    const unsigned thread = thread_anew() % kGroupThreads;
#pragma unroll 4
    for (int channel = thread / 8; channel < channels; channel += kGroupThreads / 8) {
      ptx::start_copy(shared_.planes(index_) + (first_line + channel) * kLineBytes +
                          (thread ^ thread / 8) % 8 * 16,
                      planes.data + line_offset(channel, tile) + thread % 8 * 16);
    }
  }

  // Each lane stages its eight channels of a row as one piece. Each warp then reads one piece of
  // every row, transposed, so that a lane has eight neighbouring rows of a channel.
  template <int kRun, int kChannels, class T, int kSlabs>
  FUSELINE_INLINE void store(Planes<kChannels> planes, int tile, int first_channel,
                             const bool (&exists)[2], const StoredSlab<T> (&stored)[kSlabs]) {
    const unsigned thread = thread_anew();
    const auto staged = [&](int s, int row, int piece) {
      return shared_.staging(index_, staging_.slot) + (s * kTileRows + row) * 2 * kSlabChannels +
             (piece ^ row / 8 % 4) * 16;
    };
    if constexpr (Config::kStagingBuffers == 1) sync_consumer(index_);
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      unsigned words[4];
#pragma unroll
      for (int w = 0; w < 4; ++w) words[w] = exists[i % 2] ? stored[i / 2].words[i % 2][w] : 0;
      const int row = warp_in_group(thread) * kWarpRows + i % 2 * 8 + lane(thread) / 4;
      ptx::store_shared(staged(i / 2, row, thread % 4), words);
    }
    sync_consumer(index_);  // With two buffers, this also tells every warp that the other is free.
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const int row = i % 2 * 32 + thread % 8 / 2 * 8 + lane(thread) / 8 * 2 + thread % 2;
      const int channel = first_channel + i / 2 * kSlabChannels +
                          channel_of<kRun>(warp_in_group(thread), lane(thread) / 4);
      unsigned words[4];
      ptx::load_matrices_transposed(words, staged(i / 2, row, warp_in_group(thread)));
      if (tile < tiles_ && (kChannels % kSlabChannels == 0 || channel < kChannels)) {
        ptx::store_words<4>(planes.data + line_offset(channel, tile) + i % 2 * 64 + thread % 4 * 16,
                            words);
      }
    }
    staging_.advance();
  }

  FUSELINE_INLINE static void drain() {}

 private:
  FUSELINE_INLINE int64_t line_offset(int channel, int tile) const {
    return (int64_t{channel} * tiles_ + tile) * kLineBytes;
  }

  SharedMemory<Config> shared_;
  int index_;
  int tiles_;
  RingPosition<Config::kStagingBuffers> staging_;
};

}  // namespace fuseline::cuda::projection
