// What the fused projection kernels share: prologues, matmuls with weights, an epilogue.
// hopper/kernel.cuh and ampere/kernel.cuh describe their warps and barriers.
//
// Tiles.     A tile is 64 rows, and a consumer is the four warps that have it. Its prologues run in
//            registers and leave there the left operands of the matmuls. Its columns then go by in
//            chunks of 32 or 64: matmuls, epilogue, store.
// Chains.    Instead of being stored, a chunk may be the operand of one more matmul, whose
//            sums stay in registers until the last chunk, and then have an epilogue of their own.
//            A bias or a residual may start a chain's sums, and is then never added.
// Grid.      With too few tiles for the card, each has several blocks, which share out its columns.
//
// `Config` holds the constants of ProjectionConfig, from backends/cuda/projection/config.h.
#pragma once

#include "backends/cuda/kernels/projection/operand.cuh"
#include "backends/cuda/kernels/projection/rows.cuh"
#include "backends/cuda/kernels/projection/scaling.cuh"

namespace fuseline::cuda::projection {

// Where the columns of a block start or end, counted through all sections, and their weights.
struct alignas(8) Cut {
  int column;
  int byte;
};

// The blocks at `blockIdx.y` take the columns from that cut to the next.
template <int kCount>
struct Cuts {
  Cut cuts[kCount];
};

// The kernel's first parameters.
struct Work {
  const char* weights;
  const float* channels;
  unsigned* tickets;
  int tiles;
  Cut first;
  Cut end;
};

// Those of a block's first consumer, which has the most tiles.
template <class Config>
FUSELINE_INLINE int rounds_of(const Work& work) {
  const int round_tiles = Config::kConsumers * gridDim.x;
  return (work.tiles + round_tiles - 1) / round_tiles;
}

// Starts to copy them to shared memory, if they have a place there.
template <class Config>
FUSELINE_INLINE void share_channel_weights(Work& work, char* memory) {
  if constexpr (Config::kSharedChannels > 0) {
    auto* copy = reinterpret_cast<float*>(memory + Config::kChannelsOffset);
    for (int i = 4 * threadIdx.x; i < Config::kSharedChannels; i += 4 * blockDim.x) {
      ptx::start_copy(ptx::shared_address(copy + i), work.channels + i);
    }
    work.channels = copy;
  }
}

// Each kernel has these two of its own.
template <class Config>
class Weights;
template <class Config>
class PlaneTraffic;

// A consumer warpgroup, as the generated body of a tile sees it.
template <class Config>
class Consumer {
 public:
  FUSELINE_INLINE Consumer(SharedMemory<Config> shared, int index, const Work& work)
      : weights(shared, index, work),
        tile(index * gridDim.x + blockIdx.x),
        following_(tile + round_tiles()),
        shared_(shared),
        index_(index),
        work_(work),
        planes_(shared, index, work.tiles) {
    // Every consumer must pass through each slot of a ring, so the last round runs even without
    // rows.
    if constexpr (Config::kStreams)
      work_.tiles = rounds_of<Config>(work) * Config::kConsumers * gridDim.x;
  }

  FUSELINE_INLINE bool is_first_tile() const { return tile < round_tiles(); }
  // Where a ticket decides it, only the leader knows this before the tile ends.
  FUSELINE_INLINE int next_tile() const {
    return kBooksAhead ? following_ : round_tiles() + (Config::kTakesTickets ? ticket_ : tile);
  }
  // The block's share of the section that starts at column `start` of all.
  FUSELINE_INLINE int first_column(int start) const { return max(work_.first.column - start, 0); }
  FUSELINE_INLINE int end_column(int start, int width) const {
    return min(work_.end.column - start, width);
  }
  FUSELINE_INLINE Channels channels(int offset) const { return {work_.channels + offset}; }
  // The shuffle keeps the compiler from working the address out anew, just before each turn.
  FUSELINE_INLINE Biases biases(int offset) const {
    return {work_.channels + offset + __shfl_xor_sync(~0U, lane() % 4 * 4, 0)};
  }

  template <class T, int kRun>
  FUSELINE_INLINE WaitingRows<T, kRun> waiting_rows(int first_byte, int column) const {
    return {shared_.waiting(index_) + first_byte, column};
  }

