// The fused projection kernel for sm_90a: prologues, products with constant weights, an epilogue.
//
// Tiles.     A tile is 64 rows. Its prologues run in registers and leave there the left operands of
//            wgmma; what does not fit is parked in shared memory. Its columns then go by in
//            chunks of 32 or 64: products, epilogue, store.
// Warps.     Blocks are persistent. Each of 2 to 4 consumer warpgroups works through its own tiles,
//            so while one multiplies, the others load, normalise and store. Weights stay in shared
//            memory if they fit. If not, a producer warpgroup streams them round a ring of slots,
//            and the blocks of a cluster each fetch a share of every slot for all.
// Memory.    Row-major tensors go straight between registers and global memory, the next tile's
//            prefetched to L2. Planes go through shared memory by TMA, and are transposed there.
// Barriers.  full[slot]        the slot, or all resident weights, has arrived.
//            empty[slot]       every consumer warp of the cluster is done with the slot.
//            planes[consumer]  the consumer's next tile of input planes has arrived.
//            bar 1 + consumer  a warpgroup has read its planes, parked an operand, or staged a
//            chunk.
//
// `Config` holds the constants of ProjectionConfig, from backends/cuda/projection/config.h.
#pragma once

#include "backends/cuda/kernels/projection_rows.cuh"
#include "backends/cuda/kernels/projection_weights.cuh"

namespace fuseline::cuda::projection {

// Where this lane points ldmatrix or stmatrix, for half of a slab of a swizzled tile of planes.
template <int kRun>
FUSELINE_INLINE int plane_offset(int s, int half) {
  const int channel = channel_of<kRun>(lane() % 8 / 2, 4 * half + lane() / 16 * 2 + lane() % 2);
  const int piece = 2 * warp_in_group() + lane() / 8 % 2;  // Eight rows of the tile.
  return (s * kSlabChannels + channel) * kLineBytes + (piece ^ channel % 8) * 16;
}

// A source of slabs from a tile of planes in shared memory.
template <class T, int kRun>
struct PlaneTile {
  ptx::SharedAddress lines;

  FUSELINE_INLINE StoredSlab<T> slab(int s) const {
    StoredSlab<T> stored;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      unsigned words[4];
      ptx::load_matrices_transposed(words, lines + plane_offset<kRun>(s, half));
#pragma unroll
      for (int w = 0; w < 4; ++w) stored.words[w % 2][2 * half + w / 2] = words[w];
    }
    return stored;
  }
};

// A consumer warpgroup, as the generated body of a tile sees it.
template <class Config>
class Consumer {
 public:
  FUSELINE_INLINE Consumer(SharedMemory<Config> shared, int index, int end, const float* channels)
      : weights(shared),
        tile(index * gridDim.x + blockIdx.x),
        shared_(shared),
        index_(index),
        end_(end),
        channels_(channels) {}

  FUSELINE_INLINE int next_tile() const { return tile + Config::kConsumers * gridDim.x; }
  FUSELINE_INLINE Channels channels(int offset) const { return {channels_ + offset}; }

  // `fetch` calls `fetch_planes` for each input that comes as planes.
  template <class Fetch, class Body>
  FUSELINE_INLINE void run(Fetch fetch, Body body) {
    request_planes(tile, fetch);
    for (; tile < end_; tile = next_tile()) body(*this);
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
    ptx::wait_phase(shared_.planes_full(index_), planes_parity_);
    return {shared_.planes(index_) + first_line * kLineBytes};
  }

  // Comes after the last read of this tile's planes, and has the next tile's take their place.
  template <class Fetch>
  FUSELINE_INLINE void refill_planes(Fetch fetch) {
    sync();
    planes_parity_ ^= 1;
    request_planes(next_tile(), fetch);
  }

