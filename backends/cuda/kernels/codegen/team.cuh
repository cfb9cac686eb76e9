// The threads that reduce one row together, and how they merge their accumulators.
//
// A team is a power of two of threads. A block holds one or more teams, or a team is a
// cluster of up to Body::kMostBlocks blocks. Its threads are side by side; or, under
// Body::kColumns, the block's teams are.
//
// Merging is a butterfly within each warp. The warps then post their accumulators in shared memory,
// and each merges them all. In a cluster a warp sends its accumulators to every block, where an
// mbarrier counts them in, so no block reads another's memory or has to outlive it. The order is
// fixed by the launch shape, so results have the same bits on every run.
#pragma once

#include "backends/cuda/kernels/cluster.cuh"
#include "backends/cuda/kernels/codegen/pack.cuh"
#include "backends/cuda/kernels/simple.cuh"

namespace fuseline::cuda {

constexpr int kMostReduceThreads = 512;

// An accumulator without its constructor, for shuffles and for shared memory.
template <class T>
struct alignas(T) WordsOf {
  uint32_t items[sizeof(T) / 4];
};

// Merges the accumulators of the lanes that are `spacing` apart in each aligned run of `span`.
template <class Accumulator>
__device__ __forceinline__ void merge_lanes(Accumulator& accumulator, int spacing, int span) {
#pragma unroll
  for (int mask = 1; mask < kWarpThreads; mask *= 2) {
    if (mask < spacing || mask >= span) continue;
    auto words = bit_cast<WordsOf<Accumulator>>(accumulator);
#pragma unroll
    for (uint32_t& word : words.items) word = __shfl_xor_sync(kWholeWarp, word, mask);
    accumulator.merge(bit_cast<Accumulator>(words));
  }
}

// Every thread of the grid makes one, and calls `merge` once for each pass that has accumulators.
template <class Body>
class Team {
 public:
  using Accumulators = typename Body::Accumulators;
  static constexpr bool kMayCluster = Body::kMostBlocks > 1;

  __device__ explicit Team(int size) : size_(size) {
    const int size_bits = __ffs(size) - 1;
    if constexpr (Body::kColumns) {
      spacing_ = blockDim.x >> size_bits;
      member_ = threadIdx.x >> (__ffs(spacing_) - 1);
      index_ = int64_t{blockIdx.x} * spacing_ + (threadIdx.x & (spacing_ - 1));
    } else {
      member_ = thread_in_grid() & (size - 1);
      index_ = thread_in_grid() >> size_bits;
    }
    if constexpr (kMayCluster) {
      if (is_cluster()) open_barriers();
    }
  }

  __device__ int size() const { return size_; }
  __device__ int member() const { return member_; }
  // Among all of the grid's teams.
  __device__ int64_t index() const { return index_; }

  template <int kPass>
  static __device__ __forceinline__ void merge_into(Accumulators& accumulators,
                                                    const Accumulators& others) {
    Body::template pair_accumulators<kPass>(
        accumulators, others,
        [](auto& accumulator, const auto& other) { accumulator.merge(other); });
  }

  // Leaves the team's accumulators with every member; of a one-pass body's columns, with the first.
  template <int kPass>
  __device__ __forceinline__ void merge(Accumulators& accumulators) const {
    for_each<kPass>(accumulators, [&](auto& accumulator) {
      merge_lanes(accumulator, spacing_, spacing_ * size_);
    });
    if constexpr (Body::kColumns) {
      for_each<kPass>(accumulators, [&](auto& accumulator) { merge_warps_of_column(accumulator); });
    } else if (size_ > kWarpThreads) {
      merge_warps_of_row<kPass>(accumulators);
    }
  }

 private:
  template <int kPass, class Use>
  static __device__ __forceinline__ void for_each(Accumulators& accumulators, Use use) {
    Body::template pair_accumulators<kPass>(accumulators, accumulators,
                                            [&](auto& accumulator, auto&) { use(accumulator); });
  }

