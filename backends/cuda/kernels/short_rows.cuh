// Reductions of rows too short to be cut into packs. A block's rows lie end to end in a tensor, so
// the block copies them to and from shared memory in chunks, and reduce.cuh reads them there.
#pragma once

#include "backends/cuda/kernels/chunks.cuh"
#include "backends/cuda/kernels/reduce.cuh"

namespace fuseline::cuda {

constexpr int kShortRowThreads = 128;

// A block's rows of any staged tensor must be whole chunks.
template <class Body>
__device__ __forceinline__ void reduce_short_rows(Body body, const ReduceShape& shape) {
  extern __shared__ uint4 memory[];
  const int length = shape.reduced;
  const int team_bits = __ffs(shape.team) - 1;
  const int rows = kShortRowThreads >> team_bits;
  const int64_t first_row = int64_t{blockIdx.x} * rows;
  const int places = min(shape.kept - first_row, int64_t{rows}) * length;
  const int own = (threadIdx.x >> team_bits) * length;

  char* unused = reinterpret_cast<char*>(memory);
  const auto allot = [&]<class S>(S* /*tensor*/, S*& row) {
    row = reinterpret_cast<S*>(unused) + own;
    unused += rows * length * sizeof(S);
  };
  body.for_each_staged_source(allot);
  body.for_each_staged_result(allot);

  const auto for_each_chunk = [&](int element_bytes, auto copy) {
    const int bytes = places * element_bytes;
#pragma unroll 1
    for (int at = threadIdx.x * kChunkBytes; at < bytes; at += kShortRowThreads * kChunkBytes) {
      copy(at, min(bytes - at, kChunkBytes));
    }
  };
  body.for_each_staged_source([&]<class S>(const S* tensor, const S* row) {
    auto* staged = reinterpret_cast<char*>(const_cast<S*>(row - own));
    const auto* from = reinterpret_cast<const char*>(tensor + first_row * length);
    for_each_chunk(sizeof(S),
                   [&](int at, int size) { start_reading_chunk(staged + at, from + at, size); });
  });
  ptx::wait_for_copies();
  __syncthreads();

  Reduction(body, shape).run();

  __syncthreads();
  body.for_each_staged_result([&]<class S>(S* tensor, const S* row) {
    const auto* staged = reinterpret_cast<const char*>(row - own);
    auto* to = reinterpret_cast<char*>(tensor + first_row * length);
    for_each_chunk(sizeof(S), [&](int at, int size) { write_chunk(to + at, staged + at, size); });
  });
}

}  // namespace fuseline::cuda
