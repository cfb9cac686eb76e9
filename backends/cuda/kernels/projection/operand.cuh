// The left operands and the sums of the projection kernel's matmuls.
#pragma once

#include "backends/cuda/kernels/projection/shared_memory.cuh"

namespace fuseline::cuda::projection {

// The left operand of matmuls. Its first `kKept` slabs are in registers, four words for each step
// of 16 channels. Any others are parked in shared memory, in panels like those of the weights.
template <class T, int kSlabs, int kKept>
struct Operand {
  static constexpr int kPanelBytes = kTileRows * kLineBytes;
  unsigned words[kKept > 0 ? 8 * kKept : 1];
  ptx::SharedAddress parked;

  FUSELINE_INLINE void set(int s, const StoredSlab<T>& slab) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned step[] = {slab.words[0][2 * half], slab.words[1][2 * half],
                               slab.words[0][2 * half + 1], slab.words[1][2 * half + 1]};
      if (kKept == kSlabs || s < kKept) {
#pragma unroll
        for (int w = 0; w < 4; ++w) words[8 * s + 4 * half + w] = step[w];
      } else {
        const int row = warp_in_group() * kWarpRows + lane() % 16;
        const int piece = (s - kKept) % 2 * 4 + 2 * half + lane() / 16;
        ptx::store_matrices(
            parked + (s - kKept) / 2 * kPanelBytes + row * kLineBytes + (piece ^ row % 8) * 16,
            step);
      }
    }
  }

  // Parked and kept slabs take turns, and the stores of the first kind hold back later loads, of
  // which the compiler would otherwise start more than there are registers for.
  template <class Slabs>
  FUSELINE_INLINE void set_at_once(Slabs slabs) {
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      const int next = kKept == kSlabs ? s : s % 2 == 0 ? s / 2 : kSlabs - 1 - s / 2;
      set(next, StoredSlab<T>::of(slabs(next)));
      if (kKept < kSlabs && s % 4 == 3) __syncwarp();
    }
  }

  // Sets every slab in a loop, which keeps the compiler from having more than a part in hand. The
  // source must not be held.
  template <class Slabs>
  FUSELINE_INLINE void set_in_parts(Slabs slabs) {
    constexpr int kParts = (kSlabs + kRoundedAtOnce - 1) / kRoundedAtOnce;
    constexpr int kPart = (kSlabs + kParts - 1) / kParts;
#pragma unroll
    for (unsigned& word : words) word = 0;  // Else they would be live from the kernel's start.
#pragma unroll 1
    for (int first = 0; first < kSlabs; first += kPart) {
      StoredSlab<T> part[kPart];
#pragma unroll
      for (int i = 0; i < kPart; ++i) {
        part[i] = StoredSlab<T>::of(slabs(min(first + i, kSlabs - 1)));
      }
#pragma unroll
      for (int s = 0; s < kSlabs; ++s) {
        if (s - s % kPart == first) set(s, part[s % kPart]);
      }
    }
  }

  // Sets every slab, for an operand that parks none.
  template <class Slabs>
  FUSELINE_INLINE void fill(Slabs slabs) {
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) set(s, StoredSlab<T>::of(slabs(s)));
#pragma unroll
    for (unsigned& word : words) word = ptx::opaque(word);  // Rounded before the next turn.
  }
};

template <int kSlabs>
struct Accumulator {
  float sums[16 * kSlabs];

  // Sets `kCount` slabs, from slab `first` on.
  template <int kCount = kSlabs, class Source>
  FUSELINE_INLINE void start(const Source& source, int first = 0) {
#pragma unroll
    for (int s = 0; s < kCount; ++s) {
      const auto values = source.slab(s);
#pragma unroll
      for (int i = 0; i < 16; ++i) sums[16 * (first + s) + i] = values[i];
    }
  }

  FUSELINE_INLINE Slab slab(int s) const {
    return make_slab([&](int i) { return sums[16 * s + i]; });
  }
};

}  // namespace fuseline::cuda::projection
