// One step of an LSTM or a GRU at a large batch, with the matmul of its state in the same kernel.
//
// Tiles.     A block takes kRows sequences and kTileUnits units, whose gates are its columns.
//            The grid is [runs of units, runs of sequences, directions].
// Warps.     All copy and all multiply; see tile_sums.cuh. Each thread then runs step.cuh for one
//            unit of several sequences, whose other operands it has loaded beforehand.
// Barriers.  After those of the products, one as the sums pass through shared memory.
//
// Left open: what tile_sums.cuh leaves open. Element is the Config's Operand, and kDepth its
// kHidden.
#pragma once

#include "backends/cuda/kernels/recurrent/step.cuh"
#include "backends/cuda/kernels/tile_sums.cuh"

namespace fuseline::cuda::recurrent {

constexpr int kTileUnits = kColumns / 4;
// The weights of these steps of the depth are fetched while the launch before this one ends.
constexpr int kEarlySteps = kSteps < kStages ? kSteps : kStages;

template <int kGateCount>
struct StateCopier {
  const Element* states;   // From the tile's first row on,
  const Element* weights;  // and from its first unit in the first gate.
  int rows;

  __device__ __forceinline__ void start(int step, ptx::SharedAddress stage) const {
    copy<true>(step, stage, step >= kEarlySteps);
  }

  template <bool kCopiesStates>
  __device__ __forceinline__ void copy(int step, ptx::SharedAddress stage,
                                       bool copies_weights) const {
    const unsigned chunk = threadIdx.x % kChunks;
    const int k = (step * kLineBytes + chunk * kChunkBytes) / int{sizeof(Element)};
    const bool exists = kDepthBytes % kLineBytes == 0 || k < kDepth;
    const ptx::SharedAddress to = stage + swizzled_chunk(copied_line(0), chunk);
#pragma unroll
    for (int turn = 0; kCopiesStates && turn < kRows / kLinesPerTurn; ++turn) {
      ptx::start_copy_or_zeros<kChunkBytes, false>(to + turn * kLinesPerTurn * kLineBytes,
                                                   states + copied_line(turn) * kDepth + k,
                                                   exists && copied_line(turn) < rows);
    }
    if (!copies_weights) return;
#pragma unroll
    for (int turn = 0; turn < kColumns / kLinesPerTurn; ++turn) {
      const int gate = copied_line(turn) / kTileUnits;
      ptx::start_copy_or_zeros<kChunkBytes, false>(
          to + (kRows + turn * kLinesPerTurn) * kLineBytes,
          weights + (gate * kDepth + copied_line(turn) % kTileUnits) * kDepth + k,
          exists && gate < kGateCount);
    }
  }
};

// `previous` is the operand that the step before left. This one's goes to another buffer.
template <class Config, class Projected>
__device__ __forceinline__ void run_tiled_step(
    const typename Step<Config, Projected>::Arguments& arguments, const Element* previous,
    const Element* weights) {
  constexpr int kGateCount = kGates<Config::kCell>;
  constexpr int kPassRows = kThreads / kTileUnits;
  constexpr int kPasses = kRows / kPassRows;
  constexpr int kPitch = kColumns + 8;  // Against bank conflicts.
  extern __shared__ __align__(1024) char memory[];
  __builtin_assume(arguments.step >= 0);
  const int first_row = blockIdx.y * kRows;
  const int first_unit = blockIdx.x * kTileUnits;
  const int rows = min(arguments.batch.rows - first_row, kRows);
  const StateCopier<kGateCount> copier = {
      ptx::opaque(previous + (int64_t{blockIdx.z} * arguments.batch.rows + first_row) * kDepth),
      ptx::opaque(weights + (int64_t{blockIdx.z} * kGateCount * kDepth + first_unit) * kDepth),
      rows};
  const int unit = threadIdx.x % kTileUnits;
  const auto row_of = [](int pass) -> int { return threadIdx.x / kTileUnits + pass * kPassRows; };
  const auto step_of = [&](int pass) {
    return Step<Config, Projected>(arguments, first_row + min(row_of(pass), rows - 1),
                                   first_unit + unit);
  };
  // A launch lets the next start only after its own wait. So from the second on, whatever made the
  // weights has finished.
  if (arguments.step == 0) ptx::wait_for_earlier_kernels();
#pragma unroll
  for (int step = 0; step < kEarlySteps; ++step) {
    copier.template copy<false>(step, ptx::shared_address(memory) + step * kStageBytes, true);
  }
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();

  TileSums sums;
  typename Step<Config, Projected>::Loaded loaded[kPasses];
  multiply_steps(sums, copier, ptx::shared_address(memory), 0, kSteps, [&] {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) loaded[pass] = step_of(pass).load();
  });
  auto* staged = reinterpret_cast<float*>(memory);
  sums.give([&](int row, int column, float first, float second) {
    *reinterpret_cast<float2*>(staged + row * kPitch + column) = {first, second};
  });
  __syncthreads();
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (row_of(pass) >= rows) break;
    step_of(pass).finish(loaded[pass], [&](int gate) {
      return staged[row_of(pass) * kPitch + index_of_gate<Config>(gate) * kTileUnits + unit];
    });
  }
}

}  // namespace fuseline::cuda::recurrent
