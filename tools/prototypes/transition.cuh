// The SwiGLU transition for sm_90a as one kernel: x + out(silu(a(z)) * b(z)), with z the LayerNorm
// of x. The hidden values never leave the registers.
//
// Tiles.     A tile is 64 rows of 128 channels. Its z is the left operand, in registers but for a
//            slab that may be parked in shared memory. The hidden channels go by in chunks of 32:
//            the products with a and b, the activation, and the product with out. Then x is read
//            again, from L2, for the residual.
// Warps.     Blocks are persistent. Each consumer warpgroup works through its own tiles, and one
//            thread of a further warpgroup streams the weights round a ring of slots without end.
//            Each consumer's tiles begin `kStagger` chunks after its neighbour's, so while one
//            loads and stores, the others keep the tensor cores busy.
// Memory.    Rows go straight between registers and global memory; the next tile is prefetched to
//            L2. `ChunkLayout` says how the weights are packed.
// Barriers.  full[slot]        the chunk has arrived.
//            empty[slot]       every consumer warp is done with it.
//            bar 1 + consumer  the warpgroup has read, or has parked, a slab of z.
#pragma once

#include "backends/cuda/kernels/projection/weights.cuh"
#include "backends/cuda/kernels/warpgroup.cuh"
#include "tools/prototypes/transition_layout.cuh"

namespace fuseline::cuda::transition {

using projection::kGroupThreads;
using projection::kTileRows;

template <class Config>
struct Ring : projection::RingPosition<Config::kSlots> {
  static constexpr int kParkingOffset = Config::kSlots * ChunkLayout::kBytes;
  static constexpr int kParkingBytes = Config::kKept < 4 ? kTileRows * projection::kLineBytes : 0;
  static constexpr int kBarriersOffset = kParkingOffset + Config::kConsumers * kParkingBytes;
  static constexpr int kSharedBytes = kBarriersOffset + 16 * Config::kSlots;
  ptx::SharedAddress base;

  FUSELINE_INLINE ptx::SharedAddress chunk() const {
    return base + this->slot * ChunkLayout::kBytes;
  }
  FUSELINE_INLINE ptx::SharedAddress full() const {
    return base + kBarriersOffset + 16 * this->slot;
  }
  FUSELINE_INLINE ptx::SharedAddress empty() const { return full() + 8; }
};

// How many tiles each consumer has. All must pass through each slot, so some get tiles past the
// end.
template <class Config>
FUSELINE_INLINE int rounds_of(const Work& work) {
  const unsigned round_rows = gridDim.x * Config::kConsumers * kTileRows;
  return (work.rows + round_rows - 1) / round_rows;
}

template <class Config>
FUSELINE_INLINE void produce(Ring<Config> ring, const Work& work) {
  int left = rounds_of<Config>(work) * work.chunks + (Config::kConsumers - 1) * Config::kStagger;
  for (int chunk = 0; left > 0; --left, ring.advance()) {
    ptx::wait_phase(ring.empty(), ring.parity ^ 1);
    ptx::arrive_expecting(ring.full(), ChunkLayout::kBytes);
    ptx::bulk_load(ring.chunk(), work.weights + chunk * ChunkLayout::kBytes, ChunkLayout::kBytes,
                   ring.full());
    if (++chunk == work.chunks) chunk = 0;
  }
}

template <class Config>
class Consumer {
 public:
  FUSELINE_INLINE Consumer(Ring<Config> ring, const Work& work) : ring_(ring), work_(work) {}

  FUSELINE_INLINE void run(int index) {
    z_.parked = ring_.base + ring_.kParkingOffset + index * ring_.kParkingBytes;
    skip(index * Config::kStagger);
    const unsigned round_rows = gridDim.x * Config::kConsumers * kTileRows;
    unsigned first_row = (index * gridDim.x + blockIdx.x) * kTileRows;
    for (int left = rounds_of<Config>(work_); left > 0; --left, first_row += round_rows) {
      if (first_row >= work_.rows) {
        skip(work_.chunks);
        continue;
      }
      if constexpr (Config::kKept < kSlabs) ptx::sync_threads(1 + index, kGroupThreads);
      load(first_row);
      if constexpr (Config::kKept < kSlabs) {
        ptx::fence_for_async_reads();
        ptx::sync_threads(1 + index, kGroupThreads);
      }
      prefetch(first_row + round_rows);
      multiply();
      store(first_row);
    }
    skip((Config::kConsumers - 1 - index) * Config::kStagger);
  }

 private:
  using T = typename Config::Element;
  using Stored = projection::StoredSlab<T>;
  using Rows = projection::RowMajor<T, 8, kWidth>;
  static constexpr bool kBFloat16 = kIsSame<T, BFloat16>;
  static constexpr int kSlabs = kWidth / projection::kSlabChannels;

  FUSELINE_INLINE static void release(const Ring<Config>& position) {
    if (ptx::is_elected()) ptx::arrive(position.empty());
  }

  FUSELINE_INLINE void skip(int chunks) {
#pragma unroll 1
    for (; chunks > 0; --chunks, ring_.advance()) {
      ptx::wait_phase(ring_.full(), ring_.parity);
      release(ring_);
    }
  }

