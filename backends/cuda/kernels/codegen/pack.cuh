// What generated bodies read, write and index with.
#pragma once

#include "backends/cuda/kernels/element.cuh"
#include "backends/cuda/kernels/ptx.cuh"

namespace fuseline::cuda {

template <int kBytes>
__device__ auto unsigned_of_size() {
  if constexpr (kBytes == 1) return uint8_t{};
  if constexpr (kBytes == 2) return uint16_t{};
  if constexpr (kBytes == 4) return uint32_t{};
  if constexpr (kBytes == 8) return uint64_t{};
}

template <int kBytes>
using Unsigned = decltype(unsigned_of_size<kBytes>());

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Neighbouring elements that move in one access of up to 16 bytes. Narrow ones share registers.
template <class S, int kCount>
struct alignas(kCount * sizeof(S)) Pack {
  static constexpr int kBytes = kCount * sizeof(S);
  using Bits = Unsigned<sizeof(S)>;
  using Word = Unsigned<(sizeof(S) >= 4 ? sizeof(S) : (kBytes < 4 ? kBytes : 4))>;
  static constexpr int kPerWord = sizeof(Word) / sizeof(S);

  Word words[kCount / kPerWord];

  __device__ __forceinline__ Compute<S> operator[](int i) const {
    const auto bits = static_cast<Bits>(words[i / kPerWord] >> shift(i));
    if constexpr (kIsSame<S, bool>) {
      return bits != 0;
    } else {
      return widen(bit_cast<S>(bits));
    }
  }

  // The element must still be zero.
  __device__ __forceinline__ void set(int i, Compute<S> value) {
    set_bits(i, bit_cast<Bits>(narrow<S>(value)));
  }
  __device__ __forceinline__ void set_bits(int i, Bits bits) {
    words[i / kPerWord] |= static_cast<Word>(bits) << shift(i);
  }

  static __device__ __forceinline__ int shift(int i) { return i % kPerWord * 8 * sizeof(S); }
};

template <int kCount, class S>
__device__ __forceinline__ Pack<S, kCount> load_pack(const S* from) {
  return *reinterpret_cast<const Pack<S, kCount>*>(from);
}

template <int kCount, class S>
__device__ __forceinline__ Pack<S, kCount> gather_pack(const S* from, int64_t stride) {
  Pack<S, kCount> pack = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) pack.set_bits(i, load_pack<1>(from + i * stride).words[0]);
  return pack;
}

// A pack that starts at any element. One of 16-bit elements is cut from the words that hold it.
template <int kCount, class S>
__device__ __forceinline__ Pack<S, kCount> load_unaligned_pack(const S* from) {
  if constexpr (sizeof(S) != 2 || kCount == 1) {
    return gather_pack<kCount>(from, 1);
  } else {
    constexpr int kWords = kCount / 2;
    const int before = reinterpret_cast<uint64_t>(from) / 2 % 2;
    uint32_t words[kWords + 1];
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = load_pack<2>(from - before + 2 * i).words[0];
    words[kWords] = before != 0 ? load_pack<1>(from + kCount - 1).words[0] : 0;
    Pack<S, kCount> pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      pack.words[i] = __funnelshift_r(words[i], words[i + 1], 16 * before);
    }
    return pack;
  }
}

// sm_90. Has L2 fetch `count` elements, but for any at either end that share 16 bytes with others.
template <class S>
__device__ __forceinline__ void prefetch_run(const S* from, int count) {
  const int skipped = -reinterpret_cast<uint64_t>(from) % 16;
  const int bytes = (count * static_cast<int>(sizeof(S)) - skipped) & -16;
  if (bytes > 0) ptx::prefetch_to_l2(reinterpret_cast<const char*>(from) + skipped, bytes);
}

template <class S, int kCount>
__device__ __forceinline__ void store_pack(S* to, const Pack<S, kCount>& pack) {
  *reinterpret_cast<Pack<S, kCount>*>(to) = pack;
}

// `index` over a run-time size, which the host has turned into a multiplier and a shift.
__device__ __forceinline__ int64_t divide_index(int64_t index, int64_t multiplier, int64_t shift) {
  return (__umul64hi(index, multiplier) + index) >> static_cast<int>(shift);
}

// A run-time size to divide by; see plan/divisor.h.
struct Divisor {
  int64_t value;
  int64_t multiplier;
  int64_t shift;

  // Divides `index`, which is not negative, and returns the remainder.
  __device__ __forceinline__ int64_t split_off(int64_t& index) const {
    const int64_t whole = index;
    index = divide_index(index, multiplier, shift);
    return whole - index * value;
  }

  // The same in fewer instructions, where both numbers are below 2^31.
  __device__ __forceinline__ unsigned split_off(unsigned& index) const {
    const unsigned whole = index;
    const auto short_multiplier = static_cast<unsigned>((multiplier - 1ULL) >> 32) + 1;
    index = (__umulhi(index, short_multiplier) + index) >> static_cast<int>(shift);
    return whole - index * static_cast<unsigned>(value);
  }
};

}  // namespace fuseline::cuda