  // `fetch` calls `fetch_planes` for each input that comes as planes.
  template <class Fetch, class Body>
  FUSELINE_INLINE void run(Fetch fetch, Body body) {
    request_planes(tile, fetch);
    while (tile < work_.tiles) {
      body(*this);
      if constexpr (Config::kTakesTickets) read_ticket();
      tile = next_tile();
      following_ = 2 * round_tiles() + ticket_;
      parity_ ^= 1;
    }
    if constexpr (Config::kWaitingBytes > 0) ptx::wait_for_copies();
    planes_.drain();
  }

  template <class Tensor>
  FUSELINE_INLINE void fetch_planes(const Tensor& tensor, int of_tile, int first_line,
                                    int channels) const {
    planes_.load(tensor, of_tile, first_line, channels);
  }

  template <class T, int kRun>
  FUSELINE_INLINE PlaneTile<T, kRun> planes(int first_line) const {
    ptx::wait_phase(shared_.planes_full(index_), parity_);
    return {shared_.planes(index_) + first_line * kLineBytes};
  }

  // Comes after the last read of this tile's planes, and has the next tile's take their place.
  template <class Fetch>
  FUSELINE_INLINE void refill_planes(Fetch fetch) {
    // The block's share of the columns may have needed none of them.
    if (is_leader()) ptx::wait_phase(shared_.planes_full(index_), parity_);
    sync();
    request_planes(next_tile(), fetch);
  }

  // Comes before the prologues, and keeps the compiler from putting off the loads ahead of it. Each
  // tile of a block takes one ticket, so the last one wraps the counter round to zero.
  FUSELINE_INLINE void take_ticket() {
    if (Config::kTakesTickets && is_leader()) ticket_ = atomicInc(work_.tickets, work_.tiles - 1);
  }

  // Comes between the prologues and the first matmul.
  template <bool kHasRefilledPlanes>
  FUSELINE_INLINE void end_prologues() {
    if constexpr (Config::kTakesTickets) {
      if constexpr (!kHasRefilledPlanes) sync();  // Every warp has read the last ticket.
      if (is_leader()) ptx::store_shared(shared_.ticket(index_), ticket_);
    }
    weights.rewind();
  }

  // Rounds a prologue's slabs into an operand. Those not kept are parked from `first_line` on.
  template <class T, int kSlabs, int kKept, bool kHoldsRow, class Slabs>
  FUSELINE_INLINE Operand<T, kSlabs, kKept> operand(int first_line, Slabs slabs) const {
    Operand<T, kSlabs, kKept> result;
    result.parked = ptx::opaque(shared_.parking(index_) + first_line * kLineBytes);
    if constexpr (kKept < kSlabs) sync();  // The last tile's matmuls have read their parked slabs.
    if constexpr (kRelief == 0 || (kHoldsRow && kMayHold)) {
      result.set_at_once(slabs);
    } else {
      result.set_in_parts(slabs);
    }
    if constexpr (kKept < kSlabs) {
      ptx::fence_for_async_reads();
      sync();
    }
    return result;
  }

  // Stores a chunk of planes, with zeros for the rows that are padding.
  template <class T, int kRun, int kSlabs, class Tensor, class Slabs>
  FUSELINE_INLINE void store_planes(const Tensor& tensor, int first_channel,
                                    const bool (&exists)[2], Slabs slabs) {
    StoredSlab<T> stored[kSlabs];
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) stored[s] = StoredSlab<T>::of(slabs(s));
    planes_.template store<kRun>(tensor, tile, first_channel, exists, stored);
  }

  Weights<Config> weights;
  int tile;

 private:
  // Copies ahead need the next tile in every thread, so a ticket is then for the one after it.
  static constexpr bool kBooksAhead = Config::kTakesTickets && Config::kWaitingBytes > 0;

  FUSELINE_INLINE static int round_tiles() { return Config::kConsumers * gridDim.x; }
  FUSELINE_INLINE void sync() const { sync_consumer(index_); }

  FUSELINE_INLINE void read_ticket() {
    sync();
    ticket_ = ptx::warp_uniform(ptx::load_shared(shared_.ticket(index_)));
  }

  template <class Fetch>
  FUSELINE_INLINE void request_planes(int of_tile, Fetch fetch) const {
    if constexpr (Config::kPlaneChannels > 0) {
      planes_.request(of_tile < work_.tiles, [&] { fetch(*this, of_tile); });
    }
  }

  int following_;
  SharedMemory<Config> shared_;
  int index_;
  Work work_;
  PlaneTraffic<Config> planes_;
  unsigned ticket_ = 0;
  unsigned parity_ = 0;  // Of the number of tiles done.
};

}  // namespace fuseline::cuda::projection