  // The first of this lane's two rows.
  FUSELINE_INLINE static unsigned row_in(unsigned first_row) {
    const unsigned thread = projection::thread_anew();
    return first_row + projection::warp_in_group(thread) * 16 + projection::lane(thread) / 4;
  }

  FUSELINE_INLINE void prefetch(unsigned first_row) const {
    if (threadIdx.x % kGroupThreads != 0 || first_row >= work_.rows) return;
    ptx::prefetch_to_l2(static_cast<const T*>(work_.input) + uint64_t{first_row} * kWidth,
                        min(work_.rows - first_row, kTileRows) * kWidth * sizeof(T));
  }

  FUSELINE_INLINE auto input(unsigned first_row) const {
    const unsigned row = row_in(first_row);
    const uint2 rows = {min(row, work_.rows - 1), min(row + 8, work_.rows - 1)};
    return projection::hold<kSlabs>(Rows(static_cast<T*>(work_.input), rows, 0));
  }

  FUSELINE_INLINE void load(unsigned first_row) {
    const auto x = input(first_row);
    const auto normalized = projection::normalize<kSlabs, true>(x, work_.epsilon, 1);
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      const auto n = normalized.slab(s);
      const auto scale = projection::Channels{work_.scale}.slab(s);
      const auto shift = projection::Channels{work_.shift}.slab(s);
      z_.set(s,
             Stored::of(projection::make_slab([&](int i) { return n[i] * scale[i] + shift[i]; })));
    }
  }

  FUSELINE_INLINE void store(unsigned first_row) const {
    const unsigned row = row_in(first_row);
    const auto x = input(first_row);
    Rows(static_cast<T*>(work_.output), {row, row + 8}, 0)
        .template store<kSlabs>({row < work_.rows, row + 8 < work_.rows}, [&](int s) {
          return projection::make_slab(
              [&](int i) { return x.slab(s)[i] + output_[s / 2][s % 2 * 16 + i]; });
        });
  }

  FUSELINE_INLINE void multiply() {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) output_[i / 32][i % 32] = 0;
    ptx::pin(output_);
    ptx::wait_phase(ring_.full(), ring_.parity);
    ptx::begin_mma();
    start_up();
    finish();
#pragma unroll 1
    for (int left = work_.chunks - 1; left > 0; --left) {
      const Ring<Config> current = ring_;
      activate();
      ring_.advance();
      ptx::wait_phase(ring_.full(), ring_.parity);
      ptx::begin_mma();
      start_down(current);
      if constexpr (Config::kKept == kSlabs && Config::kConsumers == 3) {
        ptx::commit_mma();
        ptx::wait_for_mma<0>();
        ptx::begin_mma();
      }
      start_up();
      finish();
      release(current);
    }
    activate();
    ptx::begin_mma();
    start_down(ring_);
    finish();
    release(ring_);
    ring_.advance();
  }

  FUSELINE_INLINE void start_up() {
    const uint64_t panels = ptx::swizzled_operand(ring_.chunk());
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      z_.multiply(up_, step, panels + projection::step_offset(step, ChunkLayout::kUpPanelBytes));
    }
  }

  // The weights of a are halved, and silu(2h) is h * tanh(h) + h.
  FUSELINE_INLINE void activate() {
    hidden_.set(0, Stored::of(projection::make_slab([&](int i) {
                  return fmaf(up_[i], ptx::approximate_tanh(up_[i]), up_[i]) * up_[16 + i];
                })));
    ptx::pin(hidden_.words);
  }

  FUSELINE_INLINE void start_down(const Ring<Config>& position) {
    const unsigned lines = (position.chunk() + ChunkLayout::kDownOffset) / 16;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i % 2, step = i / 2;
      const auto b = ptx::operand_in_lines<64>(lines + half * 64 * 64 / 16 + 2 * step);
      ptx::warpgroup_mma<kBFloat16>(output_[half], hidden_.words + 4 * step, b, 1);
    }
  }

  FUSELINE_INLINE void finish() {
    ptx::commit_mma();
    ptx::wait_for_mma<0>();
    ptx::pin(up_);
    ptx::pin(output_);
  }

  Ring<Config> ring_;
  const Work& work_;
  projection::Operand<T, kSlabs, Config::kKept> z_;
  projection::Operand<T, 1, 1> hidden_;
  float up_[kChunk];  // Of a, then of b.
  float output_[2][kWidth / 4];
};

// The whole kernel.
template <class Config>
FUSELINE_INLINE void run(const Work& work) {
  extern __shared__ __align__(1024) char memory[];
  const Ring<Config> ring = {{}, ptx::shared_address(memory)};
  if (threadIdx.x < Config::kSlots) {
    const Ring<Config> mine = {{int(threadIdx.x)}, ring.base};
    ptx::init_barrier(mine.full(), 1);
    ptx::init_barrier(mine.empty(), 4 * Config::kConsumers);
    ptx::publish_barriers();
  }
  __syncthreads();
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();

  const int group = __shfl_sync(~0U, threadIdx.x / kGroupThreads, 0);
  if (group == Config::kConsumers) {
    ptx::lower_registers<32>();
    if (threadIdx.x % kGroupThreads == 0) produce(ring, work);
  } else {
    ptx::raise_registers<Config::kConsumers == 2 ? 232 : 160>();
    Consumer<Config>(ring, work).run(group);
  }
}

}  // namespace fuseline::cuda::transition
