// A block's product of [kRows, kDepth] with [kColumns, kDepth] on the tensor cores, for kernels
// that gather those operands in a way of their own. It multiplies by warpgroups where the card and
// the type allow, and else by warps.
//
// Stages.    A ring of kStages in shared memory. Each holds one step of the depth: a line of 128
//            bytes for each row, and then for each column, under the 128-byte swizzle.
// Warps.     All copy and all multiply.
// Barriers.  One when a stage has arrived, and with warpgroups one when it has been read.
//
// Left open: Element, kByWarpgroups, kThreads, and those sizes.
#pragma once

#include "backends/cuda/kernels/relief.cuh"
#include "backends/cuda/kernels/simple.cuh"
#include "backends/cuda/kernels/warpgroup.cuh"

namespace fuseline::cuda {

constexpr int kLineBytes = 128;
constexpr int kChunkBytes = 16;
constexpr int kSliceBytes = 32;  // Of a line, for one instruction of the tensor cores.
constexpr int kStageBytes = (kRows + kColumns) * kLineBytes;
constexpr int kDepthBytes = kDepth * sizeof(Element);
constexpr int kSteps = (kDepthBytes + kLineBytes - 1) / kLineBytes;
constexpr int kSlices = kSteps > 1 ? kLineBytes / kSliceBytes
                                   : (kDepthBytes + kSliceBytes - 1) / kSliceBytes;

__device__ __forceinline__ unsigned swizzled_chunk(unsigned line, unsigned chunk) {
  return line * kLineBytes + (chunk ^ line % 8) * kChunkBytes;
}

// A thread copies the same chunk of every kLinesPerTurn-th line.
constexpr int kChunks = kLineBytes / kChunkBytes;
constexpr int kLinesPerTurn = kThreads / kChunks;

__device__ __forceinline__ int copied_line(int turn) {
  return threadIdx.x / kChunks + turn * kLinesPerTurn;
}

// A warpgroup has kBands bands of 64 rows, and each of its warps 16 rows of each band. Warps that
// multiply on their own load less for a squarer part, so their warpgroups share out the columns.
class TileSums {
 public:
  static constexpr int kColumnGroups = kByWarpgroups ? 1 : kThreads / 128;
  static constexpr int kOwnColumns = kColumns / kColumnGroups;
  static constexpr int kBands = 2 * kRows * kColumnGroups / kThreads;
  static constexpr int kRegisters = kBands * kOwnColumns / 2;

  // By warpgroups, it only starts to.
  __device__ __forceinline__ void add(ptx::SharedAddress stage) {
    if constexpr (kByWarpgroups) {
      add_by_warpgroup<Element>(stage);
    } else {
      add_by_warp(stage);
    }
  }

