// Reductions of rows too short to be cut into packs. A block's rows lie end to end in a tensor, so
// the block copies them to and from shared memory in packs, and reduce.cuh reads them there.
#pragma once

#include "backends/cuda/kernels/reduce.cuh"

namespace fuseline::cuda {

constexpr int kShortRowThreads = 128;
constexpr int kRunPackBytes = 16;

template <class S>
__device__ __forceinline__ void start_reading_run(const S* tensor, const S* buffer, int count) {
  const int bytes = count * sizeof(S);
  for (int at = threadIdx.x * kRunPackBytes; at < bytes; at += kShortRowThreads * kRunPackBytes) {
    ptx::start_copy(ptx::shared_address(buffer) + at, reinterpret_cast<const char*>(tensor) + at,
                    min(bytes - at, kRunPackBytes));
  }
}

template <class S>
__device__ __forceinline__ void write_run(S* tensor, const S* buffer, int count) {
  constexpr int kLanes = kRunPackBytes / sizeof(S);
  for (int at = threadIdx.x * kLanes; at + kLanes <= count; at += kShortRowThreads * kLanes) {
    store_pack(tensor + at, load_pack<kLanes>(buffer + at));
  }
  const int rest = (count & -kLanes) + threadIdx.x;
  if (rest < count) store_pack(tensor + rest, load_pack<1>(buffer + rest));
}

// A block's rows of any staged tensor must be whole packs.
template <class Body>
__device__ __forceinline__ void reduce_short_rows(Body body, const ReduceShape& shape) {
  extern __shared__ uint4 memory[];
  const int length = shape.reduced;
  const int team_bits = __ffs(shape.team) - 1;
  const int rows = kShortRowThreads >> team_bits;
  const int64_t first_row = int64_t{blockIdx.x} * rows;
  const int count = min(shape.kept - first_row, int64_t{rows}) * length;
  const int own = (threadIdx.x >> team_bits) * length;

  char* unused = reinterpret_cast<char*>(memory);
  const auto allot = [&]<class S>(S* /*tensor*/, S*& row) {
    row = reinterpret_cast<S*>(unused) + own;
    unused += rows * length * sizeof(S);
  };
  body.for_each_staged_source(allot);
  body.for_each_staged_result(allot);

  body.for_each_staged_source([&](auto* tensor, auto* row) {
    start_reading_run(tensor + first_row * length, row - own, count);
  });
  ptx::wait_for_copies();
  __syncthreads();
  Reduction<Body>(body, shape).run();
  __syncthreads();
  body.for_each_staged_result(
      [&](auto* tensor, auto* row) { write_run(tensor + first_row * length, row - own, count); });
}

}  // namespace fuseline::cuda
