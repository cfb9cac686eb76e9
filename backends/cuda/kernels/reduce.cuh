// The reduction kernel: a generated body over an index space of [kept, reduced] places.
//
// A row is the reduced places of one kept place. A team of threads, a power of two of them, takes a
// row, and a block holds one or more teams. Packs lie along whichever axis is contiguous in memory:
// along the row, with a team's threads side by side; or, under Body::kColumns, across kLanes rows,
// with the teams side by side. A tile is kUnroll packs for each thread of the team.
//
// The body makes one or more passes over the row. In each it adds to totals and stores results;
// between them the team merges its totals, and the body settles the values that the whole row
// shares. The first tile stays in registers from pass to pass, and any others are read again.
//
// Merging is a butterfly within each warp, then a sum over the warps through shared memory between
// two block barriers. Its order is fixed by the launch shape, so results have the same bits on
// every run.
//
// Long rows of a one-pass body are split along blockIdx.y. Each block then leaves its totals in
// scratch memory, and a second launch merges those as if they were the row.
#pragma once

#include "backends/cuda/kernels/pack.cuh"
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

template <class T>
__device__ __forceinline__ T exchange_total(const T& total, int lane_mask) {
  struct Words {
    uint32_t items[sizeof(T) / 4];
  };
  auto words = bit_cast<Words>(total);
#pragma unroll
  for (uint32_t& word : words.items) word = __shfl_xor_sync(~0U, word, lane_mask);
  return bit_cast<T>(words);
}

template <class Body>
class Reduction {
 public:
  __device__ Reduction(const Body& body, const ReduceShape& shape) : body_(body), shape_(shape) {
    const int team_bits = __ffs(shape.team) - 1;
    const int teams = blockDim.x >> team_bits;
    spacing_ = kColumns ? teams : 1;
    member_ = kColumns ? threadIdx.x >> (__ffs(teams) - 1) : threadIdx.x & (shape.team - 1);
    const int slot = kColumns ? threadIdx.x & (teams - 1) : threadIdx.x >> team_bits;
    index_ = int64_t{blockIdx.x} * teams + slot;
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
      Body::template pair_totals<kPass>(totals_, totals_,
                                        [&](auto& total, const auto&) { merge_team(total); });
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
  static constexpr bool kMaySplit = Body::kPasses == 1 && !Body::kOneTile;
  static constexpr int kRowLanes = kColumns ? Body::kLanes : 1;
  static constexpr int kPlaceLanes = kColumns ? 1 : Body::kLanes;

  __device__ bool is_leader() const { return is_active_ && member_ == 0; }
  __device__ Totals* splits() const {
    return static_cast<Totals*>(shape_.scratch) + index_ * shape_.splits;
  }

  // Unless kLoads, `loaded` still has the tile from an earlier pass.
  template <int kPass, bool kLoads>
  __device__ __forceinline__ void read_tile(int64_t first, Loaded (&loaded)[kUnroll]) {
    const int step = shape_.team * kPlaceLanes;
    const int count = is_active_ ? min(shape_.reduced - first, int64_t{kUnroll * step}) : 0;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (kLoads && u * step < count) body_.load(kept_, first + u * step, loaded[u]);
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (u * step >= count) break;
      body_.template visit<kPass>(kept_, first + u * step, loaded[u], row_, totals_);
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
      Body::template pair_totals<0>(totals_, splits()[split],
                                    [](auto& total, const auto& other) { total.merge(other); });
    }
  }

  // A team's threads are `spacing_` apart, within an aligned run of `span` threads.
  template <class Total>
  __device__ __forceinline__ void merge_team(Total& total) const {
    const int span = spacing_ * shape_.team;
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) {
      if (mask >= spacing_ && mask < span) total.merge(exchange_total(total, mask));
    }
    const int stride = max(spacing_, 32);
    if (span <= stride) return;

    __shared__ __align__(16) char storage[kMostReduceThreads * sizeof(Total)];
    auto* shared = reinterpret_cast<Total*>(storage);
    shared[threadIdx.x] = total;
    __syncthreads();
    if (Body::kPasses > 1 || member_ == 0) {
      const int first = (threadIdx.x & ~(span - 1)) + (threadIdx.x & (spacing_ - 1));
      total = shared[first];
#pragma unroll 1
      for (int other = stride; other < span; other += stride) total.merge(shared[first + other]);
    }
    __syncthreads();
  }

  const Body& body_;
  const ReduceShape shape_;
  int spacing_;
  int member_;
  int64_t index_;  // Of the team, among all of the grid's.
  bool is_active_;
  int64_t kept_;
  Loaded held_[kUnroll];
  Totals totals_;
  typename Body::Row row_;
};

}  // namespace fuseline::cuda