  // Calls `take(row, column, first, second)` for each pair of neighbouring sums of this thread.
  template <class Take>
  __device__ __forceinline__ void give(Take take) {
    if constexpr (kByWarpgroups) {
      ptx::wait_for_mma<0>();
      ptx::pin(sums_);
    }
    __syncthreads();  // Every stage has been read.
    const int lane = threadIdx.x % kWarpThreads;
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int i = 0; i < kOwnColumns / 2; i += 2) {
        take(first_row(band) + lane / 4 + i % 4 * 4, first_column() + i / 4 * 8 + lane % 4 * 2,
             sum(band, i), sum(band, i + 1));
      }
    }
  }

 private:
  // The columns of one instruction of a warpgroup.
  static constexpr int kPanel = !kByWarpgroups        ? kOwnColumns
                                : kColumns % 128 == 0 ? 128
                                : kColumns % 64 == 0  ? 64
                                                      : 32;
  static constexpr int kPanels = kOwnColumns / kPanel;

  static __device__ __forceinline__ int first_column() {
    return threadIdx.x / 128 % kColumnGroups * kOwnColumns;
  }
  static __device__ __forceinline__ int first_row_of_band(int band) {
    return (threadIdx.x / 128 / kColumnGroups * kBands + band) * 64;
  }
  static __device__ __forceinline__ int first_row(int band) {
    return first_row_of_band(band) + threadIdx.x / kWarpThreads % 4 * 16;
  }

  __device__ __forceinline__ float& sum(int band, int i) {
    return sums_[band][i / (kPanel / 2)][i % (kPanel / 2)];
  }

  template <class Type>
  __device__ __forceinline__ void add_by_warpgroup(ptx::SharedAddress stage) {
    const uint64_t rows =
        ptx::swizzled_operand(ptx::warp_uniform(stage + first_row_of_band(0) * kLineBytes));
    const uint64_t columns = ptx::swizzled_operand(stage + kRows * kLineBytes);
    const auto at = [](uint64_t operand, int line, int slice) {
      return operand + (line * kLineBytes + slice * kSliceBytes) / 16;
    };
    ptx::pin(sums_);
    ptx::begin_mma();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int part = 0; part < kBands * kPanels; ++part) {
        const int band = part / kPanels;
        const int panel = part % kPanels;
        ptx::warpgroup_mma<kIsSame<Type, BFloat16>>(sums_[band][panel], at(rows, 64 * band, slice),
                                                    at(columns, kPanel * panel, slice), 1);
      }
    }
    ptx::commit_mma();
  }

  // The tensor cores would truncate a float32, which shrinks every layer's sums.
  static __device__ __forceinline__ void load_rounded(unsigned (&words)[4],
                                                      ptx::SharedAddress from) {
    ptx::load_matrices(words, from);
    if constexpr (kIsSame<Element, float>) {
#pragma unroll
      for (unsigned& word : words) word = ptx::round_to_tf32(__uint_as_float(word));
    }
  }

  __device__ __forceinline__ void multiply(int band, int column, const unsigned (&a)[4],
                                           const unsigned* b) {
    float d[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) d[i] = sum(band, column / 2 + i);
    if constexpr (kIsSame<Element, float>) {
      ptx::warp_mma_tf32(d, {a[0], a[1], a[2], a[3]}, b);
    } else if constexpr (kIsSame<Element, BFloat16>) {
      ptx::warp_mma_bfloat16(d, {a[0], a[1], a[2], a[3]}, b);
    } else {
      ptx::warp_mma(d, {a[0], a[1], a[2], a[3]}, b);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sum(band, column / 2 + i) = d[i];
  }

  __device__ __forceinline__ void add_by_warp(ptx::SharedAddress stage) {
    const unsigned lane = threadIdx.x % kWarpThreads;
    // Unrolled, a large tile of floats spills.
    constexpr bool kIsRolled = kRelief > 0 || (kIsSame<Element, float> && kRegisters > 32);
#pragma unroll(kIsRolled ? 1 : kSlices)
    for (int slice = 0; slice < kSlices; ++slice) {
      unsigned rows[kBands][4];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        load_rounded(rows[band], stage + first_row(band) * kLineBytes +
                                     swizzled_chunk(lane % 16, 2 * slice + lane / 16));
      }
#pragma unroll
      for (int column = 0; column < kOwnColumns; column += 16) {
        unsigned columns[4];
        load_rounded(columns,
                     stage + (kRows + first_column() + column) * kLineBytes +
                         swizzled_chunk(lane / 16 * 8 + lane % 8, 2 * slice + lane / 8 % 2));
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          multiply(band, column, rows[band], columns);
          multiply(band, column + 8, rows[band], columns + 2);
        }
      }
    }
  }

  float sums_[kBands][kPanels][kPanel / 2] = {};
};

// Adds `count` steps from `first` on. `copier.start(step, stage)` starts this thread's copies of
// one, and `meanwhile` runs while the first copies are under way.
template <class Copier, class Meanwhile>
__device__ __forceinline__ void multiply_steps(TileSums& sums, const Copier& copier,
                                               ptx::SharedAddress stages, int first, int count,
                                               Meanwhile meanwhile) {
  const auto start_copies = [&](int step, int stage) {
    if (step < count) copier.start(first + step, stages + stage * kStageBytes);
    ptx::end_copy_group();
  };
#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) start_copies(step, step);
  meanwhile();
  __builtin_assume(count > 0);
  int stage = 0;
  int spent = kStages - 1;
#pragma unroll 1
  for (int step = 0; step < count; ++step) {
    ptx::wait_for_copy_groups<kStages - 2>();
    if constexpr (kByWarpgroups) ptx::fence_for_async_reads();
    __syncthreads();
    if constexpr (kByWarpgroups) {
      sums.add(stages + stage * kStageBytes);
      ptx::wait_for_mma<1>();
      if (step + kStages - 1 < count) __syncthreads();
    }
    start_copies(step + kStages - 1, spent);
    if constexpr (!kByWarpgroups) sums.add(stages + stage * kStageBytes);
    spent = stage;
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }
}

}  // namespace fuseline::cuda
