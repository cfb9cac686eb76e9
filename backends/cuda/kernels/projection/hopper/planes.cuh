// A consumer's tiles of planes, on their way through the copy engine.
#pragma once

#include "backends/cuda/kernels/projection/shared_memory.cuh"
#include "backends/cuda/kernels/ring.cuh"

namespace fuseline::cuda::projection {

template <int kChannels>
using Planes = ptx::TensorMap;

template <class Config>
class PlaneTraffic {
 public:
  FUSELINE_INLINE PlaneTraffic(SharedMemory<Config> shared, int index, int /*tiles*/)
      : shared_(shared), index_(index) {}

  // `start_loads` calls `load` for each input.
  template <class StartLoads>
  FUSELINE_INLINE void request(bool is_wanted, StartLoads start_loads) const {
    if (!is_leader() || !is_wanted) return;
    ptx::arrive_expecting(shared_.planes_full(index_), Config::kPlaneChannels * kLineBytes);
    start_loads();
  }

  FUSELINE_INLINE void load(const ptx::TensorMap& map, int tile, int first_line,
                            int channels) const {
    for (int channel = 0; channel < channels; channel += kSlabChannels) {
      ptx::load_box(shared_.planes(index_) + (first_line + channel) * kLineBytes, map,
                    tile * kTileRows, channel, shared_.planes_full(index_));
    }
  }

  template <int kRun, class T, int kSlabs>
  FUSELINE_INLINE void store(const ptx::TensorMap& map, int tile, int first_channel,
                             const bool (&exists)[2], const StoredSlab<T> (&stored)[kSlabs]) {
    const ptx::SharedAddress lines = shared_.staging(index_, staging_.slot);
    const auto stage = [&](bool has_first, bool has_second) {
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) {
        unsigned words[4];
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          const unsigned word = stored[i / 2].words[w % 2][i % 2 * 2 + w / 2];
          words[w] = (w % 2 == 0 ? has_first : has_second) ? word : 0;
        }
        ptx::store_matrices_transposed(lines + plane_offset<kRun>(i / 2, i % 2, threadIdx.x),
                                       words);
      }
    };
    if constexpr (Config::kStagingBuffers == 1) {
      if (is_leader()) ptx::wait_for_stores<0>();
      sync_consumer(index_);
    }
    if (__all_sync(~0U, exists[0] && exists[1])) {
      stage(true, true);
    } else {
      stage(exists[0], exists[1]);
    }
    ptx::fence_for_async_reads();
    // With two buffers, this barrier also tells every warp that the other is free.
    if (Config::kStagingBuffers == 2 && is_leader()) ptx::wait_for_stores<0>();
    sync_consumer(index_);
    if (is_leader()) ptx::store_box(map, tile * kTileRows, first_channel, lines);
    staging_.advance();
  }

  FUSELINE_INLINE void drain() const {
    if (Config::kStagingBuffers > 0 && is_leader()) ptx::wait_for_stores<0>();
  }

 private:
  SharedMemory<Config> shared_;
  int index_;
  RingPosition<Config::kStagingBuffers> staging_;
};

}  // namespace fuseline::cuda::projection
