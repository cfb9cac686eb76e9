// The outer product kernel for sm_90a: two matmuls, with the products between them kept on chip.
// passes/outer_product/body.h has the formula.
//
// Tiles.     The first matmul sums 128 rows (i, c) by 256 columns (j, d) over s, in steps of 64.
//            That is all the products of some pairs, which go to shared memory, a line for each
//            pair. The second matmul, weight^T x products^T, takes them in passes of 32 pairs and
//            128 channels.
// Grid.      Blocks are persistent. Those of a cluster take neighbouring rows of the same columns,
//            and each fetches its share of the columns and of the weights for all of them.
// Warps.     Each of two consumer warpgroups has half of the rows, and then half of the channels.
//            One thread of a further warp fills a ring of slots: with the steps, and then with the
//            weights, which are too large to stay.
// Barriers.  full[slot]   the slot has arrived.
//            empty[slot]  every consumer warp of the cluster has left it.
//            bar 1        the consumers have read the last tile's products, or stored this one's.
//
// Left open: Element, Result, kLhsWidth, kRhsWidth and kChannels.
#pragma once

#include "backends/cuda/kernels/approximate.cuh"
#include "backends/cuda/kernels/cluster.cuh"
#include "backends/cuda/kernels/element.cuh"
#include "backends/cuda/kernels/outer_product/layout.cuh"
#include "backends/cuda/kernels/ring.cuh"
#include "backends/cuda/kernels/warpgroup.cuh"
#include "ops/scalar_functions.h"

namespace fuseline::cuda::outer_product {

constexpr bool kBFloat16 = kIsSame<Element, BFloat16>;
constexpr int kTileIs = kTileRows / kLhsWidth;
constexpr int kTileJs = kTileColumns / kRhsWidth;
constexpr int kDepthPanels = kLhsWidth * kRhsWidth / kLineElements;
constexpr int kSlotPanels = kSlotBytes / kWeightPanelBytes;
constexpr int kPairGroups = kTileIs * kTileJs / kPassPairs;
constexpr int kPasses = (kChannels + kPassChannels - 1) / kPassChannels * kPairGroups;

struct Work {
  // The axes are position with channel, term and batch. A box is a panel.
  const ptx::TensorMap &lhs, &rhs;
  const char* weights;
  Result* result;
  int batches, terms, is, js;
};

// An element of the result.
struct Place {
  int batch, i, j, channel;
};

// Where the epilogue reads a tensor, in elements.
struct SideStrides {
  int64_t batch, i, j;

  FUSELINE_INLINE int64_t at(const Place& place) const {
    return place.batch * batch + place.i * i + place.j * j;
  }
};

// Calls `visit` with the first Place of each of the block's tiles. They go down a band of rows
// before they go across, so that the band stays in L2.
template <class Visit>
FUSELINE_INLINE void for_each_tile(const Work& work, Visit visit) {
  constexpr unsigned kBand = 32 / kBlocks;
  const unsigned down = (work.is - 1U) / (kBlocks * kTileIs) + 1;
  const unsigned across = (work.js - 1U) / kTileJs + 1;
#pragma unroll 1
  for (unsigned tile = blockIdx.x / kBlocks; tile < work.batches * down * across;
       tile += gridDim.x / kBlocks) {
    const unsigned in_batch = tile % (down * across);
    const unsigned top = in_batch / across / kBand * kBand;
    const unsigned in_band = in_batch - top * across;
    const unsigned height = min(kBand, down - top);
    visit(Place{int(tile / (down * across)),
                int(((top + in_band % height) * kBlocks + blockIdx.x % kBlocks) * kTileIs),
                int(in_band / height * kTileJs), 0});
  }
}

struct Ring : RingPosition<kSlots> {
  ptx::SharedAddress base;

