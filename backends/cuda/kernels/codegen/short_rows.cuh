// Reductions of rows too short to be cut into packs. A block's rows lie end to end in a tensor, so
// the block copies them to and from shared memory in chunks, with a barrier after the first copy
// and before the second. In between, a team of neighbouring lanes takes each row into registers,
// and makes the body's passes over it as in reduce.cuh.
#pragma once

#include "backends/cuda/kernels/chunks.cuh"
#include "backends/cuda/kernels/codegen/accumulators.cuh"
#include "backends/cuda/kernels/codegen/team.cuh"

namespace fuseline::cuda {

constexpr int kShortRowThreads = 128;

struct ShortRowShape {
  int64_t rows;
  int length;
  int team;    // A power of two, of at most a warp.
  int rounds;  // The rows that a team takes, one after another.
};

// A member takes every `team`th index, and at most Body::kUnroll, which is a power of two.
template <class Body>
class ShortRow {
 public:
  // A team past the end works on whatever shared memory holds, and nothing copies that out.
  __device__ ShortRow(const Body& body, const ShortRowShape& shape, int64_t row)
      : body_(body), shape_(shape), is_active_(row < shape.rows), kept_(is_active_ ? row : 0) {}

  template <int kPass = 0>
  __device__ __forceinline__ void run() {
    body_.template settle<kPass>(kept_, shape_.length, accumulators_, row_);
    if constexpr (kPass == Body::kPasses) {
      if (is_active_ && member() == 0) body_.finish(kept_, row_);
    } else {
      for_each_element([&](int index, typename Body::Loaded& loaded) {
        if constexpr (kPass == 0) body_.load(kept_, index, loaded);
        typename Body::Repeated repeated;
        body_.load(kept_, index, repeated);
        body_.template visit<kPass>(kept_, index, loaded, repeated, row_, accumulators_);
      });
      Body::template pair_accumulators<kPass>(
          accumulators_, accumulators_,
          [&](auto& accumulator, auto&) { merge_lanes(accumulator, 1, shape_.team); });
      run<kPass + 1>();
    }
  }

 private:
  __device__ int member() const { return threadIdx.x & (shape_.team - 1); }

  // Members have a number of indices in common, and some have one more. Each binary digit of that
  // number is a run without branches, so an open length costs a few tests, not one for each index.
  template <class Use>
  __device__ __forceinline__ void for_each_element(Use use) {
    const int common = max(shape_.length - 1, 0) >> (__ffs(shape_.team) - 1);
    // Indices that one pass kept for the next would take as many registers as their values.
    const int step = Body::kFixedRow ? shape_.team : ptx::opaque(shape_.team);
    int index = member();
    take_runs<Body::kUnroll / 2>(common, index, step, use);
    if (index < shape_.length) use(index, loaded_[0]);
  }

  template <int kRun, class Use>
  __device__ __forceinline__ void take_runs(int count, int& index, int step, Use use) {
    if ((count & kRun) != 0) {
#pragma unroll
      for (int i = 0; i < kRun; ++i, index += step) use(index, loaded_[kRun + i]);
    }
    if constexpr (kRun > 1) take_runs<kRun / 2>(count, index, step, use);
  }

  const Body& body_;
  const ShortRowShape shape_;
  const bool is_active_;
  const int64_t kept_;
  typename Body::Loaded loaded_[Body::kUnroll];
  typename Body::Accumulators accumulators_;
  typename Body::Row row_;
};

// The thread's row among those of a round. A warp's teams meet in the fewest banks if the distance
// from one to the next is an odd multiple of a team, so up to all of the block's warps take turns.
__device__ __forceinline__ int row_in_round(const ShortRowShape& shape) {
  const int team_bits = __ffs(shape.team) - 1;
  const int even_bits = __ffs(shape.length | shape.team) - 1;
  const int turns = min(shape.team >> even_bits, kShortRowThreads / kWarpThreads);
  const int warp = threadIdx.x / kWarpThreads;
  const int turn = warp & (turns - 1);
  const int team_in_warp = threadIdx.x % kWarpThreads >> team_bits;
  return ((warp - turn) * kWarpThreads >> team_bits) + team_in_warp * turns + turn;
}

// A block's rows of any staged tensor must be whole chunks.
template <class Body>
__device__ __forceinline__ void reduce_short_rows(Body body, const ShortRowShape& shape) {
  extern __shared__ uint4 memory[];
  const int length = shape.length;
  const int teams = kShortRowThreads >> (__ffs(shape.team) - 1);
  const int rows = teams * shape.rounds;
  const int64_t first_row = int64_t{blockIdx.x} * rows;
  const int elements = min(shape.rows - first_row, int64_t{rows}) * length;

  const auto for_each_staged = [](Body& of, auto use) {
    of.for_each_staged_source(use);
    of.for_each_staged_result(use);
  };
  char* unused = reinterpret_cast<char*>(memory);
  for_each_staged(body, [&]<class S>(S* /*tensor*/, S*& row) {
    row = reinterpret_cast<S*>(unused);
    unused += rows * length * sizeof(S);
  });

  const auto for_each_chunk = [&](int element_bytes, auto copy) {
    const int bytes = elements * element_bytes;
#pragma unroll 1
    for (int at = threadIdx.x * kChunkBytes; at < bytes; at += kShortRowThreads * kChunkBytes) {
      copy(at, min(bytes - at, kChunkBytes));
    }
  };
  body.for_each_staged_source([&]<class S>(const S* tensor, const S* row) {
    auto* staged = reinterpret_cast<char*>(const_cast<S*>(row));
    const auto* from = reinterpret_cast<const char*>(tensor + first_row * length);
    for_each_chunk(sizeof(S),
                   [&](int at, int size) { start_reading_chunk(staged + at, from + at, size); });
  });
  ptx::wait_for_copies();
  __syncthreads();

#pragma unroll 1
  for (int round = 0; round < shape.rounds; ++round) {
    const int own = round * teams + row_in_round(shape);
    Body own_body = body;
    for_each_staged(own_body, [&](auto* /*tensor*/, auto*& row) { row += own * length; });
    ShortRow(own_body, shape, first_row + own).run();
  }

  __syncthreads();
  body.for_each_staged_result([&]<class S>(S* tensor, const S* row) {
    const auto* staged = reinterpret_cast<const char*>(row);
    auto* to = reinterpret_cast<char*>(tensor + first_row * length);
    for_each_chunk(sizeof(S), [&](int at, int size) { write_chunk(to + at, staged + at, size); });
  });
}

}  // namespace fuseline::cuda
