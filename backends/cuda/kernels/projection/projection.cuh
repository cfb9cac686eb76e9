// The fused projection kernel for sm_90a: prologues, matmuls with weights, an epilogue.
//
// Tiles.     A tile is 64 rows. Its prologues run in registers and leave there the left operands of
//            wgmma; what does not fit is parked in shared memory. Its columns then go by in
//            chunks of 32 or 64: matmuls, epilogue, store.
// Chains.    Instead of being stored, a chunk may be the operand of one more matmul, whose
//            sums stay in registers until the last chunk, and then have an epilogue of their own.
// Grid.      With too few tiles for the card, each has several blocks, which share out its columns.
// Warps.     Blocks are persistent. Each of 2 to 4 consumer warpgroups works through its own tiles,
//            so while one multiplies, the others load, normalise and store.
// Weights.   If they fit, they stay in shared memory, and consumers take their tiles by ticket,
//            since SMs differ in the bandwidth that they get. If not, they stream round a ring of
//            slots. One thread of a further warpgroup refills them, and that gives up its
//            registers. The ring would keep consumers in step, all multiplying at once and then all
//            storing, so they take turns at the tensor cores.
// Memory.    Row-major tensors go straight between registers and global memory; beside a stream,
//            the next tile's are prefetched to L2. Planes go through shared memory by TMA, and are
//            transposed there.
// Barriers.  full[slot]        the slot, or all resident weights, has arrived.
//            empty[slot]       every consumer warp has left it.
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

// A consumer warpgroup, as the generated body of a tile sees it.
template <class Config>
class Consumer {
 public:
  FUSELINE_INLINE Consumer(SharedMemory<Config> shared, int index, const Work& work)
      : weights(shared, index),
        tile(index * gridDim.x + blockIdx.x),
        shared_(shared),
        index_(index),
        work_(work) {}

  // Under tickets, only the leader knows this before the tile ends.
  FUSELINE_INLINE int next_tile() const {
    return Config::kConsumers * gridDim.x + (Config::kStreams ? tile : ticket_);
  }
  // The block's share of the section that starts at column `start` of all.
  FUSELINE_INLINE int first_column(int start) const { return max(work_.first.column - start, 0); }
  FUSELINE_INLINE int end_column(int start, int width) const {
    return min(work_.end.column - start, width);
  }
  FUSELINE_INLINE Channels channels(int offset) const { return {work_.channels + offset}; }

  // `fetch` calls `fetch_planes` for each input that comes as planes.
  template <class Fetch, class Body>
  FUSELINE_INLINE void run(Fetch fetch, Body body) {
    request_planes(tile, fetch);
    for (; tile < work_.tiles; tile = next_tile()) {
      body(*this);
      if constexpr (!Config::kStreams) read_ticket();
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
    // The block's share of the columns may have needed none of them.
    if (is_leader()) ptx::wait_phase(shared_.planes_full(index_), parity_);
    sync();
    request_planes(next_tile(), fetch);
  }

  // Comes before the prologues, and keeps the compiler from putting off the loads ahead of it. Each
  // tile of a block takes one ticket, so the last one wraps the counter round to zero.
  FUSELINE_INLINE void take_ticket() {
    if (!Config::kStreams && is_leader()) ticket_ = atomicInc(work_.tickets, work_.tiles - 1);
  }

  // Comes between the prologues and the first matmul.
  template <bool kHasRefilledPlanes>
  FUSELINE_INLINE void end_prologues() {
    if constexpr (!Config::kStreams) {
      if constexpr (!kHasRefilledPlanes) sync();  // Every warp has read the last ticket.
      if (is_leader()) ptx::store_shared(shared_.ticket(index_), ticket_);
    }
    weights.rewind();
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
    StoredSlab<T> stored[kSlabs];
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) stored[s] = StoredSlab<T>::of(slabs(s));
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
      sync();
    }
    if (__all_sync(~0U, exists[0] && exists[1])) {
      stage(true, true);
    } else {
      stage(exists[0], exists[1]);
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

  FUSELINE_INLINE void read_ticket() {
    sync();
    ticket_ = ptx::warp_uniform(ptx::load_shared(shared_.ticket(index_)));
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
FUSELINE_INLINE void set_up(SharedMemory<Config> shared, const char* weights, int bytes) {
  for (int slot = 0; slot < Config::kSlots; ++slot) {
    ptx::init_barrier(shared.full(slot), 1);
    ptx::init_barrier(shared.empty(slot), 4 * Config::kConsumers);
  }
  for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
    ptx::init_barrier(shared.planes_full(consumer), 1);
  }
  ptx::publish_barriers();
  ptx::fence_for_async_reads();
  if constexpr (!Config::kStreams) shared.fill(0, weights, bytes);
}

// The whole kernel, around the generated `fetch` and `body`; see Consumer::run.
template <class Config, class Fetch, class Body>
FUSELINE_INLINE void run(Work work, Fetch fetch, Body body) {
  extern __shared__ __align__(1024) char memory[];
  const SharedMemory<Config> shared = {ptx::shared_address(memory)};
  if constexpr (Config::kHasLiveWeights) ptx::wait_for_earlier_kernels();
  if constexpr (Config::kSharedChannels > 0) {
    auto* copy = reinterpret_cast<float*>(memory + Config::kChannelsOffset);
    for (int i = 4 * threadIdx.x; i < Config::kSharedChannels; i += 4 * blockDim.x) {
      ptx::start_copy(ptx::shared_address(copy + i), work.channels + i);
    }
    work.channels = copy;
  }
  const char* weights = work.weights + work.first.byte;
  const int bytes = work.end.byte - work.first.byte;
  if (threadIdx.x == 0) set_up(shared, weights, bytes);
  ptx::wait_for_copies();
  __syncthreads();

  // Every consumer must pass through each slot of a ring, so the last round runs even without rows.
  const int round_tiles = Config::kConsumers * gridDim.x;
  const int rounds = (work.tiles + round_tiles - 1) / round_tiles;
  if constexpr (Config::kStreams) work.tiles = rounds * round_tiles;
  constexpr bool kMovesRegisters = Config::kStreams && Config::kConsumers > 1;
  const int index = ptx::warp_uniform(threadIdx.x / kGroupThreads);
  if (Config::kStreams && index == Config::kConsumers) {
    if constexpr (kMovesRegisters) ptx::lower_registers<24>();
    if (threadIdx.x % kGroupThreads == 0) stream_weights(shared, weights, bytes, rounds);
  } else {
    if constexpr (kMovesRegisters) ptx::raise_registers<Config::kConsumers == 2 ? 240 : 160>();
    if constexpr (!Config::kHasLiveWeights) ptx::wait_for_earlier_kernels();
    ptx::let_next_kernel_start();
    Consumer<Config>(shared, index, work).run(fetch, body);
  }
}

}  // namespace fuseline::cuda::projection