  FUSELINE_INLINE explicit Ring(ptx::SharedAddress memory) : base(memory) {}
  FUSELINE_INLINE ptx::SharedAddress data() const { return base + slot * kSlotBytes; }
  FUSELINE_INLINE ptx::SharedAddress full() const { return base + kBarriersOffset + 8 * slot; }
  FUSELINE_INLINE ptx::SharedAddress empty() const { return full() + 8 * kSlots; }
};

FUSELINE_INLINE void produce(const Work& work, Ring ring) {
  constexpr int kLhsPanels = kTileRows / kLineElements;
  constexpr int kOwnRhsPanels = kTileColumns / kLineElements / kBlocks;
  const int rank = blockIdx.x % kBlocks;
  const auto claim = [&](int bytes) {
    ptx::wait_phase(ring.empty(), ring.parity ^ 1);
    ptx::arrive_expecting(ring.full(), bytes);
  };
  for_each_tile(work, [&](const Place& tile) {
    for (int term = 0; term < work.terms; term += kStepTerms, ring.advance()) {
      claim(kSlotBytes);
      for (int panel = 0; panel < kLhsPanels; ++panel) {
        ptx::load_box(ring.data() + panel * kPanelBytes, work.lhs,
                      {tile.i * kLhsWidth + panel * kLineElements, term, tile.batch}, ring.full());
      }
      for (int own = 0; own < kOwnRhsPanels; ++own) {
        const int panel = rank * kOwnRhsPanels + own;
        ptx::load_box_for_all<kBlocks>(
            ring.data() + (kLhsPanels + panel) * kPanelBytes, work.rhs,
            {tile.j * kRhsWidth + panel * kLineElements, term, tile.batch}, ring.full());
      }
    }
    for (int pass = 0; pass < kPasses; ++pass) {
      for (int panel = 0; panel < kDepthPanels; panel += kSlotPanels, ring.advance()) {
        const int share = min(kSlotPanels, kDepthPanels - panel) * kWeightPanelBytes / kBlocks;
        const int first = (pass / kPairGroups * kDepthPanels + panel) * kWeightPanelBytes;
        claim(kBlocks * share);
        ptx::bulk_load_for_all<kBlocks>(ring.data() + rank * share,
                                        work.weights + first + rank * share, share, ring.full());
      }
    }
  });
}

class Consumer {
 public:
  FUSELINE_INLINE Consumer(const Work& work, Ring ring, int warp)
      : work_(work), ring_(ring), warp_(warp) {}

  template <class Load, class Finish>
  FUSELINE_INLINE void run(Load load, Finish finish) {
    for_each_tile(work_, [&](const Place& tile) {
      sum_products();
#pragma unroll 1
      for (int pass = 0; pass < kPasses; ++pass) project(tile, pass, load, finish);
    });
  }

 private:
  FUSELINE_INLINE static int lane() { return threadIdx.x % 32; }
  FUSELINE_INLINE static void sync() { ptx::sync_threads(1, 128 * kConsumers); }

  FUSELINE_INLINE ptx::SharedAddress acquire() {
    ptx::wait_phase(ring_.full(), ring_.parity);
    ptx::begin_mma();
    return ring_.data();
  }

  // Ends the matmuls on a slot, and leaves the one before it.
  FUSELINE_INLINE void commit() {
    ptx::commit_mma();
    leave_after<1>();
    in_use_ = ring_.empty();
    ring_.advance();
  }

  template <int kPending>
  FUSELINE_INLINE void leave_after() {
    ptx::wait_for_mma<kPending>();
    if (in_use_ != 0 && lane() < kBlocks) ptx::arrive_in_cluster(ptx::in_block(in_use_, lane()));
    in_use_ = 0;
  }

  FUSELINE_INLINE void sum_products() {
    float sums[kTileColumns / 2] = {};
    ptx::pin(sums);
#pragma unroll 1
    for (int term = 0; term < work_.terms; term += kStepTerms) {
      const ptx::SharedAddress slot = acquire();
      const auto panels = [&](int first, int k) {
        const unsigned place = (slot + first * kPanelBytes + k * kLineBytes) % (1 << 18);
        return ptx::operand_in_lines<kLineBytes>(kPanelBytes / 16 << 16 | place / 16);
      };
#pragma unroll
      for (int k = 0; k < kStepTerms; k += 16) {
        ptx::warpgroup_mma_across_lines<kBFloat16>(sums, panels(warp_ / 4, k),
                                                   panels(kTileRows / kLineElements, k));
      }
      commit();
    }
    leave_after<0>();
    ptx::pin(sums);
    sync();
    store_products(sums);
    ptx::fence_for_async_reads();
    sync();
  }

  // In the order of `product_position`.
  FUSELINE_INLINE void store_products(const float (&sums)[kTileColumns / 2]) const {
    const int row = 16 * warp_;
#pragma unroll
    for (int column = 0; column < kTileColumns; column += 16) {
      const int pair = row / kLhsWidth * kTileJs + column / kRhsWidth;
      const int square = row % kLhsWidth / 16 * (kRhsWidth / 16) + column % kRhsWidth / 16;
      const int panel = pair / kPassPairs * kDepthPanels + 4 * square + lane() / 8;
      unsigned words[4];
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        words[w] = pack_pair<Element>(sums[column / 2 + 2 * w], sums[column / 2 + 2 * w + 1]);
      }
      // A tile's width in pairs is a multiple of 8, so the column alone gives the swizzle.
      ptx::store_shared(ring_.base + kProductsOffset + panel * kPairPanelBytes +
                            pair % kPassPairs * kLineBytes + (lane() ^ column / kRhsWidth) % 8 * 16,
                        words);
    }
  }

