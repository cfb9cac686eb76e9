// Element types on the device. A value is stored as `S` and computed as `Compute<S>`, which is
// float for the 16-bit reals and `S` for the rest.
#pragma once

#include "backends/cuda/kernels/ptx.cuh"

namespace fuseline::cuda {

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class A, class B>
constexpr bool kIsSame = false;
template <class A>
constexpr bool kIsSame<A, A> = true;

template <class T>
constexpr bool kIsFloating = kIsSame<T, float> || kIsSame<T, double>;

template <class S>
__device__ __forceinline__ S widen(S stored) {
  return stored;
}

__device__ __forceinline__ float widen(Half stored) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(stored.bits));
  return value;
}

__device__ __forceinline__ float widen(BFloat16 stored) {
  return __uint_as_float(uint32_t{stored.bits} << 16);
}

template <class S>
using Compute = decltype(widen(S{}));

// Rounds to nearest even.
template <class S>
__device__ __forceinline__ S narrow(Compute<S> value) {
  S stored;
  if constexpr (kIsSame<S, Half>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored.bits) : "f"(value));
  } else if constexpr (kIsSame<S, BFloat16>) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(stored.bits) : "f"(value));
  } else {
    stored = value;
  }
  return stored;
}

// Rounds two floats to a 16-bit type, into one word with `low` in its low half.
template <class S>
__device__ __forceinline__ unsigned pack_pair(float low, float high) {
  return kIsSame<S, Half> ? ptx::pack_half(low, high) : ptx::pack_bfloat16(low, high);
}

// The range of an integer type or of bool.
template <class T>
constexpr T kHighest = T(T(-1) > T(0) ? ~0ULL : ~0ULL >> (65 - 8 * sizeof(T)));
template <class T>
constexpr T kLowest = T(-1) > T(0) ? T(0) : T(-1 - kHighest<T>);

// The Cast op, from any compute type to the compute type of `S`.
template <class S, class From>
__device__ __forceinline__ Compute<S> cast(From value) {
  using To = Compute<S>;
  if constexpr (kIsFloating<To>) {
    return widen(narrow<S>(static_cast<To>(value)));
  } else if constexpr (kIsFloating<From> && !kIsSame<To, bool>) {
    if (value != value) return 0;
    if (value <= static_cast<From>(kLowest<To>)) return kLowest<To>;
    return value >= static_cast<From>(kHighest<To>) ? kHighest<To> : static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace fuseline::cuda
