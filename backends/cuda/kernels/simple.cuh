// What the plain kernels share; see simple_kernel.h. Their pointers are never __restrict__, which
// would let the compiler move a load ahead of `take_turn`.
#pragma once

#include "backends/cuda/kernels/approximate.cuh"
#include "backends/cuda/kernels/element.cuh"
#include "backends/cuda/kernels/ptx.cuh"
#include "ops/scalar_functions.h"

namespace fuseline::cuda {

constexpr int kWarpThreads = 32;
constexpr unsigned kWholeWarp = ~0U;

// Lets the next kernel be launched, and waits until the earlier ones have finished.
__device__ __forceinline__ void take_turn() {
#if __CUDA_ARCH__ >= 900
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();
#endif
}

__device__ __forceinline__ int64_t thread_in_grid() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

// What elements stored as `S` are added up in. Integers wrap.
template <class S>
using SumOf = decltype(scalar::wrapping(Compute<S>{}));

// Kahan's sum, whose error does not grow with the number of terms.
template <class T>
struct CompensatedSum {
  T value = 0;
  T lost = 0;

  __device__ __forceinline__ void add(T term) {
    const T before = value;
    term += lost;
    value += term;
    if constexpr (kIsFloating<T>) lost = isfinite(value) ? term - (value - before) : 0;
  }
};

// So many terms may be added up plainly.
constexpr int kPlainTerms = 1024;

// term(first) + term(first + step) + ..., for the indices below `count`.
template <class Sum, int kUnroll, class Index, class Term>
__device__ __forceinline__ Sum sum_terms(int first, int step, Index count, Term term) {
  CompensatedSum<Sum> total;
#pragma unroll 1
  for (Index k = first; k < count;) {
    const Index end = k + min(count - k, static_cast<Index>(kPlainTerms * step));
    Sum run = 0;
#pragma unroll kUnroll
    for (; k < end; k += step) run += term(k);
    total.add(run);
  }
  return total.value;
}

// The sum over each run of `lanes` threads, a power of two. The whole warp calls it.
template <class T>
__device__ __forceinline__ T sum_over_lanes(T value, int lanes) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  }
  return value;
}

// The sum of this lane's value and those before it in such a run.
template <class T>
__device__ __forceinline__ T scan_over_lanes(T value, int lanes) {
  const int lane = threadIdx.x & (lanes - 1);
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    if (distance >= lanes) break;
    const T earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane >= distance) value += earlier;
  }
  return value;
}

struct OffsetPair {
  int64_t first = 0;
  int64_t second = 0;
};

// An index space, and where each of its points lies in two tensors.
template <int kCapacity>
struct PairedAxes {
  int64_t count;  // At least 1.
  struct {
    int64_t extent;
    OffsetPair stride;
  } axes[kCapacity];  // Innermost first.

  __device__ __forceinline__ OffsetPair at(int64_t index) const {
    OffsetPair offset;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const int64_t outer = i + 1 < count ? index / axes[i].extent : 0;
      const int64_t position = index - outer * axes[i].extent;
      offset.first += position * axes[i].stride.first;
      offset.second += position * axes[i].stride.second;
      index = outer;
    }
    return offset;
  }
};

// One spatial axis of a convolution or a pool; see ops/window.h.
struct Window {
  int64_t size;
  int64_t stride;
  int64_t dilation;
  int64_t pad_before;
};

}  // namespace fuseline::cuda
