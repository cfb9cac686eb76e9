// The fused projection kernel for sm_90a: prologues, matmuls with weights, an epilogue.
//
// Tiles.     A tile is 64 rows. Its prologues run in registers and leave there the left operands of
//            wgmma; what does not fit is parked in shared memory. Its columns then go by in
//            chunks of 32 or 64: matmuls, epilogue, store.
// Warps.     Blocks are persistent. Each of 2 to 4 consumer warpgroups works through its own tiles,
//            so while one multiplies, the others load, normalise and store.
// Weights.   If they fit, they stay in shared memory, and consumers take their tiles by ticket,
//            since SMs differ in the bandwidth that they get. If not, they stream round a ring of
//            slots. The last warp to leave a slot refills it, so no registers go to a producer. The
//            ring would keep consumers in step, all multiplying at once and then all storing, so
//            they take turns at the tensor cores.
// Memory.    Row-major tensors go straight between registers and global memory; beside a stream,
//            the next tile's are prefetched to L2. Planes go through shared memory by TMA, and are
//            transposed there.
// Barriers.  full[slot]        the slot, or all resident weights, has arrived.
//            planes[consumer]  the consumer's next tile of input planes has arrived.
//            bar 1 + consumer  the warpgroup has read its planes, parked an operand, staged a
//                              chunk, or been told its ticket.
//            bar 8 + consumer  it is the consumer's turn to start a chunk's matmuls.
//
// `Config` holds the constants of ProjectionConfig, from backends/cuda/projection/config.h.
#pragma once

#include "backends/cuda/kernels/projection/rows.cuh"
#include "backends/cuda/kernels/projection/scaling.cuh"
#include "backends/cuda/kernels/projection/weights.cuh"

namespace fuseline::cuda::projection {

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

// The kernel's first parameters.
struct Work {
  const char* weights;
  const float* channels;
  unsigned* tickets;
  int tiles;
};

// A consumer warpgroup, as the generated body of a tile sees it.
template <class Config>
class Consumer {
 public:
  FUSELINE_INLINE Consumer(SharedMemory<Config> shared, int index, const Work& work)
      : weights(shared, index, work.weights),
        tile(index * gridDim.x + blockIdx.x),
        shared_(shared),
        index_(index),
        work_(work) {}

  // Under tickets, only the leader knows this before the tile ends.
  FUSELINE_INLINE int next_tile() const {
    return Config::kConsumers * gridDim.x + (Config::kStreams ? tile : ticket_);
  }
  FUSELINE_INLINE bool is_on_last_tile() const { return next_tile() >= work_.tiles; }
  FUSELINE_INLINE Channels channels(int offset) const { return {work_.channels + offset}; }

  // `fetch` calls `fetch_planes` for each input that comes as planes.
  template <class Fetch, class Body>
  FUSELINE_INLINE void run(Fetch fetch, Body body) {
    request_planes(tile, fetch);
    for (; tile < work_.tiles; tile = next_tile()) {
      // Each tile takes one ticket, so the last one wraps the counter round to zero.
      if (!Config::kStreams && is_leader()) ticket_ = atomicInc(work_.tickets, work_.tiles - 1);
      body(*this);
      if constexpr (!Config::kStreams) share_ticket();
      parity_ ^= 1;
    }
    if (Config::kStagingBuffers > 0 && is_leader()) ptx::wait_for_stores<0>();
  }

  FUSELINE_INLINE void fetch_planes(const ptx::TensorMap& map, int of_tile, int first_line,
                                    int channels) const {
    for (int channel = 0; channel < channels; channel += kSlabChannels) {
      ptx::load_box(shared_.planes(index_) + (first_line + channel) * kLineBytes, map,
                    of_tile * kTileRows, channel, shared_.planes_full(index_));
    }
  }

  template <class T, int kRun>
  FUSELINE_INLINE PlaneTile<T, kRun> planes(int first_line) const {
    ptx::wait_phase(shared_.planes_full(index_), parity_);
    return {shared_.planes(index_) + first_line * kLineBytes};
  }

  // Comes after the last read of this tile's planes, and has the next tile's take their place.
  template <class Fetch>
  FUSELINE_INLINE void refill_planes(Fetch fetch) {
    sync();
    request_planes(next_tile(), fetch);
  }

  // Rounds a prologue's slabs into an operand. Those not kept are parked from `first_line` on.
  template <class T, int kSlabs, int kKept, class Slabs>
  FUSELINE_INLINE Operand<T, kSlabs, kKept> operand(int first_line, Slabs slabs) const {
    Operand<T, kSlabs, kKept> result;
    result.parked = ptx::opaque(shared_.parking(index_) + first_line * kLineBytes);
    if constexpr (kKept < kSlabs) sync();  // The last tile's matmuls have read their parked slabs.
      // Parked and kept slabs take turns, and the stores of the first kind hold back later loads,
      // of which the compiler would otherwise start more than there are registers for.
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      const int next = kKept == kSlabs ? s : s % 2 == 0 ? s / 2 : kSlabs - 1 - s / 2;
      result.set(next, StoredSlab<T>::of(slabs(next)));
      if (kKept < kSlabs && s % 4 == 3) __syncwarp();
    }
    if constexpr (kKept < kSlabs) {
      ptx::fence_for_async_reads();
      sync();
    }
    return result;
  }