  // Where sum `index` of a pass belongs. It may lie outside the result.
  FUSELINE_INLINE Place place_of(const Place& tile, int pass, int index) const {
    const int pair = pass % kPairGroups * kPassPairs + index / 4 * 8 + lane() % 4 * 2 + index % 2;
    return {tile.batch, tile.i + pair / kTileJs, tile.j + pair % kTileJs,
            pass / kPairGroups * kPassChannels + 16 * warp_ + lane() / 4 * 2 + index / 2 % 2};
  }

  FUSELINE_INLINE bool exists(const Place& place) const {
    return place.i < work_.is && place.j < work_.js &&
           (kChannels % kPassChannels == 0 || place.channel < kChannels);
  }

  template <class Load, class Finish>
  FUSELINE_INLINE void project(const Place& tile, int pass, Load load, Finish finish) {
    constexpr int kSums = kPassPairs / 2;
    decltype(load(tile)) sides[kSums];  // They arrive during the matmul.
#pragma unroll
    for (int index = 0; index < kSums; ++index) {
      const Place at = place_of(tile, pass, index);
      sides[index] = load(Place{at.batch, min(at.i, work_.is - 1), min(at.j, work_.js - 1),
                                min(at.channel, kChannels - 1)});
    }

    float sums[kSums] = {};
    ptx::pin(sums);
    const uint64_t products = ptx::swizzled_operand(
        ring_.base + kProductsOffset + pass % kPairGroups * kDepthPanels * kPairPanelBytes);
#pragma unroll
    for (int first = 0; first < kDepthPanels; first += kSlotPanels) {
      const uint64_t weights =
          ptx::swizzled_operand(acquire() + warp_ / 4 * (kWeightPanelBytes / kConsumers));
#pragma unroll
      for (int k = 0; k < 4 * kSlotPanels && first + k / 4 < kDepthPanels; ++k) {
        ptx::warpgroup_mma<kBFloat16>(sums, weights + ptx::step_offset(k, kWeightPanelBytes),
                                      products + ptx::step_offset(4 * first + k, kPairPanelBytes),
                                      true);
      }
      commit();
    }
    leave_after<0>();
    ptx::pin(sums);

    struct alignas(2 * sizeof(Result)) Neighbours {
      Result first, second;
    };
#pragma unroll
    for (int index = 0; index < kSums; ++index) {
      const Place at = place_of(tile, pass, index);
      if (index / 2 % 2 == 1 || !exists(at)) continue;
      const int64_t pair = (int64_t{at.batch} * work_.is + at.i) * work_.js + at.j;
      *reinterpret_cast<Neighbours*>(work_.result + pair * kChannels + at.channel) = {
          narrow<Result>(finish(sides[index], sums[index])),
          narrow<Result>(finish(sides[index + 2], sums[index + 2]))};
    }
  }

  const Work& work_;
  Ring ring_;
  int warp_;
  ptx::SharedAddress in_use_ = 0;  // The empty barrier of a slot that matmuls in flight read.
};

// `load(place)` reads what the epilogue needs there, and `finish(that, sum)` is the epilogue.
template <class Load, class Finish>
FUSELINE_INLINE void run(const Work& work, Load load, Finish finish) {
  extern __shared__ __align__(1024) char memory[];
  const Ring ring(ptx::shared_address(memory));
  if (threadIdx.x < kSlots) {
    ptx::init_barrier(ring.full() + 8 * threadIdx.x, 1);
    ptx::init_barrier(ring.empty() + 8 * threadIdx.x, 4 * kConsumers * kBlocks);
    ptx::publish_barriers();
  }
  ptx::sync_cluster();
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();

  const int warp = ptx::warp_uniform(threadIdx.x / 32);
  if (warp < 4 * kConsumers) {
    Consumer(work, ring, warp).run(load, finish);
  } else if (ptx::is_elected()) {
    produce(work, ring);
  }
  __syncwarp();
  ptx::sync_cluster();  // A block's barriers must outlast the others' arrivals.
}

}  // namespace fuseline::cuda::outer_product