  // Each accumulator belongs to one pass, so no pass has to wait for the readers of the one before.
  static __device__ __forceinline__ Accumulators& posted_by(int warp) {
    __shared__ WordsOf<Accumulators> posted[Body::kMostBlocks * kMostReduceThreads / kWarpThreads];
    return reinterpret_cast<Accumulators&>(posted[warp]);
  }

  static __device__ __forceinline__ ptx::SharedAddress barrier_of(int pass) {
    __shared__ uint64_t barriers[Body::kPassesWithAccumulators];
    return ptx::shared_address(barriers + pass);
  }

  __device__ bool is_cluster() const { return kMayCluster && size_ > blockDim.x; }

  // The first merge waits for the cluster to have done this, by when the row has been loaded.
  __device__ __forceinline__ void open_barriers() const {
    if (threadIdx.x < Body::kPassesWithAccumulators) {
      ptx::init_barrier(barrier_of(threadIdx.x), 1);
      ptx::publish_barriers();
    }
    ptx::signal_cluster();
  }

  // The lanes share out the accumulators of the team's warps.
  template <int kPass>
  __device__ __forceinline__ void merge_warps_of_row(Accumulators& accumulators) const {
    const int warps = size_ / kWarpThreads;
    const int lane = threadIdx.x % kWarpThreads;
    int first = 0;
    if (!is_cluster()) {
      const int warp = threadIdx.x / kWarpThreads;
      const auto copy = [](auto& to, const auto& from) { to = from; };
      if (lane == 0) Body::template pair_accumulators<kPass>(posted_by(warp), accumulators, copy);
      __syncthreads();
      first = warp & -warps;
    } else if constexpr (kMayCluster) {
      post_in_cluster<kPass>(accumulators);
    }
    for_each<kPass>(accumulators, [](auto& accumulator) { accumulator = {}; });
    int other = lane & (warps - 1);
    do merge_into<kPass>(accumulators, posted_by(first + other));
    while (kMayCluster && (other += kWarpThreads) < warps);
    for_each<kPass>(accumulators, [&](auto& accumulator) { merge_lanes(accumulator, 1, warps); });
  }

  // Lane b sends to block b.
  template <int kPass>
  __device__ __forceinline__ void post_in_cluster(const Accumulators& accumulators) const {
    if constexpr (kPass == 0) ptx::wait_for_cluster();
    const ptx::SharedAddress barrier = barrier_of(kPass);
    const int block = threadIdx.x % kWarpThreads;
    int bytes = 0;
    const auto send = [&]<class Accumulator>(Accumulator& slot, const Accumulator& accumulator) {
      bytes += sizeof(Accumulator);
      if (block * blockDim.x >= size_) return;
      const auto words = bit_cast<WordsOf<Accumulator>>(accumulator);
      ptx::SharedAddress to = ptx::in_block(ptx::shared_address(&slot), block);
#pragma unroll
      for (const uint32_t word : words.items) {
        ptx::send_in_cluster(to, word, ptx::in_block(barrier, block));
        to += sizeof(word);
      }
    };
    Body::template pair_accumulators<kPass>(posted_by(member_ / kWarpThreads), accumulators, send);
    if (threadIdx.x == 0) ptx::arrive_expecting(barrier, bytes * (size_ / kWarpThreads));
    ptx::wait_phase(barrier, 0);
  }

  // A block's columns have many accumulators, so they go through shared memory one at a time.
  template <class Accumulator>
  __device__ __forceinline__ void merge_warps_of_column(Accumulator& accumulator) const {
    const int stride = max(spacing_, kWarpThreads);
    if (blockDim.x <= stride) return;
    __shared__ WordsOf<Accumulator> posted[kMostReduceThreads];
    posted[threadIdx.x] = bit_cast<WordsOf<Accumulator>>(accumulator);
    __syncthreads();
    if (Body::kPasses > 1 || member_ == 0) {
      accumulator = {};
#pragma unroll 1
      for (int other = threadIdx.x & (spacing_ - 1); other < blockDim.x; other += stride) {
        accumulator.merge(bit_cast<Accumulator>(posted[other]));
      }
    }
    __syncthreads();
  }

  const int size_;
  int spacing_ = 1;  // Between the threads of a team.
  int member_;
  int64_t index_;
};

}  // namespace fuseline::cuda
