// The reduction kernel: a generated body over an index space of [kept, reduced] places.
//
// A row is the reduced places of one kept place. A team of threads, a power of two of them, takes a
// row. A block holds one or more teams, or, under Body::kMayCluster, a team is a cluster of blocks.
// Packs lie along whichever axis is contiguous in memory: along the row, with a team's threads side
// by side; or, under Body::kColumns, across kLanes rows, with the teams side by side. A tile is
// kUnroll packs for each thread of the team.
//
// The body makes one or more passes over the row. In each it adds to totals and stores results;
// between them the team merges its totals, and the body settles the values that the whole row
// shares. The first tile stays in registers from pass to pass, and any others are read again.
//
// Merging is a butterfly within each warp. The warps then post their totals in shared memory, and
// read each other's after a barrier of the block or the cluster. The order is fixed by the launch
// shape, so results have the same bits on every run.
//
// Long rows of a one-pass body are split along blockIdx.y. Each block then leaves its totals in
// scratch memory, and a second launch merges those as if they were the row.
#pragma once

#include "backends/cuda/kernels/pack.cuh"
#include "backends/cuda/kernels/simple.cuh"
#include "backends/cuda/kernels/totals.cuh"

namespace fuseline::cuda {

constexpr int kMostReduceThreads = 512;

enum class ReduceStage { kWhole, kSplit, kMerge };

struct ReduceShape {
  int64_t kept;
  int64_t reduced;
  int team;
  ReduceStage stage;
  int splits;
  void* scratch;
};

// A total without its constructor, for shuffles and for shared memory.
template <class T>
struct alignas(T) WordsOf {
  uint32_t items[sizeof(T) / 4];
};

// Merges the totals of the lanes that are `spacing` apart in each aligned run of `span`.
template <class Total>
__device__ __forceinline__ void merge_lanes(Total& total, int spacing, int span) {
#pragma unroll
  for (int mask = 1; mask < kWarpThreads; mask *= 2) {
    if (mask < spacing || mask >= span) continue;
    auto words = bit_cast<WordsOf<Total>>(total);
#pragma unroll
    for (uint32_t& word : words.items) word = __shfl_xor_sync(kWholeWarp, word, mask);
    total.merge(bit_cast<Total>(words));
  }
}

template <class Body>
class Reduction {
 public:
  __device__ Reduction(const Body& body, const ReduceShape& shape) : body_(body), shape_(shape) {
    const int team_bits = __ffs(shape.team) - 1;
    if constexpr (kColumns) {
      spacing_ = blockDim.x >> team_bits;
      member_ = threadIdx.x >> (__ffs(spacing_) - 1);
      index_ = int64_t{blockIdx.x} * spacing_ + (threadIdx.x & (spacing_ - 1));
    } else {
      member_ = thread_in_grid() & (shape.team - 1);
      index_ = thread_in_grid() >> team_bits;
    }
    // Teams past the end have nothing to read or write, but take part in the barriers.
    is_active_ = index_ * kRowLanes < shape.kept;
    kept_ = is_active_ ? index_ * kRowLanes : 0;
  }

  template <int kPass = 0>
  __device__ __forceinline__ void run() {
    body_.template settle<kPass>(kept_, shape_.reduced, totals_, row_);
    if constexpr (kPass == Body::kPasses) {
      if (is_leader()) body_.finish(kept_, row_);
    } else {
      if (kMaySplit && shape_.stage == ReduceStage::kMerge) {
        read_splits();
      } else {
        read_row<kPass>();
      }
      if constexpr (kPass < Body::kPassesWithTotals) merge_team<kPass>();
      if (kMaySplit && shape_.stage == ReduceStage::kSplit) {
        if (is_leader()) splits()[blockIdx.y] = totals_;
        return;
      }
      run<kPass + 1>();
    }
  }

 private:
  using Loaded = typename Body::Loaded;
  using Totals = typename Body::Totals;
  static constexpr bool kColumns = Body::kColumns;
  static constexpr int kUnroll = Body::kUnroll;
  static constexpr int kGroup = Body::kLanes < 8 ? 8 / Body::kLanes : 1;
  static constexpr bool kMaySplit = Body::kPasses == 1 && !Body::kOneTile;
  static constexpr int kRowLanes = kColumns ? Body::kLanes : 1;
  static constexpr int kPlaceLanes = kColumns ? 1 : Body::kLanes;

  __device__ bool is_leader() const { return is_active_ && member_ == 0; }
  __device__ Totals* splits() const {
    return static_cast<Totals*>(shape_.scratch) + index_ * shape_.splits;
  }

