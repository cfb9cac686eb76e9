// Computes live weights and lays them out for the kernels that read them; see weights/packer.h.
//
// Warps.  Each takes one line of one job, and its lanes take the line's elements in turn. What is
//         the same along a line, such as its largest element, the whole warp computes first.
//         There are no barriers, and no warp reads what another writes.
#pragma once

#include "backends/cuda/kernels/simple.cuh"

namespace fuseline::cuda::packing {

struct Summed {
  static __device__ float start() { return 0; }
  template <class T>
  static __device__ __forceinline__ T combine(T a, T b) {
    return a + b;
  }
};

struct Largest {
  static __device__ float start() { return __uint_as_float(0xFF800000); }  // Minus infinity.
  template <class T>
  static __device__ __forceinline__ T combine(T a, T b) {
    return scalar::maximum(a, b);
  }
};

// Combines `term(k)` for k below kCount. If all lanes ask for the same total, they share the work.
template <class Kind, int kCount, bool kUniform, class Term>
__device__ __forceinline__ auto total(Term term) {
  constexpr int kStep = kUniform ? kWarpThreads : 1;
  decltype(term(0)) value = Kind::start();
#pragma unroll(kUniform ? 16 : 1)
  for (int first = 0; first < kCount; first += kStep) {
    const unsigned k = first + threadIdx.x % kStep;
    if (kCount % kStep == 0 || k < kCount) value = Kind::combine(value, term(k));
  }
#pragma unroll
  for (int distance = kStep / 2; distance > 0; distance /= 2) {
    value = Kind::combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

// Places kPlaces elements of a line, of which the first kLength come from `element` if the line
// `exists`. The others are zero.
template <class T, int kPlaces, int kLength, bool kSwizzled, class Element>
__device__ __forceinline__ void place_line(void* to, int line_offset, const int* offsets,
                                           bool exists, Element element) {
  constexpr int kMostRounds = (kPlaces + kWarpThreads - 1) / kWarpThreads;
  constexpr int kRounds = kMostRounds < 8 ? kMostRounds : 8;
#pragma unroll 1
  for (unsigned first = threadIdx.x % kWarpThreads; first < kPlaces;
       first += kRounds * kWarpThreads) {
    // All is loaded before any of it is stored, so that the loads overlap.
    Compute<T> values[kRounds];
    int places[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const unsigned k = first + round * kWarpThreads;
      values[round] = element(min(k, kLength - 1U));
      places[round] = line_offset + offsets[min(k, kPlaces - 1U)];
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const unsigned k = first + round * kWarpThreads;
      const int place = kSwizzled ? places[round] ^ (places[round] >> 3 & 0x38) : places[round];
      if (k < kPlaces) {
        static_cast<T*>(to)[place] = narrow<T>(exists && k < kLength ? values[round] : 0);
      }
    }
  }
}

// By the whole grid.
__device__ __forceinline__ void fill(uint4* to, int64_t count, uint32_t pattern) {
#pragma unroll 1
  for (int64_t i = thread_in_grid(); i < count; i += int64_t{gridDim.x} * blockDim.x) {
    to[i] = {pattern, pattern, pattern, pattern};
  }
}

template <int kCount>
struct Pointers {
  void* at[kCount];
};

// Hands the kernel's warps to the jobs, in order.
class Dealer {
 public:
  __device__ explicit Dealer(void* const* pointers) : pointers_(pointers) {}

  // kCount jobs that differ only in their pointers.
  template <class Job, int kCount>
  __device__ __forceinline__ void deal() {
    if (warp_ < kCount * Job::kLines) {
      Job{pointers_ + warp_ / Job::kLines * Job::kPointers}.pack(warp_ % Job::kLines);
    }
    warp_ -= kCount * Job::kLines;  // A warp that has had its job wraps round, past all others.
    pointers_ += kCount * Job::kPointers;
  }

 private:
  void* const* pointers_;
  unsigned warp_ = thread_in_grid() / kWarpThreads;
};

}  // namespace fuseline::cuda::packing