  // Rounds a prologue's slabs into an operand. Those not kept are parked from `first_line` on.
  template <class T, int kSlabs, int kKept, class Slabs>
  FUSELINE_INLINE Operand<T, kSlabs, kKept> operand(int first_line, Slabs slabs) const {
    Operand<T, kSlabs, kKept> result;
    result.parked = ptx::opaque(shared_.parking(index_) + first_line * kLineBytes);
    if constexpr (kKept < kSlabs) sync();  // The last tile's products have read their parked slabs.
    // Parked and kept slabs take turns, and the stores of the first kind hold back later loads, of
    // which the compiler would otherwise start more than there are registers for.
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
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      const auto stored = StoredSlab<T>::of(slabs(s));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        unsigned words[4];
#pragma unroll
        for (int w = 0; w < 4; ++w)
          words[w] = exists[w % 2] ? stored.words[w % 2][2 * half + w / 2] : 0;
        ptx::store_matrices_transposed(lines + plane_offset<kRun>(s, half), words);
      }
    }
    ptx::fence_for_async_reads();
    // The one barrier also tells every warp that the next buffer is free.
    if (is_leader()) ptx::wait_for_stores<Config::kStagingBuffers - 2>();
    sync();
    if (is_leader()) ptx::store_box(map, tile * kTileRows, first_channel, lines);
    staging_.advance();
  }

  Weights<Config> weights;
  int tile;

 private:
  FUSELINE_INLINE static bool is_leader() { return threadIdx.x % kGroupThreads == 0; }
  FUSELINE_INLINE void sync() const { ptx::sync_threads(1 + index_, kGroupThreads); }

  template <class Fetch>
  FUSELINE_INLINE void request_planes(int of_tile, Fetch fetch) const {
    if (Config::kPlaneChannels == 0 || !is_leader() || of_tile >= end_) return;
    ptx::arrive_expecting(shared_.planes_full(index_), Config::kPlaneChannels * kLineBytes);
    fetch(*this, of_tile);
  }

  SharedMemory<Config> shared_;
  int index_;
  int end_;
  const float* channels_;
  unsigned planes_parity_ = 0;
  RingPosition<Config::kStagingBuffers> staging_;
};

// One thread's share of the start of a block.
template <class Config>
FUSELINE_INLINE void set_up(SharedMemory<Config> shared, const char* weights) {
  for (int slot = 0; slot < Config::kSlots; ++slot) {
    ptx::init_barrier(shared.full(slot), 1);
    ptx::init_barrier(shared.empty(slot), 4 * Config::kConsumers * Config::kCluster);
  }
  for (int consumer = 0; consumer < Config::kConsumers; ++consumer) {
    ptx::init_barrier(shared.planes_full(consumer), 1);
  }
  ptx::publish_barriers();
  ptx::fence_for_async_reads();
  if constexpr (!Config::kStreams) {
    ptx::arrive_expecting(shared.full(0), Config::kWeightBytes);
    ptx::bulk_load(shared.slot(0), weights, Config::kWeightBytes, shared.full(0));
  }
}

// The whole kernel, around the generated `fetch` and `body`; see Consumer::run.
template <class Config, class Fetch, class Body>
FUSELINE_INLINE void run(const char* weights, const float* channels, int tiles, Fetch fetch,
                         Body body) {
  extern __shared__ __align__(1024) char memory[];
  const SharedMemory<Config> shared = {ptx::shared_address(memory)};
  if (threadIdx.x == 0) set_up(shared, weights);
  if constexpr (Config::kSharedChannels > 0) {
    auto* copy = reinterpret_cast<float*>(memory + Config::kChannelsOffset);
    for (int i = threadIdx.x; i < Config::kSharedChannels; i += blockDim.x) copy[i] = channels[i];
    channels = copy;
  }
  if constexpr (Config::kCluster > 1) {
    ptx::sync_cluster();
  } else {
    __syncthreads();
  }
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();

  // The shuffle tells the compiler that a warp agrees on its role.
  const int role = __shfl_sync(~0U, threadIdx.x / kGroupThreads, 0);
  if constexpr (Config::kStreams) {
    // Every consumer must take its turn at each slot, so the last round runs even without rows.
    const int round_tiles = Config::kConsumers * gridDim.x;
    const int rounds = (tiles + round_tiles - 1) / round_tiles;
    if (role == Config::kConsumers) {
      if constexpr (Config::kConsumers > 1) ptx::shrink_registers<24>();
      if (threadIdx.x % kGroupThreads == 0) stream_weights(shared, weights, rounds);
    } else {
      if constexpr (Config::kConsumers > 1) ptx::grow_registers<Config::kRegisters>();
      Consumer<Config>(shared, role, rounds * round_tiles, channels).run(fetch, body);
    }
    // No block may leave while its peer can still reach into its shared memory.
    if constexpr (Config::kCluster > 1) ptx::sync_cluster();
  } else {
    Consumer<Config>(shared, role, tiles, channels).run(fetch, body);
  }
}

}  // namespace fuseline::cuda::projection
