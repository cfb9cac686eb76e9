// The reduction kernel: a generated body over an index space of [kept, reduced] indices.
//
// A row is the reduced indices of one kept index, and a team (team.cuh) takes it. Packs lie along
// whichever axis is contiguous in memory: along the row; or, under Body::kColumns, across kLanes
// rows. A tile is kUnroll packs for each thread of the team. Under Body::kRagged a row may start
// and end anywhere: its edges, the indices before the first pack and after the last, get a thread
// each.
//
// The body makes one or more passes over the row. In each it adds to accumulators and stores
// results; between them the team merges its accumulators, and the body settles the values that the
// whole row shares. A pass starts with the tile that the one before left in registers, and reads
// any others again.
//
// Under Body::kFullTile a row is exactly one tile, and its length and team are constants.
//
// A long row fills the registers of its multiprocessors, which can load nothing else while they
// work on it. Its team therefore has L2 fetch a later row, which keeps the memory busy.
//
// A body that spills gets leaner walks; see `reduce` at the end.
//
// Long rows of a one-pass body are split along blockIdx.y. Each block then leaves its accumulators
// in scratch memory, and a second launch merges those as if they were the row.
#pragma once

#include "backends/cuda/kernels/codegen/accumulators.cuh"
#include "backends/cuda/kernels/codegen/team.cuh"
#include "backends/cuda/kernels/relief.cuh"

namespace fuseline::cuda {

enum class ReduceStage { kWhole, kSplit, kMerge };

struct ReduceShape {
  int64_t kept;
  int64_t reduced;
  int team;        // With ragged rows, at least twice the lanes.
  int rows_ahead;  // Of the row to prefetch, or 0.
  ReduceStage stage;
  int splits;
  void* scratch;
};

// How a team goes through its row.
struct Walk {
  int unroll;
  bool is_one_tile;
  bool forgets_addresses;  // Each step works them out anew, so that they hold no registers.
};

template <class Body, Walk kWalk>
class Reduction {
 public:
  __device__ Reduction(const Body& body, const ReduceShape& shape)
      : body_(body), shape_(shape), team_(shape.team) {
    // Teams past the end have nothing to read or write, but take part in the barriers.
    is_active_ = team_.index() * kRowLanes < shape.kept;
    kept_ = is_active_ ? team_.index() * kRowLanes : 0;
    if constexpr (Body::kRagged) {
      head_ = min(-body.row_start(kept_) & (Body::kLanes - 1), shape.reduced);
    }
  }

  template <int kPass = 0>
  __device__ __forceinline__ void run() {
    body_.template settle<kPass>(kept_, shape_.reduced, accumulators_, row_);
    if constexpr (kPass == Body::kPasses) {
      if (is_leader()) body_.finish(kept_, row_);
    } else {
      if (kMaySplit && shape_.stage == ReduceStage::kMerge) {
        read_splits();
      } else {
        read_row<kPass>();
      }
      if constexpr (kPass == 0 && Team<Body>::kMayCluster) prefetch_later_row();
      if constexpr (kPass < Body::kPassesWithAccumulators)
        team_.template merge<kPass>(accumulators_);
      if (kMaySplit && shape_.stage == ReduceStage::kSplit) {
        if (is_leader()) splits()[blockIdx.y] = accumulators_;
        return;
      }
      run<kPass + 1>();
    }
  }

 private:
  using Accumulators = typename Body::Accumulators;
  static constexpr int kUnroll = kWalk.unroll;
  static constexpr int kGroup = Body::kLanes < 8 ? 8 / Body::kLanes : 1;
  static constexpr bool kMaySplit = Body::kPasses == 1 && !Body::kOneTile;
  static constexpr int kRowLanes = Body::kColumns ? Body::kLanes : 1;
  static constexpr int kIndexLanes = Body::kColumns ? 1 : Body::kLanes;

  __device__ bool is_leader() const { return is_active_ && team_.member() == 0; }
  __device__ Accumulators* splits() const {
    return static_cast<Accumulators*>(shape_.scratch) + team_.index() * shape_.splits;
  }

  __device__ __forceinline__ void forget_addresses() {
    if constexpr (kWalk.forgets_addresses) kept_ = ptx::opaque(kept_);
  }

  // The indices that packs cover, from `head_` on.
  __device__ int64_t packed() const {
    return Body::kRagged ? (shape_.reduced - head_) & -int64_t{kIndexLanes} : shape_.reduced;
  }

  // Each warp asks for an equal part.
  __device__ __forceinline__ void prefetch_later_row() const {
    const int64_t later = team_.index() + shape_.rows_ahead;
    if (shape_.rows_ahead == 0 || later >= shape_.kept || threadIdx.x % kWarpThreads != 0) return;
    const int length = shape_.reduced;
    const int part = (length >> (__ffs(team_.size() / kWarpThreads) - 1)) + 1;
    const int first = team_.member() / kWarpThreads * part;
    body_.prefetch(later, first, min(part, length - first));
  }