  // Stores a chunk of planes, with zeros for the rows that are padding.
  template <class T, int kRun, int kSlabs, class Slabs>
  FUSELINE_INLINE void store_planes(const ptx::TensorMap& map, int first_channel,
                                    const bool (&exists)[2], Slabs slabs) {
    const ptx::SharedAddress lines = shared_.staging(index_, staging_.slot);
    if constexpr (Config::kStagingBuffers == 1) {
      if (is_leader()) ptx::wait_for_stores<0>();
      sync();
    }
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      const auto stored = StoredSlab<T>::of(slabs(s));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        unsigned words[4];
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          words[w] = exists[w % 2] ? stored.words[w % 2][2 * half + w / 2] : 0;
        }
        ptx::store_matrices_transposed(lines + plane_offset<kRun>(s, half, threadIdx.x), words);
      }
    }
    ptx::fence_for_async_reads();
    // With two buffers, this barrier also tells every warp that the other is free.
    if (Config::kStagingBuffers == 2 && is_leader()) ptx::wait_for_stores<0>();
    sync();
    if (is_leader()) ptx::store_box(map, tile * kTileRows, first_channel, lines);
    staging_.advance();
  }

  Weights<Config> weights;
  int tile;

 private:
  FUSELINE_INLINE static bool is_leader() { return threadIdx.x % kGroupThreads == 0; }
  FUSELINE_INLINE void sync() const { ptx::sync_threads(1 + index_, kGroupThreads); }

  // Two words take turns, so that the leader never overwrites one that a warp has yet to read.
  FUSELINE_INLINE void share_ticket() {
    const ptx::SharedAddress word = shared_.ticket(index_, parity_);
    if (is_leader()) ptx::store_shared(word, ticket_);
    sync();
    ticket_ = ptx::warp_uniform(ptx::load_shared(word));
  }

  template <class Fetch>
  FUSELINE_INLINE void request_planes(int of_tile, Fetch fetch) const {
    if (Config::kPlaneChannels == 0 || !is_leader() || of_tile >= work_.tiles) return;
    ptx::arrive_expecting(shared_.planes_full(index_), Config::kPlaneChannels * kLineBytes);
    fetch(*this, of_tile);
  }

  SharedMemory<Config> shared_;
  int index_;
  Work work_;
  unsigned ticket_ = 0;
  unsigned parity_ = 0;  // Of the number of tiles done.
  RingPosition<Config::kStagingBuffers> staging_;
};

// One thread's share of the start of a block.
template <class Config>
FUSELINE_INLINE void set_up(SharedMemory<Config> shared, const char* weights) {
  for (int slot = 0; slot < Config::kSlots; ++slot) {
    ptx::init_barrier(shared.full(slot), 1);
    ptx::store_shared(shared.departures(slot), 0);
  }
  for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
    ptx::init_barrier(shared.planes_full(consumer), 1);
  }
  ptx::publish_barriers();
  ptx::fence_for_async_reads();
  for (int slot = 0; slot < Config::kSlots; ++slot) {
    shared.fill(slot, weights + slot * Config::kSlotBytes);
  }
}

// The whole kernel, around the generated `fetch` and `body`; see Consumer::run.
template <class Config, class Fetch, class Body>
FUSELINE_INLINE void run(Work work, Fetch fetch, Body body) {
  extern __shared__ __align__(1024) char memory[];
  const SharedMemory<Config> shared = {ptx::shared_address(memory)};
  if constexpr (Config::kHasLiveWeights) ptx::wait_for_earlier_kernels();
  if (threadIdx.x == 0) set_up(shared, work.weights);
  if constexpr (Config::kSharedChannels > 0) {
    auto* copy = reinterpret_cast<float*>(memory + Config::kChannelsOffset);
    for (int i = threadIdx.x; i < Config::kSharedChannels; i += blockDim.x) {
      copy[i] = work.channels[i];
    }
    work.channels = copy;
  }
  __syncthreads();
  if constexpr (!Config::kHasLiveWeights) ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();

  if constexpr (Config::kStreams) {
    // Every consumer must pass through each slot, so the last round runs even without rows.
    const int round_tiles = Config::kConsumers * gridDim.x;
    work.tiles = (work.tiles + round_tiles - 1) / round_tiles * round_tiles;
  }
  const int index = ptx::warp_uniform(threadIdx.x / kGroupThreads);
  Consumer<Config>(shared, index, work).run(fetch, body);
}

}  // namespace fuseline::cuda::projection
