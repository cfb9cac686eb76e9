// What the declarations of a window fusion's kernel need.
#pragma once

#include "backends/cuda/kernels/codegen/pack.cuh"
#include "backends/cuda/kernels/simple.cuh"

namespace fuseline::cuda {

// Neighbouring elements, which move in as few packs as they can.
template <class S, int kCount>
struct Run {
  static constexpr int kPerPack = kCount * sizeof(S) <= 16 ? kCount : 16 / sizeof(S);
  static constexpr int kPacks = kCount / kPerPack;

  Pack<S, kPerPack> packs[kPacks];

  __device__ __forceinline__ Compute<S> operator[](int i) const {
    return packs[i / kPerPack][i % kPerPack];
  }

  __device__ __forceinline__ void load(const S* from) {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) packs[p] = load_pack<kPerPack>(from + p * kPerPack);
  }

  static __device__ __forceinline__ void store(S* to, const Compute<S> (&values)[kCount]) {
#pragma unroll
    for (int first = 0; first < kCount; first += kPerPack) {
      Pack<S, kPerPack> pack = {};
#pragma unroll
      for (int i = 0; i < kPerPack; ++i) {
        const Compute<S>* pair = values + first + i / 2 * 2;
        if constexpr (kIsSame<S, Half> && kPerPack > 1) {
          pack.words[i / 2] = ptx::pack_half(pair[0], pair[1]);
        } else if constexpr (kIsSame<S, BFloat16> && kPerPack > 1) {
          pack.words[i / 2] = ptx::pack_bfloat16(pair[0], pair[1]);
        } else {
          pack.set(i, values[first + i]);
        }
      }
      store_pack(to + first, pack);
    }
  }
};

// What channelwise.cuh makes of a window.
enum class Channelwise { kWeightedSum, kMaximum, kMean, kPaddedMean };

}  // namespace fuseline::cuda