  // Unless `loads`, the tile is still there from the pass before. What every row repeats is read
  // again in each pass, a group of packs at a time.
  template <int kPass>
  __device__ __forceinline__ void read_tile(int64_t start, bool loads) {
    if (!is_active_) return;
    forget_addresses();
    // Addresses that one pass kept for the next would take more registers than the tile.
    const int step = ptx::opaque(team_.size() * kIndexLanes);
    const int64_t own = start + team_.member() * kIndexLanes;
    const int count = min(packed() - own, int64_t{kUnroll * step});
    const int packs = (count + step - 1) >> (__ffs(step) - 1);
    const int64_t first = head_ + own;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (!loads || u >= packs) break;
      body_.load(kept_, first + u * step, tile_[u]);
    }
    typename Body::Repeated repeated[kGroup];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (u >= packs) break;
#pragma unroll
      for (int i = 0; i < (u % kGroup == 0 ? kGroup : 0); ++i) {
        body_.load(kept_, first + min(u + i, packs - 1) * step, repeated[i]);
      }
      body_.template visit<kPass>(kept_, first + u * step, tile_[u], repeated[u % kGroup], row_,
                                  accumulators_);
    }
  }

  // What every row repeats is read along with the tile if both fit in registers, so that a short
  // launch waits for memory only once.
  template <int kPass>
  __device__ __forceinline__ void read_full_tile() {
    constexpr bool kKeepsRepeated = kRelief < 2 && sizeof(tile_) + sizeof(repeated_) <= 144;
    if (!is_active_) return;
    const auto index = [&](int u) { return (team_.member() + u * team_.size()) * kIndexLanes; };
#pragma unroll
    for (int u = 0; u < (kPass == 0 ? kUnroll : 0); ++u) {
      body_.load(kept_, index(u), tile_[u]);
      if constexpr (kKeepsRepeated) body_.load(kept_, index(u), repeated_[u]);
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if constexpr (!kKeepsRepeated) body_.load(kept_, index(u), repeated_[u]);
      body_.template visit<kPass>(kept_, index(u), tile_[u], repeated_[u], row_, accumulators_);
    }
  }

  // The first pass goes from the last tile to the first. The end of a large tensor is likely to be
  // in the cache from the kernel before, and its start is then there for the kernel after. Each
  // later pass turns round.
  template <int kPass>
  __device__ __forceinline__ void read_packs() {
    if constexpr (Body::kFullTile) {
      read_full_tile<kPass>();
    } else if constexpr (kWalk.is_one_tile) {
      read_tile<kPass>(0, kPass == 0);
    } else {
      const int tile = team_.size() * (kIndexLanes * kUnroll);
      const int64_t last = (packed() - 1) & -int64_t{tile};
      const int64_t stride = kMaySplit ? int64_t{gridDim.y} * tile : tile;
#pragma unroll 1
      for (int64_t done = kMaySplit ? int64_t{blockIdx.y} * tile : 0; done <= last;
           done += stride) {
        read_tile<kPass>(kPass % 2 == 0 ? last - done : done, kPass == 0 || done > 0);
      }
    }
  }

  // The thread's edge, which is past the row if it has none.
  __device__ int64_t edge() const {
    if (!is_active_ || (kMaySplit && blockIdx.y > 0)) return shape_.reduced;
    const int member = ptx::opaque(team_.member());
    return member < head_ ? member : member + packed();
  }

  template <int kPass>
  __device__ __forceinline__ void read_row() {
    forget_addresses();
    if constexpr (Body::kRagged && kPass == 0) {
      if (const int64_t index = edge(); index < shape_.reduced) body_.load(kept_, index, edge_);
    }
    read_packs<kPass>();
    forget_addresses();
    if constexpr (Body::kRagged) {
      if (const int64_t index = edge(); index < shape_.reduced) {
        typename Body::EdgeRepeated repeated;
        body_.load(kept_, index, repeated);
        body_.template visit<kPass>(kept_, index, edge_, repeated, row_, accumulators_);
      }
    }
  }

  __device__ __forceinline__ void read_splits() {
    for (int split = team_.member(); is_active_ && split < shape_.splits; split += team_.size()) {
      team_.template merge_into<0>(accumulators_, splits()[split]);
    }
  }

  const Body& body_;
  const ReduceShape shape_;
  const Team<Body> team_;
  bool is_active_;
  int64_t kept_;
  int head_ = 0;  // The indices before the first pack.
  typename Body::Loaded tile_[kUnroll];
  typename Body::Repeated repeated_[kUnroll];  // Of a full tile.
  typename Body::EdgeLoaded edge_;
  Accumulators accumulators_;
  typename Body::Row row_;
};

// The whole kernel. Each kRelief frees more registers:
//
// 1, 2  A loop over tiles is what crowds them, but several passes are fast only while one tile
//       holds the row. So such rows get a walk without the loop, and longer ones half the tile.
// 3, 4  Every row gets half of the tile, or a quarter.
template <class Body>
__device__ __forceinline__ void reduce(const Body& body, const ReduceShape& shape) {
  constexpr int kUnroll = Body::kUnroll;
  if constexpr (kRelief > 2 && !Body::kFullTile) {
    Reduction<Body, Walk{kUnroll >> (kRelief - 2), false, true}>(body, shape).run();
  } else if constexpr (kRelief == 0 || Body::kOneTile || Body::kPasses == 1) {
    Reduction<Body, Walk{kUnroll, Body::kOneTile, (kRelief > 0)}>(body, shape).run();
  } else if (shape.reduced / (Body::kColumns ? 1 : Body::kLanes) <= shape.team * kUnroll) {
    Reduction<Body, Walk{kUnroll, true, (kRelief > 1)}>(body, shape).run();
  } else {
    Reduction<Body, Walk{kUnroll / 2, false, (kRelief > 1)}>(body, shape).run();
  }
}

}  // namespace fuseline::cuda
