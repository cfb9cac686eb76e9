// The accumulators of reductions. Each starts empty, takes values with `add`, and takes another
// accumulator with `merge`. Their sizes are whole words, so that they can be shuffled.
#pragma once

#include "backends/cuda/kernels/element.cuh"
#include "backends/cuda/kernels/ptx.cuh"
#include "ops/scalar_functions.h"

namespace fuseline::cuda {

template <class T>
struct Sum {
  T value = 0;

  __device__ void add(T x) { value = scalar::add(value, x); }
  __device__ void merge(const Sum& other) { add(other.value); }
  __device__ T mean(int64_t count) const { return scalar::div(value, static_cast<T>(count)); }
};

template <class T>
struct Product {
  T value = 1;

  __device__ void add(T x) { value = scalar::mul(value, x); }
  __device__ void merge(const Product& other) { add(other.value); }
};

template <class T, bool kLargest>
struct alignas(sizeof(T) < 4 ? 4 : sizeof(T)) Extremum {
  T value = bound();

  static __device__ T bound() {
    if constexpr (kIsFloating<T>) {
      return __uint_as_float(kLargest ? 0xff800000U : 0x7f800000U);
    } else {
      return kLargest ? kLowest<T> : kHighest<T>;
    }
  }
  __device__ void add(T x) {
    if constexpr (kIsSame<T, float>) {
      value = kLargest ? ptx::maximum(value, x) : ptx::minimum(value, x);
    } else {
      value = kLargest ? scalar::maximum(value, x) : scalar::minimum(value, x);
    }
  }
  __device__ void merge(const Extremum& other) { add(other.value); }
};

template <class T>
using Minimum = Extremum<T, false>;
template <class T>
using Maximum = Extremum<T, true>;

// Welford's count, mean and sum of squared deviations. The mean is kept as an offset from the first
// value, so that a large one does not swallow its small updates. That origin also sums the values
// that are not finite, since the offset from an infinity is NaN.
template <class T>
struct Moments {
  T count = 0;
  T origin = 0;
  T offset = 0;
  T squares = 0;

  static __device__ float ratio(float a, float b) { return a * ptx::approximate_reciprocal(b); }
  static __device__ double ratio(double a, double b) { return a / b; }

  __device__ void add(T x) {
    if (count == 0 || !isfinite(x)) origin += x;
    count += 1;
    const T shifted = x - origin;
    const T deviation = shifted - offset;
    offset += ratio(deviation, count);
    squares += deviation * (shifted - offset);
  }

  __device__ void merge(const Moments& other) {
    if (other.count == 0) return;
    if (count == 0) {
      *this = other;
      return;
    }
    const T distance = (other.origin - origin) + (other.offset - offset);
    const T share = ratio(other.count, count + other.count);
    offset += distance * share;
    squares += other.squares + distance * (distance * (count * share));
    count += other.count;
    if (!isfinite(other.origin)) origin += other.origin;
  }

  // Both are NaN over no values.
  __device__ T mean(int64_t terms) const {
    if (terms == 0) return variance(terms);
    return isfinite(origin) ? origin + offset : origin;
  }
  __device__ T variance(int64_t terms) const { return squares / static_cast<T>(terms); }
};

}  // namespace fuseline::cuda
