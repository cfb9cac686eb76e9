// The loop kernel: a generated body at each index of a flat index space.
//
// A thread takes Body::kUnroll packs of Body::kLanes neighbouring indices, and issues all of their
// loads before it computes any. Warps have no roles, and there are no barriers.
//
// A block takes a run of indices. Where an operand is contiguous along another axis than the
// results are, it takes a tile instead, kTileRows along that axis by kTilePacks * kUnroll packs
// along the last, so that it uses the whole of each sector that it reads and writes.
#pragma once

#include "backends/cuda/kernels/codegen/pack.cuh"

namespace fuseline::cuda {

constexpr int kLoopThreads = 256;
constexpr int kTilePacks = 8;
constexpr int kTileRows = kLoopThreads / kTilePacks;

// Visits the packs that start `step` apart from `first`, and less than `count` indices past it.
template <class Body>
__device__ __forceinline__ void visit_elements(const Body& body, int64_t first, int step,
                                               int64_t count) {
  typename Body::Loaded loaded[Body::kUnroll];
#pragma unroll
  for (int u = 0; u < Body::kUnroll; ++u) {
    if (u * step < count) body.load(first + u * step, loaded[u]);
  }
#pragma unroll
  for (int u = 0; u < Body::kUnroll; ++u) {
    if (u * step < count) body.visit(first + u * step, loaded[u]);
  }
}

template <class Body>
__device__ __forceinline__ void run_loop(const Body& body, int64_t points) {
  constexpr int kStep = kLoopThreads * Body::kLanes;
  const int64_t first = int64_t{blockIdx.x} * (kStep * Body::kUnroll) + threadIdx.x * Body::kLanes;
  visit_elements(body, first, kStep, points - first);
}

// The index space is [outer, rows, middle, columns].
template <class Body>
__device__ __forceinline__ void run_tiled_loop(const Body& body, int64_t rows, int64_t middle,
                                               int64_t columns) {
  constexpr int kStep = kTilePacks * Body::kLanes;
  uint32_t block = blockIdx.x;
  const auto next_digit = [&](uint32_t base) -> int64_t {
    const uint32_t digit = block % base;
    block /= base;
    return digit;
  };
  const int64_t tile_column =
      next_digit((columns + kStep * Body::kUnroll - 1) / (kStep * Body::kUnroll));
  const int64_t between = next_digit(middle);
  const int64_t tile_row = next_digit((rows + kTileRows - 1) / kTileRows);

  const int64_t row = tile_row * kTileRows + threadIdx.x / kTilePacks;
  const int64_t column =
      tile_column * (kStep * Body::kUnroll) + threadIdx.x % kTilePacks * Body::kLanes;
  if (row >= rows) return;
  const int64_t first = ((block * rows + row) * middle + between) * columns + column;
  visit_elements(body, first, kStep, columns - column);
}

}  // namespace fuseline::cuda