  // Unless kLoads, `loaded` still has the tile from an earlier pass. What every row repeats is read
  // again in each pass, a group of packs at a time.
  template <int kPass, bool kLoads>
  __device__ __forceinline__ void read_tile(int64_t first, Loaded (&loaded)[kUnroll]) {
    // Addresses that one pass kept for the next would take more registers than the tile.
    const int step = ptx::opaque(shape_.team * kPlaceLanes);
    const int count = is_active_ ? min(shape_.reduced - first, int64_t{kUnroll * step}) : 0;
    const int packs = (count + step - 1) >> (__ffs(step) - 1);
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (!kLoads || u >= packs) break;
      body_.load(kept_, first + u * step, loaded[u]);
    }
    typename Body::Repeated repeated[kGroup];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (u >= packs) break;
#pragma unroll
      for (int i = 0; i < (u % kGroup == 0 ? kGroup : 0); ++i) {
        body_.load_repeated(kept_, first + min(u + i, packs - 1) * step, repeated[i]);
      }
      body_.template visit<kPass>(kept_, first + u * step, loaded[u], repeated[u % kGroup], row_,
                                  totals_);
    }
  }

  // Tiles are read from the last to the first. The end of a large tensor is likely to be in the
  // cache from the kernel before, and its start is then there for the kernel after.
  template <int kPass>
  __device__ __forceinline__ void read_row() {
    const int own = member_ * kPlaceLanes;
    const int tile = shape_.team * (kPlaceLanes * kUnroll);
    if constexpr (!kMaySplit) read_tile<kPass, kPass == 0>(own, held_);
    if constexpr (!Body::kOneTile) {
      const int64_t last = (shape_.reduced - 1) & -int64_t{tile};
#pragma unroll 1
      for (int64_t start = last - int64_t{blockIdx.y} * tile; start >= (kMaySplit ? 0 : tile);
           start -= int64_t{gridDim.y} * tile) {
        Loaded loaded[kUnroll];
        read_tile<kPass, true>(start + own, loaded);
      }
    }
  }

  __device__ __forceinline__ void read_splits() {
    for (int split = member_; is_active_ && split < shape_.splits; split += shape_.team) {
      merge_into<0>(totals_, splits()[split]);
    }
  }

  template <int kPass>
  static __device__ __forceinline__ void merge_into(Totals& totals, const Totals& others) {
    Body::template pair_totals<kPass>(totals, others,
                                      [](auto& total, const auto& other) { total.merge(other); });
  }

  template <int kPass, class Use>
  __device__ __forceinline__ void for_each_total(Use use) {
    Body::template pair_totals<kPass>(totals_, totals_, [&](auto& total, auto&) { use(total); });
  }

  template <int kPass>
  __device__ __forceinline__ void merge_team() {
    for_each_total<kPass>(
        [&](auto& total) { merge_lanes(total, spacing_, spacing_ * shape_.team); });
    if constexpr (kColumns) {
      for_each_total<kPass>([&](auto& total) { merge_warps_of_column(total); });
    } else if (shape_.team > kWarpThreads) {
      merge_warps_of_row<kPass>();
    }
  }

  // The lanes share out the totals of the team's warps. Each pass posts in memory of its own, so
  // none has to wait for the readers of the one before.
  template <int kPass>
  __device__ __forceinline__ void merge_warps_of_row() {
    __shared__ WordsOf<Totals> posted[kMostReduceThreads / kWarpThreads];
    const int warp = threadIdx.x / kWarpThreads;
    const int lane = threadIdx.x % kWarpThreads;
    if (lane == 0) posted[warp] = bit_cast<WordsOf<Totals>>(totals_);
    for_each_total<kPass>([](auto& total) { total = {}; });

    const int warps = shape_.team / kWarpThreads;
    if (shape_.team <= blockDim.x) {
      __syncthreads();
      const int other = (warp & -warps) + (lane & (warps - 1));
      merge_into<kPass>(totals_, bit_cast<Totals>(posted[other]));
    } else if constexpr (Body::kMayCluster) {
      ptx::sync_cluster();
      for (int other = lane & (warps - 1); other < warps; other += kWarpThreads) {
        merge_into<kPass>(totals_, posted_in_cluster(posted, other));
      }
      // No block may end while another reads its memory.
      if constexpr (kPass + 1 == Body::kPassesWithTotals) ptx::sync_cluster();
    }
    for_each_total<kPass>([&](auto& total) { merge_lanes(total, 1, warps); });
  }

  static __device__ __forceinline__ Totals posted_in_cluster(const WordsOf<Totals>* posted,
                                                             int warp) {
    const int block_warps = blockDim.x / kWarpThreads;
    ptx::SharedAddress from = ptx::in_block(
        ptx::shared_address(posted + (warp & (block_warps - 1))), warp >> (__ffs(block_warps) - 1));
    WordsOf<Totals> words;
#pragma unroll
    for (uint32_t& word : words.items) {
      word = ptx::load_in_cluster(from);
      from += sizeof(word);
    }
    return bit_cast<Totals>(words);
  }

  // A block's columns have many totals, so they go through shared memory one at a time.
  template <class Total>
  __device__ __forceinline__ void merge_warps_of_column(Total& total) const {
    const int stride = max(spacing_, kWarpThreads);
    if (blockDim.x <= stride) return;
    __shared__ WordsOf<Total> posted[kMostReduceThreads];
    posted[threadIdx.x] = bit_cast<WordsOf<Total>>(total);
    __syncthreads();
    if (Body::kPasses > 1 || member_ == 0) {
      total = {};
#pragma unroll 1
      for (int other = threadIdx.x & (spacing_ - 1); other < blockDim.x; other += stride) {
        total.merge(bit_cast<Total>(posted[other]));
      }
    }
    __syncthreads();
  }

  const Body& body_;
  const ReduceShape shape_;
  int spacing_ = 1;  // Between the threads of a team.
  int member_;
  int64_t index_;  // Of the team, among all of the grid's.
  bool is_active_;
  int64_t kept_;
  Loaded held_[kUnroll];
  Totals totals_;
  typename Body::Row row_;
};

}  // namespace fuseline::cuda
